"""Decode the images of a dataset's rows, and turn them into a model's inputs with its processor."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from transformers import BatchFeature, ProcessorMixin

from lit_ft.common.errors import UsageError, first_line

IMAGE_MARKER = "<image>"
"""The text that stands for an image in a message."""
MAX_PIXELS = 80_000_000
MAX_ASPECT = 200
"""The largest ratio of an image's long side to its short one. A processor scales the short side up."""

_THUMBNAIL_SIZE = (96, 96)
_MAX_8_BIT = 255
_MAX_16_BIT = 65535
# The outputs of a processor that describe the text, and not the image.
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


class ImageError(ValueError):
    """An image can't be used. The caller, which knows the image's row, turns this into a message for the user."""


class LazyImage:
    """An image that is held as a path or as encoded bytes, and is decoded only when its pixels are needed.

    Attributes:
        source: The path of its file, or the file's bytes.
        location: Where it is in the user's data, for error messages.
        key: A hash of its bytes, by which its features are cached. It is 0 only until it has been computed.
        tokens: How many placeholder tokens hold its place in the text. The model puts its features in their stead.
        inputs: The processor's tensors, such as `pixel_values`, if a data loader's worker has made them already.
    """

    def __init__(self, source: str | bytes, location: str = "", key: int = 0, tokens: int = 0) -> None:
        self.source = source
        self.location = location
        self.key = key
        self.tokens = tokens
        self.inputs: dict[str, Tensor] | None = None

    @property
    def name(self) -> str:
        """What an error message calls the image."""
        return self.source if isinstance(self.source, str) else "an embedded image"

    @contextmanager
    def opened(self) -> Iterator[Image.Image]:
        """Open the image and check its size. Only an image of floats is decoded, to check its values.

        Raises:
            ImageError: If the image is too large or can't be read, here or inside the caller's `with` block.
        """
        file = self.source if isinstance(self.source, str) else io.BytesIO(self.source)
        try:
            # Pillow warns about odd metadata, and about sizes that `_check_size` refuses.
            with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_safe_formats()) as image:
                _check_size(image)
                if image.mode == "F" and not np.isfinite(np.asarray(image).max()):
                    raise ValueError("some of its pixels are NaN or infinite")
                yield image
        except Image.DecompressionBombError:
            raise ImageError(f"{self.name} has more than {MAX_PIXELS:,} pixels") from None
        except Image.UnidentifiedImageError:
            raise ImageError(f"{self.name} is not an image, or is corrupt") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow's decoders differ in what they raise
            raise ImageError(f"{self.name} can't be read ({first_line(error)})") from None

    def decode(self) -> Image.Image:
        """Return the image upright and in 8-bit RGB, with anything transparent on a white background."""
        with self.opened() as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I") or image.mode == "F":
                image = _scale_to_8_bits(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def thumbnail(self) -> str:
        """Return a small JPEG of the image as a data URI, or an empty string if the image can't be read."""
        try:
            image = self.decode()
        except ImageError:
            return ""

        jpeg = io.BytesIO()
        ImageOps.contain(image, _THUMBNAIL_SIZE).save(jpeg, "JPEG")
        return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()


def _safe_formats() -> list[str]:
    """Return every format that Pillow reads except EPS, which it would hand to Ghostscript to run."""
    Image.init()
    return [name for name in Image.ID if name != "EPS"]


def _check_size(image: Image.Image) -> None:
    """Raise an error, of a kind that Pillow raises too, if an image is too large or too narrow to process."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(f"it is {image.width}×{image.height}, over {MAX_ASPECT} times as long as wide")


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a greyscale image of wide integers or floats to the range 0 to 255, where Pillow would clip it.

    Only 16-bit images say which value is white. For the others it is the smallest usual limit that covers their pixels.
    """
    values = np.asarray(image, dtype=np.float32)
    if image.mode.startswith("I;16"):
        white = _MAX_16_BIT
    else:
        brightest = values.max()
        white = next(limit for limit in (1, _MAX_8_BIT, _MAX_16_BIT, brightest) if brightest <= limit)
    return Image.fromarray(np.rint(values.clip(0) * (_MAX_8_BIT / white)).astype(np.uint8))


class Vision:
    """A model's processor, used on one image at a time so that no image's tensors depend on its batch.

    Attributes:
        processor: The processor from transformers.
        placeholder: The id of the token whose embeddings an image's features replace.
        marker: The text that the chat template writes for an image.
    """

    def __init__(self, processor: ProcessorMixin, placeholder: int) -> None:
        self.processor = processor
        self.placeholder = placeholder
        self.marker = str(processor.image_token)
        self._text_by_size: dict[tuple[int, int], str] = {}

    def inputs(self, image: LazyImage) -> dict[str, Tensor]:
        """Return the tensors that the model takes for an image, decoding and processing it unless that was done."""
        if image.inputs is not None:
            return image.inputs

        try:
            processed = self.process(image.decode())
        except ImageError as error:  # every image was checked when the data was encoded
            raise UsageError(f"{image.location}: {error}. It has changed since the run began.") from None
        return self.image_inputs(processed)

    @staticmethod
    def image_inputs(processed: BatchFeature) -> dict[str, Tensor]:
        """Return the tensors of a processor's output that describe the image, such as `pixel_values`."""
        return {
            name: value for name, value in processed.items() if name not in _TEXT_INPUTS and isinstance(value, Tensor)
        }

    def process(self, image: Image.Image, text: str = "", **options: object) -> BatchFeature:
        """Run the processor, with any further `options`, on a batch of one: the image followed by `text`."""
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

    def expand_marker(self, size: tuple[int, int]) -> str:
        """Return the placeholder tokens, as text, that replace the marker for an image of this `(width, height)`.

        The processor is run on a blank image once for each size, so a row can be tokenized without processing its own.
        """
        if size not in self._text_by_size:
            processed = self.process(Image.new("RGB", size, "gray"), return_text_replacement_offsets=True)
            self._text_by_size[size] = processed["text_replacement_offsets"][0][0]["replacement"]
        return self._text_by_size[size]

    @cached_property
    def settings(self) -> list[object]:
        """Every setting that decides which tokens an image becomes, for the key of the cache of encoded data."""
        return [self.processor.to_dict(), self.processor.image_processor.to_dict(), self.placeholder]
