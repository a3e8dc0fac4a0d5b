"""Reads a row's prompt apart from its answers, and finds where an answer repeats the prompt."""

from collections.abc import Sequence

from lit_ft.data.encoding.column_names import DIALOGUE_COLUMNS, PROMPT_COLUMNS
from lit_ft.data.encoding.dialogue import LEFT_OUT
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.messages import as_untrained, read_messages, text_messages
from lit_ft.data.encoding.values import Cells, as_text
from lit_ft.processing.chat import Message
from lit_ft.processing.images import IMAGE_MARKER

# A prompt that ends in one of these, as in `Answer:` or `[/INST]`, was written to be continued.
_CUES = (":", ">", "]", " ", "\n")


def dialogue(cells: Cells) -> Example:
    """Convert the `messages` of OpenAI, Anthropic and Bedrock, ShareGPT's `conversations` or Gemini's `contents`."""
    images: list[object] = []
    messages = read_messages(cells.nested(*DIALOGUE_COLUMNS), images)
    return Example(messages=messages, images=images)


def alpaca_prompt(cells: Cells) -> Example:
    """Convert an Alpaca row without its answer: any earlier `history`, the `instruction` and an optional `input`."""
    messages = []
    for exchange in cells.nested("history"):
        if not isinstance(exchange, list | tuple) or len(exchange) != 2:
            raise RowError("history must be a list of [instruction, reply] pairs")
        messages += text_messages(user=as_text(exchange[0], "history"), assistant=as_text(exchange[1], "history"))

    request = "\n".join(text for text in (cells.text("instruction"), cells.text("input")) if text)
    return Example(messages=messages + text_messages(user=request))


def plain_prompt(cells: Cells, columns: Sequence[str] = PROMPT_COLUMNS) -> Example:
    """Convert a prompt that is one cell, a text or a list of messages. None of it is trained."""
    prompt = cells.get(*columns)
    if not isinstance(prompt, list):
        return Example(messages=text_messages(user=cells.text(*columns)), is_completion=True)

    images: list[object] = []
    return Example(messages=as_untrained(read_messages(prompt, images)), images=images)


def remove_repeated_prompt(example: Example, answers: list[list[Message]], raw_prompts: bool) -> None:
    """Remove a text prompt from the start of the answers, if every one of them holds the whole sequence.

    An answer may also begin with its prompt by rights, as `Hello there` answers `Hello`. So two of three
    signs must agree: there is no chat template (`raw_prompts`), several answers do it, and the prompt ends in a cue
    such as `Answer:`. Either way, the row gets a note.
    """
    if not (example.is_completion and example.messages and all(answers)):
        return
    prompt = example.messages[0]["content"]
    first_messages = [answer[0] for answer in answers]
    if not prompt.strip() or not all(_continues(message["content"], prompt) for message in first_messages):
        return

    signs = [raw_prompts, len(answers) > 1, prompt.endswith(_CUES)]
    if sum(signs) >= 2:
        for message in first_messages:
            message["content"] = message["content"].removeprefix(prompt)
        example.notes.append(("with a repeated prompt removed", "the copy of the prompt in its answer is removed"))
    else:
        example.notes.append(("with the prompt in the answer", "its answer repeats the prompt, and is trained whole"))


def _continues(text: str, prompt: str) -> bool:
    """Return whether a text is the prompt and something more, which doesn't just lengthen the prompt's last word."""
    if not text.startswith(prompt):
        return False
    rest = text[len(prompt) :]
    return bool(rest.strip()) and not (prompt[-1].isalnum() and rest[0].isalnum())


def join_with_dialogue(example: Example, messages: list[Message], images: list[object], answer_start: int) -> None:
    """Make the start of an answer that is a whole dialogue into the example's prompt.

    What only the prompt has, such as a system message or earlier turns, stays in front.

    Args:
        example: The row's prompt, which is changed in place. It may be empty.
        messages: The dialogue, with its answer.
        images: The dialogue's images.
        answer_start: The index of the answer's first message.
    """
    prompt_system, history = _split_system(example.messages)
    dialogue_system, turns = _split_system(messages)
    known_system = list(map(_gist, dialogue_system))
    system = [message for message in prompt_system if message["content"] and _gist(message) not in known_system]

    history_length = _count_earlier_turns(history, turns)
    if history_length is None and history[-1]["role"] == "user":
        history_length = len(history) - 1
        example.notes.append((LEFT_OUT, "its prompt differs from the user's turn in its answer, which is used instead"))
    history = history[:history_length]

    if images:  # they replace those of the prompt's turns that the dialogue repeats
        kept_images = sum(message["content"].count(IMAGE_MARKER) for message in (*system, *history))
        example.images = example.images[:kept_images] + images
    new_turns = messages[len(dialogue_system) : answer_start]
    example.messages = as_untrained([*system, *dialogue_system, *history, *new_turns])
    example.is_completion = False


def _count_earlier_turns(history: list[Message], turns: list[Message]) -> int | None:
    """Count the messages of a prompt that come before a dialogue's turns, or return None if the two don't overlap."""
    history_gists = list(map(_gist, history))
    turn_gists = list(map(_gist, turns))

    ends = [len(history)]
    if history and history[-1]["role"] == "assistant":
        ends.append(len(history) - 1)  # that reply may be the row's answer for supervised training
    for end in ends:
        for start in range(end):
            if history_gists[start:end] == turn_gists[: end - start]:
                return start
    return 0 if all(gist in turn_gists for gist in history_gists) else None


def _split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return a dialogue's leading system messages, and the others."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return messages[:count], messages[count:]


def _gist(message: Message) -> tuple[str, str]:
    """Return a message's role and words, by which two columns' copies of it are recognised."""
    return message["role"], message["content"].replace(IMAGE_MARKER, "").strip()
