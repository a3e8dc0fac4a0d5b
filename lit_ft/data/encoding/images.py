"""Reads an example's images, and puts their placeholder text in the place of their markers.

A marker is the `<image>` that stands for an image in the user's text, or the model's own token for that. Its
placeholder text is what the processor expands it to: the tokens whose embeddings the image's features replace.
"""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from lit_ft.common.console import format_count
from lit_ft.data.encoding.coverage import dropped_by_template
from lit_ft.data.encoding.example import Example, RowError
from lit_ft.data.io.images import FileStamps, read_image
from lit_ft.processing.images import IMAGE_MARKER, Vision


def check_image_markers(example: Example, vision: Vision, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise a `RowError` unless the example has one marker for each image, and no image token anywhere else."""
    texts = [example.text or "", *(message["content"] for message in example.messages)]
    markers = sum(text.count(IMAGE_MARKER) for text in texts)
    if markers != len(example.images):
        raise RowError(
            f"has {format_count(len(example.images), 'image')} and {format_count(markers, f'{IMAGE_MARKER} marker')}"
        )

    if any(IMAGE_MARKER in message["content"] for message in example.messages if message["role"] == "assistant"):
        raise RowError("has an image in a reply, and only text can be trained")

    model_image_tokens = {vision.marker, tokenizer.convert_ids_to_tokens(vision.placeholder)} - {IMAGE_MARKER}
    for token in model_image_tokens:
        if any(token in text for text in texts):
            raise RowError(f"has the model's own {token} in its text; write {IMAGE_MARKER} for an image")


def read_images(example: Example, vision: Vision, folder: Path, place: str, image_stamps: FileStamps) -> None:
    """Replace the example's images by `LazyImage`s, and fill in `example.image_texts`.

    Args:
        example: The example, whose images are still as its row gave them.
        vision: The model's image processor.
        folder: The folder that relative paths start from.
        place: The row's file and number, for error messages.
        image_stamps: Receives each image file's size and modification time, by which the cache notices a change.
    """
    images_and_texts = [read_image(image, folder, place, vision, image_stamps) for image in example.images]
    example.images = [image for image, _ in images_and_texts]
    example.image_texts = [text for _, text in images_and_texts]


def expand_image_markers(text: str, example: Example, message_count: int, vision: Vision | None) -> str:
    """Return a prompt with each image's placeholder text in the place of its marker, as the processor would write it.

    `text` is the rendering of the example's first `message_count` messages, with the model's own marker for an image.
    """
    if vision is None:
        return text

    before_first_image, *after_each_image = text.split(vision.marker)
    expected_images = sum(message["content"].count(IMAGE_MARKER) for message in example.messages[:message_count])
    if len(after_each_image) != expected_images:
        raise dropped_by_template("an image")

    pieces = [before_first_image]
    for image_text, following_text in zip(example.image_texts, after_each_image, strict=False):
        pieces += [image_text, following_text]
    return "".join(pieces)
