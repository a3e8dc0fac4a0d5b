"""An image of a row, and what a model's processor makes of it."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from lit_ft.common.errors import UsageError, first_line

MARKER = "<image>"
"""Where an image stands in a message."""
MAX_PIXELS, MAX_ASPECT = 80_000_000, 200
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


class ImageError(ValueError):
    """Why an image can't be used. Whoever knows its row turns this into a message for the user."""


class LazyImage:
    """Holds a path or encoded bytes, and is decoded only when its pixels are needed."""

    def __init__(self, source: str | bytes, location: str = "", key: int = 0, tokens: int = 0) -> None:
        self.source, self.location = source, location
        self.key = key
        """A hash of its bytes, never 0."""
        self.tokens = tokens
        """How many placeholder tokens its features replace."""
        self.inputs: dict[str, Tensor] | None = None
        """The processor's tensors, if a worker has made them."""

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else "an embedded image"

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about sizes that are refused below, and about odd metadata
                with Image.open(
                    self.source if isinstance(self.source, str) else io.BytesIO(self.source), formats=_formats()
                ) as image:
                    if image.width * image.height > MAX_PIXELS:
                        raise Image.DecompressionBombError
                    if max(image.size) > MAX_ASPECT * min(image.size):  # a processor scales up its short side
                        raise ValueError(f"it is {image.width}×{image.height}, over {MAX_ASPECT} times as long as wide")
                    yield image
        except Image.DecompressionBombError:
            raise ImageError(f"{self.name} has more than {MAX_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise ImageError(f"{self.name} is not an image, or is corrupt") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:  # each of Pillow's decoders has its own
            raise ImageError(f"{self.name} can't be read ({first_line(error)})") from None

    def decode(self) -> Image.Image:
        """Upright and in RGB, with anything transparent on white."""
        with self.opened() as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
                values = np.asarray(image, dtype=np.float32)
                top = (
                    65535
                    if image.mode.startswith("I;16")
                    else next(t for t in (1, 255, 65535, values.max()) if values.max() <= t)
                )
                image = Image.fromarray(np.rint(values.clip(0) * (255 / top)).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def thumbnail(self) -> str:
        """As a data URI, or empty if the file is gone."""
        try:
            image, stream = self.decode(), io.BytesIO()
        except ImageError:
            return ""
        ImageOps.contain(image, (96, 96)).save(stream, "JPEG")
        return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()


def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name != "EPS"]  # which Pillow would hand to Ghostscript


class Vision:
    """A model's processor, used on one image at a time so that no image depends on its batch."""

    def __init__(self, processor: ProcessorMixin, placeholder: int) -> None:
        self.processor, self.placeholder = processor, placeholder
        self.marker = str(processor.image_token)
        """What the chat template writes for an image."""
        self._texts: dict[tuple[int, int], str] = {}

    def inputs(self, picture: LazyImage) -> dict[str, Tensor]:
        if picture.inputs is not None:
            return picture.inputs
        try:
            found = self.process(picture.decode())
        except ImageError as error:
            raise UsageError(f"{picture.location}: {error}. It has changed since the run began.") from None
        return self.image_inputs(found)

    @staticmethod
    def image_inputs(processed: BatchFeature) -> dict[str, Tensor]:
        return {name: v for name, v in processed.items() if name not in _TEXT_INPUTS and isinstance(v, Tensor)}

    def process(self, image: Image.Image, text: str = "", **options: Any) -> BatchFeature:
        try:
            return self.processor(
                images=[[image]],
                text=[self.marker + text],
                return_tensors="pt",
                input_data_format="channels_last",
                **options,
            )
        except ValueError as error:
            raise ImageError(
                f"the processor refuses an image of {image.width}×{image.height} ({first_line(error)})"
            ) from None

    def text_for(self, size: tuple[int, int]) -> str:
        """What the processor puts in place of the marker, for an image of this size."""
        if size not in self._texts:
            found = self.process(Image.new("RGB", size, "gray"), return_text_replacement_offsets=True)
            self._texts[size] = found["text_replacement_offsets"][0][0]["replacement"]
        return self._texts[size]

    @cached_property
    def settings(self) -> list[Any]:
        """Whatever decides an image's tokens."""
        return [self.processor.to_dict(), self.processor.image_processor.to_dict(), self.placeholder]
