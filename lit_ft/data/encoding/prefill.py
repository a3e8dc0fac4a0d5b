"""Handles a prefill: a prompt whose last message starts the assistant's reply, which the answer then continues.

A format marks that message. The encoder joins it with the answer, has the template render the whole reply, and moves
the prefill from the reply's text to the prompt's.
"""

from dataclasses import replace

from lit_ft.data.encoding.dialogue import Turn
from lit_ft.data.encoding.example import Example, Prefill, RowError
from lit_ft.processing.chat import Message
from lit_ft.processing.reasoning import THINK, Reasoning

_IS_PREFILL = "isPrefill"  # the fields of the user's turns are in lower case, so none has this name


def mark_prefill(prompt: list[Message], answers: list[list[Message]]) -> None:
    """Mark a prompt's last message as a prefill if it is the assistant's, or remove it if the answers repeat it.

    A tool call can't be continued, and reasoning can't follow an answer's first words. Those stay turns of their own.
    """
    if not prompt or prompt[-1]["role"] != "assistant" or prompt[-1].get("tool_calls"):
        return
    first_messages = [answer[0] for answer in answers if answer]
    if any(message["role"] != "assistant" for message in first_messages):
        return

    prefill = prompt[-1]["content"]
    texts = [message["content"] for message in first_messages]
    is_repeated = prefill in texts or (bool(texts) and all(text.startswith(prefill) for text in texts))
    if is_repeated or not prefill.strip():
        del prompt[-1]
    elif not any(message.get("reasoning_content") for message in first_messages):
        prompt[-1][_IS_PREFILL] = True


def join_prefill(example: Example) -> Example:
    """Return an example in which a marked prefill and its continuation are one message, as `Example.prefill` says."""
    messages = example.messages
    index = next((index for index, message in enumerate(messages) if _IS_PREFILL in message), None)
    if index is None:
        return example

    prefill = messages[index]["content"]
    reply = {name: value for name, value in messages[index].items() if name != _IS_PREFILL}
    if index + 1 < len(messages):
        continuation = messages[index + 1]
        reply.pop("weight", None)
        reply |= {**continuation, "content": prefill + continuation["content"]}
    return replace(
        example, messages=[*messages[:index], reply, *messages[index + 2 :]], prefill=Prefill(index, prefill)
    )


def move_prefill_to_prompt(turn: Turn, reply: Message, prefill: str, reply_suffix: str, reasoning: Reasoning) -> Turn:
    """Return a rendered turn whose prompt ends with the prefill, and whose reply is the rest.

    `reply` is the message that was rendered, and `reply_suffix` is what the template writes after a reply's content.
    """
    assert turn.reply is not None
    opening = prefill.lstrip()
    if opening.startswith(THINK.opener) and not reply.get("tool_calls"):
        # Templates rewrite reasoning, and can't render it unfinished, so the text is taken as it is.
        if reasoning.is_open(turn.prompt):
            opening = opening.removeprefix(THINK.opener).lstrip()
        return replace(turn, prompt=turn.prompt + opening, reply=reply["content"].removeprefix(prefill) + reply_suffix)

    content = reply["content"].strip()
    before_suffix = turn.reply.removesuffix(reply_suffix).rstrip()
    start = len(before_suffix) - len(content) if before_suffix.endswith(content) else turn.reply.find(prefill.strip())
    if start < 0:
        raise RowError("the chat template rewrites the start of the reply that the prompt holds")

    from_prefill = turn.reply[start:]
    rendered_prefill = opening if from_prefill.startswith(opening) else prefill.strip()
    return replace(
        turn, prompt=turn.prompt + turn.reply[:start] + opening, reply=from_prefill.removeprefix(rendered_prefill)
    )
