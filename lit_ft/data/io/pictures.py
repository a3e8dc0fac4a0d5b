"""The images that a row names, checked and measured before training starts."""

import base64
import binascii
import hashlib
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from PIL import ExifTags, Image

from lit_ft.data.encoding.example import RowError
from lit_ft.processing.images import ImageError, LazyImage, Vision

Stamps = dict[str, list[int] | None]
"""The size and time of each image file, by which the cache notices a change."""
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


def stamp(path: str) -> list[int] | None:
    try:
        found = Path(path).stat()
    except (OSError, ValueError):
        return None
    return [found.st_size, found.st_mtime_ns]


def read_picture(given: Any, folder: Path, place: str, vision: Vision, stamps: Stamps) -> tuple[LazyImage, str]:
    """The picture, and the text that stands for it."""
    source = _source(given, folder)
    if isinstance(source, str):
        stamps[source] = stamp(source)
        if stamps[source] is None or not Path(source).is_file():
            raise RowError(f"the image {source} does not exist")
    picture = LazyImage(source, place)
    try:
        with picture.opened() as image:
            size = image.size
            image.draft("RGB", (32, 32))  # a JPEG is then checked at an eighth of its size
            image.load()
            size = (
                size[::-1]
                if image.getexif().get(ExifTags.Base.Orientation) in _TURNED and image.format != "TIFF"
                else size
            )
        text = vision.text_for(size)
    except ImageError as error:
        raise RowError(str(error)) from None
    digest = hashlib.sha256(Path(source).read_bytes() if isinstance(source, str) else source).digest()
    picture.key = int.from_bytes(digest[:7]) + 1
    picture.tokens = text.count(vision.processor.tokenizer.convert_ids_to_tokens(vision.placeholder))
    return picture, text


def _source(given: Any, folder: Path) -> str | bytes:
    if isinstance(given, Mapping):  # as `datasets` and OpenAI's parts hold them
        given = given.get("bytes") or given.get("path") or given.get("url")
    if isinstance(given, Image.Image):
        return encoded(given)
    if isinstance(given, bytes | bytearray):
        return bytes(given)
    if not isinstance(given, str | os.PathLike):
        raise RowError(f"an image must be a path, a data URI, bytes or a PIL image, not {type(given).__name__}")
    text = os.fspath(given).strip()
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(";base64,")[2])
        except (binascii.Error, ValueError):
            raise RowError("an image's data URI is not valid base64") from None
    if text.startswith("file://"):
        text = unquote(urlsplit(text).path)
    elif "://" in text:
        raise RowError(f"the image {text[:80]} is a URL, and lit-ft fetches none. Download it, and give its path")
    return str(folder.resolve() / os.path.expanduser(text))  # noqa: PTH111 (which leaves an unknown ~name alone)


def encoded(image: Image.Image) -> bytes:
    """Without loss, and with its orientation."""
    stream = io.BytesIO()
    try:
        kept = image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I", "F") else image.convert("RGB")
        kept.save(stream, "TIFF" if image.mode in ("I", "F") else "PNG", exif=image.getexif(), compress_level=1)
    except OSError as error:
        raise RowError(f"the image can't be read ({error})") from None
    return stream.getvalue()
