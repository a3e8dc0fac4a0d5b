"""The state of a request while it is decoded, and the padded batches that requests are given to the model in."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lit_ft.common.batch import Tensors, per_token_inputs
from lit_ft.generation.sampler import Completion, FinishReason, Request


class SequenceState:
    """A request and the tokens that have been generated for it so far.

    Attributes:
        ids: The prompt and the new tokens, without a stop token.
        max_length: The length of `ids` at which the sequence runs out of tokens or of context.
        rng: The source of its random draws, one for each token.
        idle_steps: For how many decode steps it has stayed in the batch since it finished. Each takes room
            in the KV cache.
    """

    def __init__(self, request: Request, stop_ids: Collection[int], context_length: int | None) -> None:
        self.request = request
        self.ids = list(request.prompt_ids)
        self.rng = np.random.default_rng(request.seed)
        self.idle_steps = 0

        if request.blanks is not None:
            self.max_length = len(self.ids) + len(request.blanks.positions)
        else:
            self.max_length = len(self.ids) + request.params.max_new_tokens
            self.max_length = min(self.max_length, context_length or self.max_length)
        self.is_finished = len(self.ids) >= self.max_length

        self._unpaused_max_length = self.max_length
        self._stop_ids = stop_ids
        self._stop_token: int | None = None
        self._finish_reason: FinishReason = "length" if request.blanks is None else "stop"
        self._log_probs: list[float] = []

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may generate."""
        return max(self.max_length - len(self.ids), 0)

    def pause_at(self, length: int) -> None:
        """Count as finished from this length on, until `resume`."""
        self.max_length = min(self.max_length, length)

    def resume(self) -> None:
        """Go on after `pause_at`, unless the sequence has really finished."""
        self.max_length = self._unpaused_max_length
        self.is_finished = self._finish_reason == "stop" or len(self.ids) >= self.max_length
        self.idle_steps = 0

    def append(self, token: int, log_prob: float | None, ends_here: bool) -> None:
        """Take the token that a step chose. `ends_here` says that a criterion, such as a stop string, was met."""
        if self.is_finished:
            self.idle_steps += 1
            return

        if log_prob is not None:
            self._log_probs.append(log_prob)

        if token in self._stop_ids:
            self._stop_token = token
            ends_here = True
        else:
            self.ids.append(token)
            if self.request.on_token is not None:
                self.request.on_token(token)

        if ends_here:
            self._finish_reason = "stop"
        self.is_finished = ends_here or len(self.ids) >= self.max_length

    def completion(self) -> Completion:
        """Return what has been generated."""
        token_ids = self.ids[len(self.request.prompt_ids) :]
        if self._stop_token is not None:
            token_ids.append(self._stop_token)

        log_probs = self._log_probs if self.request.params.log_probs else None
        return Completion(self.request.key, token_ids, log_probs, self._finish_reason, self._stop_token is not None)


def collate_left(requests: Sequence[Request], pad_id: int) -> Tensors:
    """Return the model's inputs for these requests, as a left-padded batch (requests, longest prompt) on the host."""
    ids = [torch.tensor(request.prompt_ids, dtype=torch.long) for request in requests]
    prompts: Tensors = {
        "input_ids": _pad_left(ids, pad_id),
        "attention_mask": _pad_left([torch.ones_like(prompt) for prompt in ids], 0),
    }

    for name in requests[0].extra_inputs:
        prompts[name] = _collate_extra_input(requests, name)
    if any(request.images for request in requests):
        prompts["images"] = [list(request.images) for request in requests]
    return prompts


def _collate_extra_input(requests: Sequence[Request], name: str) -> object:
    """Join the requests' values of one input into its value for the batch.

    Lists and tensors of shape (1, ...) are concatenated, and left-padded if they have a value for each token. Any other
    value is taken to be the same in all requests.
    """
    values = [request.extra_inputs[name] for request in requests]
    lists = [value for value in values if isinstance(value, list)]
    tensors = [value for value in values if isinstance(value, Tensor) and value.shape[:1] == (1,)]

    if lists:
        return [element for elements in lists for element in elements]
    if not tensors:
        return values[0]

    pairs = zip(tensors, requests, strict=True)
    if all(tensor.shape[1:2] == (len(request.prompt_ids),) for tensor, request in pairs):
        return _pad_left([tensor[0] for tensor in tensors], 0)
    return torch.cat(tensors)


def _pad_left(sequences: list[Tensor], value: int) -> Tensor:
    return pad_sequence(sequences, batch_first=True, padding_value=value, padding_side="left")


def move_padding_right(prompts: Tensors) -> Tensors:
    """Return a left-padded batch as a right-padded one."""
    mask = prompts["attention_mask"]
    order = torch.argsort(mask, dim=1, descending=True, stable=True)
    padded = {**per_token_inputs(prompts), "attention_mask": mask}
    return {**prompts, **{name: values.gather(1, order) for name, values in padded.items()}}


def pad_with_first_token(sequences: Sequence[SequenceState]) -> Tensors:
    """Return the tokens that the sequences have so far, as a left-padded batch on the host.

    Each is padded with its own first token. A repetition penalty counts that anyway, so the padding changes no score.
    """
    lengths = np.array([len(sequence.ids) for sequence in sequences])
    width = lengths.max()
    ids = np.stack([np.pad(sequence.ids, (width - len(sequence.ids), 0), "edge") for sequence in sequences])
    is_real = np.arange(width, 0, -1) <= lengths[:, None]
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(is_real).long()}
