"""Find, check and measure the images that a row names, before training starts.

In a prompt, an image is a run of placeholder tokens, whose embeddings its features replace. Its key is a hash of its
bytes, which tells it from other images with the same tokens.
"""

import base64
import binascii
import hashlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from PIL import ExifTags, Image

from lit_ft.data.encoding.example import RowError
from lit_ft.processing.images import ImageError, LazyImage, Vision

FileStamps = dict[str, list[int] | None]
"""The size and modification time of each image file, by path. The cache uses them to notice a changed image."""

_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("I", "F")  # 32-bit pixels, which PNG can't hold
_KEY_BYTES = 7  # so that a key fits a signed 64-bit integer


def file_stamp(path: str) -> list[int] | None:
    """Return a file's size in bytes and its modification time in nanoseconds, or None if there is no such file."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def read_image(cell: object, folder: Path, place: str, vision: Vision, stamps: FileStamps) -> tuple[LazyImage, str]:
    """Check that an image of a row decodes, and return it with the placeholder text that stands for it in the prompt.

    Args:
        cell: The image as the row gives it: a path, a data URI, bytes, a PIL image, or a mapping with one of those.
        folder: What a relative path starts from.
        place: The row's file and number, for messages.
        vision: The model's image processing, which decides how many tokens the image takes.
        stamps: Receives the size and modification time of the image's file, or None if the file is missing.

    Raises:
        RowError: If the image is missing or can't be used.
    """
    source = _path_or_bytes(cell, folder)
    if isinstance(source, str):
        stamps[source] = file_stamp(source)
        if stamps[source] is None or not Path(source).is_file():
            raise RowError(f"the image {source} does not exist")

    image = LazyImage(source, place)
    try:
        placeholder_text = vision.expand_marker(_decode_and_measure(image))
    except ImageError as error:
        raise RowError(str(error)) from None

    digest = hashlib.sha256(Path(source).read_bytes() if isinstance(source, str) else source).digest()
    image.key = int.from_bytes(digest[:_KEY_BYTES]) + 1  # 0 marks a position that has no image
    placeholder_token = vision.processor.tokenizer.convert_ids_to_tokens(vision.placeholder)
    image.tokens = placeholder_text.count(placeholder_token)
    return image, placeholder_text


def _decode_and_measure(image: LazyImage) -> tuple[int, int]:
    """Decode an image, so that damage shows before training, and return its (width, height) when turned upright."""
    with image.opened() as pil_image:
        width, height = pil_image.size
        pil_image.draft("RGB", (32, 32))  # a JPEG is then decoded at an eighth of its size
        pil_image.load()
        is_sideways = pil_image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS_ORIENTATIONS
        if is_sideways and pil_image.format != "TIFF":  # Pillow gives a TIFF's size as upright already
            return height, width
        return width, height


def _path_or_bytes(cell: object, folder: Path) -> str | bytes:
    """Return the absolute path of the image that a cell names, or the file's bytes if the cell holds the image."""
    if isinstance(cell, Mapping):  # as `datasets` and the content parts of OpenAI's messages hold images
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    if isinstance(cell, Image.Image):
        return image_to_bytes(cell)
    if isinstance(cell, bytes | bytearray):
        return bytes(cell)
    if not isinstance(cell, str | os.PathLike):
        raise RowError(f"an image must be a path, a data URI, bytes or a PIL image, not {type(cell).__name__}")

    location = os.fspath(cell).strip()
    if location.startswith("data:"):
        try:
            return base64.b64decode(location.partition(";base64,")[2])
        except (binascii.Error, ValueError):
            raise RowError("an image's data URI is not valid base64") from None
    if location.startswith("file://"):
        location = unquote(urlsplit(location).path)
    elif "://" in location:
        raise RowError(f"the image {location[:80]} is a URL, and lit-ft fetches none. Download it, and give its path")
    return str(folder.resolve() / os.path.expanduser(location))  # noqa: PTH111 (which leaves an unknown ~name alone)


def image_to_bytes(image: Image.Image) -> bytes:
    """Return a PIL image as the bytes of a lossless file, PNG or TIFF, that keeps its EXIF orientation."""
    buffer = io.BytesIO()
    file_format = "TIFF" if image.mode in _TIFF_MODES else "PNG"
    try:
        storable = image if image.mode in (*_PNG_MODES, *_TIFF_MODES) else image.convert("RGB")
        storable.save(buffer, file_format, exif=image.getexif(), compress_level=1)
    except OSError as error:
        raise RowError(f"the image can't be read ({error})") from None
    return buffer.getvalue()
