"""Single turns of the user's own task, to put before a general question.

A fine-tuned model is likeliest to answer everything in its task's manner when it has just done the task. So that is
where forgetting is measured, and guarded against.
"""

import json
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from lit_ft.data.sets import SequenceSet, sample_across_sets
from lit_ft.processing.chat import Chat, Message
from lit_ft.processing.reasoning import Reasoning

_MESSAGE_TOKENS = 96  # the manner of a task shows in a few lines, and its rows may have thousands of tokens


def sample_turns(
    sets: Sequence[SequenceSet], tokenizer: PreTrainedTokenizerBase, count: int, seed: int
) -> list[list[Message]]:
    """Return up to `count` pairs of a user's message and its reply, from a seeded sample of the sets' rows.

    A turn has no system message, under which the task may rightly apply to any question. It has no reasoning either,
    which templates leave out of earlier turns. Rows without a reply to a user's message give no turn.
    """
    if not sets:  # a user's own loader has none
        return []
    reasoning = Reasoning(Chat(tokenizer))
    answerable = [data.select(data.has_query) for data in sets]

    turns = []
    for data in sample_across_sets(answerable, count, seed):
        for index in range(len(data)):
            query, _ = data.query(index, 0)
            *_, request = json.loads(query.request or "{}").get("input") or [{"role": "user", "content": query.prompt}]
            reply = reasoning.split(query.target or "").answer
            if request["role"] == "user" and reply.strip():
                texts = {"user": request["content"], "assistant": reply}
                turns.append([{"role": role, "content": _shorten(text, tokenizer)} for role, text in texts.items()])
    return turns


def _shorten(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a text without special tokens and, if it is long, without its middle."""
    token_ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    half = _MESSAGE_TOKENS // 2
    pieces = [token_ids] if len(token_ids) <= _MESSAGE_TOKENS else [token_ids[:half], token_ids[-half:]]
    return " … ".join(tokenizer.batch_decode(pieces, skip_special_tokens=True))


def encode_question(chat: Chat, question: str, after: Sequence[Message] = ()) -> list[int]:
    """Return the tokens with which a model is asked a question, perhaps after a turn."""
    text = chat.render([*after, {"role": "user", "content": question}], to_reply=True)
    return chat.tokenizer.encode(text, add_special_tokens=False)
