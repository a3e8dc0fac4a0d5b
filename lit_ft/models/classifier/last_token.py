"""A classifier's layers and forward pass around any causal backbone. An export holds a copy of this file."""

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput


class LastTokenClassifier(GenericForSequenceClassification):
    """Scores the last token that isn't padding. Unlike its parent, it takes a backbone without attention too."""

    @classmethod
    def is_custom_code(cls) -> bool:
        """Have transformers initialize the backbone as its own. Otherwise it leaves Falcon-H1's buffers unset."""
        return False

    def forward(
        self: PreTrainedModel,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        **kwargs: object,
    ) -> SequenceClassifierOutput:
        """Return the scores of padded sequences, (sequences, labels), and with `labels` their loss."""
        hidden = self.base_model(input_ids=input_ids, attention_mask=attention_mask, **kwargs).last_hidden_state
        is_text = input_ids != self.config.get_text_config().pad_token_id
        last = (torch.arange(input_ids.shape[1], device=input_ids.device) * is_text).argmax(1)
        logits = self.score(hidden[torch.arange(len(hidden)), last.to(hidden.device)])

        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits)
