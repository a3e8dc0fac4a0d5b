"""From the tokens of a reply to a `Prediction`: its text, with its reasoning and its tool calls told apart.

A query is a row that generation is to answer: its prompt as text, its target, and its number within its set of data.
"""

import json
from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import Prediction, Query
from lit_ft.common.console import log
from lit_ft.processing.chat import Chat
from lit_ft.processing.reasoning import Reasoning
from lit_ft.processing.tool_calls import split_calls


class ReplyParser:
    """Reads a model's replies in the way that its chat template writes them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._chat = Chat(tokenizer)
        self._reasoning = Reasoning(self._chat)
        self._has_warned_of_calls = False

    def text(self, query: Query, token_ids: Sequence[int]) -> str:
        """Return the text of a reply, without what the chat template has the model write before and after it."""
        decoded = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        text = self._chat.strip_reply_opening(query.prompt, decoded)
        return text if self._chat.end_of_turn else text.removesuffix(self._chat.reply_suffix)

    def prediction(self, set_name: str, query: Query, text: str, token_ids: list[int], is_cut: bool) -> Prediction:
        """Find the reasoning and the tool calls in a reply's `text`. `is_cut` says that it ran out of tokens."""
        reply = self._reasoning.split(text, query.prompt)
        prediction = Prediction(
            set=set_name,
            number=query.number,
            id=query.id,
            prompt=query.prompt,
            prediction=text,
            target=query.target,
            token_ids=token_ids,
            reasoning=reply.reasoning,
            answer=reply.answer,
            target_answer=query.target and self._reasoning.split(query.target).answer,
            finish_reason="length" if is_cut else "stop",
            request=json.loads(query.request or "{}"),
            answer_with_calls=reply.answer,
        )
        if prediction.request.get("tools") or prediction.request.get("target_calls"):
            self._extract_tool_calls(prediction)
        return prediction

    def _extract_tool_calls(self, prediction: Prediction) -> None:
        """Move the tool calls out of the prediction's answer, and into its `tool_calls`.

        If even the target's calls can't be parsed, it sets `has_unread_calls`, so that they are compared as text only.
        """
        split = partial(split_calls, self._chat, prompt=prediction.prompt, tools=prediction.request.get("tools", []))
        prediction.answer, prediction.tool_calls = split(prediction.answer, prediction.prediction)
        if not prediction.request.get("target_calls"):
            return

        _, target_calls = split(prediction.target_answer or "", prediction.target or "")
        if not target_calls:
            if not self._has_warned_of_calls:
                log.warning("This template's tool calls can't be parsed, so they are compared as text only.")
            self._has_warned_of_calls = True
            prediction.has_unread_calls = True
