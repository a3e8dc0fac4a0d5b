"""The forward pass of a classifier, which gives one row of scores for each sequence.

A causal model is read at each sequence's last token that isn't the pad token, as transformers reads it. So it runs
packed like a language model, and a prompt that two answers share is computed once. An encoder runs padded, through its
own `forward`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput as BackboneOutput

from lit_ft.common.batch import Batch, Tensors
from lit_ft.common.overrides import overriding
from lit_ft.compute.head import LogitSum, NoHead
from lit_ft.compute.network import Network, Route, States
from lit_ft.compute.output import ModelOutput
from lit_ft.models.classifier.layers import head_modules, output_layers

_HEAD_TOLERANCE = 0.05  # the relative error that a head in 16 bits may have


class ClassifierNetwork(Network):
    """Wraps a `*ForSequenceClassification` model. Its `States.hidden` are the scores, (sequences, outputs), in fp32."""

    def __init__(self, model: PreTrainedModel, is_encoder: bool) -> None:
        super().__init__(model)
        self._is_encoder = is_encoder

    def states(self, inputs: Tensors, wanted: Tensor, route: Route | None = None) -> States:
        """Return the scores of the sequences that have any wanted position."""
        route = route or self.route
        if route is Route.WHOLE:
            return super().states(inputs, wanted, route)

        states = super().states(inputs, self._last_tokens(inputs) & wanted.any(1, keepdim=True), route)
        scores = self._apply_head(states.hidden)
        return states._replace(hidden=scores, head=NoHead(scores.shape[1], states.head.share))

    def _last_tokens(self, inputs: Tensors) -> Tensor:
        """Return a mask, (sequences, width), of the position that each sequence is read at."""
        is_text = inputs["attention_mask"].bool() & (inputs["input_ids"] != self.config.pad_token_id)
        positions = torch.arange(is_text.shape[1])
        return positions == (positions * is_text).argmax(1, keepdim=True)

    def _apply_head(self, hidden: Tensor) -> Tensor:
        """Compute the scores of hidden states in fp32. In 16 bits, two answers would often get the same reward."""
        layer = output_layers(self.model)[-1]
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float())

    def _head_for(self, output: BackboneOutput, share: tuple[int, int]) -> NoHead:
        return NoHead(output.last_hidden_state.shape[-1], share)

    def _logits_from_model(self, inputs: Tensors, wanted: Tensor) -> States:
        """Run the model's own `forward`, which finds the end of a sequence by the pad token."""
        input_ids = inputs["input_ids"].where(inputs["attention_mask"].bool(), self.config.pad_token_id)
        with overriding(self.rope.overrides(inputs)):
            logits = self.model(**self.arguments_for(self.model, {**inputs, "input_ids": input_ids})).logits
        self.computed.update(tokens=input_ids.numel(), positions=len(input_ids))
        return States(self._select(logits.float(), wanted.any(1).nonzero()[:, 0]), NoHead(logits.shape[1]))

    def trial_states(self, batch: Batch, route: Route) -> States:
        """Return the backbone's hidden states for a trial, in which a new head's scores would all be zero."""
        if route is not Route.WHOLE:
            return super().states(batch.inputs, batch.trained, route)
        hidden = self._own_hidden_states(batch.inputs, batch.trained)
        return States(hidden, NoHead(hidden.shape[1]))

    def _own_hidden_states(self, inputs: Tensors, wanted: Tensor) -> Tensor:
        """Return the hidden states at some positions, as the model's own `forward` computes them."""
        hidden = self.run_backbone(self.rope.with_lengths(inputs)).last_hidden_state
        return self._select(hidden.flatten(0, 1), wanted.flatten().nonzero()[:, 0])

    def obstacle_to_backbone(self, trial: Batch) -> str | None:
        """Return why only the model's own `forward` gives its scores, or None if the last hidden state decides them."""
        if self._is_encoder:
            return "its tokens attend in both directions"

        other_head = "its head is not one linear layer on the last token"
        [*others, head] = head_modules(self.model).values()
        if others or not hasattr(head, "weight"):
            return other_head
        expected = self.states(trial.inputs, trial.trained, Route.WHOLE).hidden
        scores = self._apply_head(self._own_hidden_states(trial.inputs, self._last_tokens(trial.inputs)))
        return other_head if (scores - expected).norm() > _HEAD_TOLERANCE * expected.norm() else None


class ClassifierOutput(ModelOutput):
    """A classifier's scores for a batch, as its objective is given them."""

    @property
    def scores(self) -> Tensor:
        """Each sequence's scores, (sequences, outputs), with a gradient."""
        return self.states.hidden

    def reduce(self, values: Sequence[Tensor | LogitSum], weights: Sequence[float]) -> tuple[Tensor, list[Tensor]]:
        """Return the weighted total of some tensors and the sum of each. Scores are few, so autograd takes it all."""
        _, ranks = self.states.head.share  # under sequence parallelism, each of these ranks has all the scores
        sums = [value.float().sum() / ranks for value in values if isinstance(value, Tensor)]
        total = torch.stack([value * weight for value, weight in zip(sums, weights, strict=True) if weight]).sum()
        return total, [value.detach() for value in sums]


def score_sequences(network: Network, batch: Batch) -> Tensor:
    """Return a classifier's scores for one pass's sequences, (sequences, outputs). A filler has none."""
    # The result is in a list, because ZeRO 3 looks into whatever a forward pass returns.
    [states] = network(lambda: [network.states(batch.inputs, batch.trained)])
    return states.hidden
