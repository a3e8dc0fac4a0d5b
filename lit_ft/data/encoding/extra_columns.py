"""Adds to an example the columns that may go with any format: a system prompt, tools, images and a KTO label."""

from collections.abc import Mapping

from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.encoding.messages import as_untrained, read_tools, system_text
from lit_ft.data.encoding.values import Cells, parse_json
from lit_ft.processing.images import IMAGE_MARKER

LABELLED_BAD = "labelled as bad"
"""The action of the note on a row whose answer is trained though its label says that it is bad."""

_ROLE_OF_LABEL = {"true": "chosen", "1": "chosen", "false": "rejected", "0": "rejected"}


def add_preference_label(example: Example, cells: Cells, wanted: str, is_scored: bool) -> None:
    """Mark a dialogue as `chosen` or `rejected` if its row has the true-or-false label of an unpaired preference.

    Only the last message is then trained. Unless the loss takes such rows (`wanted` is `verdicts`), a `label` may as
    well be a class. So supervised training takes the row as it is, with a note if the label says that it is bad.
    """
    column = cells.first(["kto_tag", "label"])
    if column is None or not example.messages:
        return
    label = cells.peek(column)
    role = _ROLE_OF_LABEL.get(str(label).strip().lower().removesuffix(".0"))

    if wanted != "verdicts" and column != "kto_tag":
        if cells.source_of(column) in cells.read:
            return  # the label is the answer itself
        is_trained_as_it_is = wanted == "examples" and not is_scored
        if is_trained_as_it_is and role == "rejected" and example.messages[-1]["role"] == "assistant":
            example.notes.append((LABELLED_BAD, f"its label is {label}"))
        if is_trained_as_it_is or not isinstance(label, bool):
            return

    if role is None:
        raise RowError(f"{column} must be true or false, not {label!r}")
    cells.mark_read(column)
    example.role = role
    example.messages[:-1] = as_untrained(example.messages[:-1])


def add_dialogue_context(example: Example, cells: Cells) -> None:
    """Add the row's system prompt, tools and `chat_template_kwargs` to a dialogue."""
    system = system_text(cells.get("system", "systeminstruction", "system_instruction"))
    starts_with_system = bool(example.messages) and example.messages[0]["content"] == system
    if system and not starts_with_system:
        example.messages.insert(0, {"role": "system", "content": system})

    bedrock_config = cells.get("toolconfig")
    bedrock_tools = bedrock_config.get("tools") if isinstance(bedrock_config, Mapping) else None
    if not example.tools:
        example.tools = read_tools(cells.nested("tools") or bedrock_tools or [])

    template_kwargs = cells.get("chat_template_kwargs") or {}
    if isinstance(template_kwargs, str):
        template_kwargs = parse_json(template_kwargs, "chat_template_kwargs")
    if not isinstance(template_kwargs, Mapping):
        raise RowError("chat_template_kwargs must be an object")
    example.template_kwargs = {str(name): value for name, value in template_kwargs.items()}

    if system or example.tools:
        example.is_completion = False  # only a chat template has a place for these


def add_images(example: Example, cells: Cells) -> None:
    """Add the images of the row's `images` or `image` column to an example.

    They go first to the content parts that hold no image of their own, and then to the `<image>` markers in the
    text. If no message has a marker, they go at the start of the user's first message.
    """
    column_images = _images_in_column(cells)
    for index, image in enumerate(example.images):
        if image is None and column_images:
            example.images[index] = column_images.pop(0)
    if any(image is None for image in example.images):
        raise RowError("has an image part, and no image for it")
    example.images += [image for image in column_images if image is not None]
    if not example.images:
        return

    first_user_message = next((message for message in example.messages if message["role"] == "user"), None)
    if first_user_message is None:
        raise RowError("an image goes with a prompt or a user's turn, and this row has neither")
    if not any(IMAGE_MARKER in message["content"] for message in example.messages):
        first_user_message["content"] = IMAGE_MARKER * len(example.images) + first_user_message["content"]


def _images_in_column(cells: Cells) -> list[object]:
    """Return the row's `images` or `image` as a list. The cell may hold one image, a list, or a list as JSON text."""
    value = cells.get("images", "image")
    if isinstance(value, str) and value.startswith("["):
        value = parse_json(value, "images")
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []
