"""Image decoding: from an uploaded file to upright RGB pixels."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from headrace.contract.multimodal import MultiModalData
from headrace.errors import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow's other readers are less hardened, and one runs Ghostscript
LOW_DETAIL = (512, 512)  # OpenAI's bound
ORDINARY_PIXELS = 1 << 24  # an image of no more is always decoded whole
LEAST_REDUCED_SIDE = 1024  # longer than the side of any family's tile
REDUCTIONS = (8, 4, 2)  # those that a JPEG decoder can make as it decodes
TRANSPOSITIONS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)

Size = tuple[int, int]  # width, height


def measure_image(mm_data: MultiModalData, max_pixels: int) -> Size:
    """Once it is upright, and before any reduction. Only its header is read."""
    with _reading(mm_data, max_pixels) as image:
        return (image.height, image.width) if _orientation(image) in SIDEWAYS else image.size


def open_image(mm_data: MultiModalData, max_pixels: int) -> Image.Image:
    """Of an animation, the first frame."""
    with _reading(mm_data, max_pixels) as image:
        orientation, reduction = _orientation(image), mm_data.reduction
        if reduction > 1 and image.draft(None, (image.width // reduction, image.height // reduction)):
            reduction = 1  # the decoder sees to it
        pixels = _as_seen(image, orientation, reduction)
    if mm_data.low_detail:
        pixels.thumbnail(LOW_DETAIL)
    return pixels


def blank_image(size: Size, mm_data: MultiModalData) -> Image.Image:
    """As large as what `open_image` gives for a file of that size."""
    width, height = (math.ceil(side / mm_data.reduction) for side in size)
    pixels = Image.new("RGB", (width, height))
    if mm_data.low_detail:
        pixels.thumbnail(LOW_DETAIL)
    return pixels


def possible_reductions(size: Size) -> list[int]:
    """The strongest first."""
    if math.prod(size) <= ORDINARY_PIXELS:
        return []
    return [reduction for reduction in REDUCTIONS if min(size) >= reduction * LEAST_REDUCED_SIDE]


def save_image(given: Any) -> bytes:
    """Takes a Pillow image, or an array of bytes that is [height, width] or [height, width, channels]."""
    try:
        if not isinstance(given, Image.Image):
            if (pixels := np.asarray(given)).dtype != np.uint8 or pixels.ndim < 2:
                raise TypeError(f"it holds {pixels.dtype}, in the shape {list(pixels.shape)}")
            given = Image.fromarray(pixels)
        given.load()
        _as_seen(given, _orientation(given)).save(file := io.BytesIO(), "BMP")
    except Exception as error:
        raise RequestError(f"it is no URL, path, file, Pillow image or array of uint8 pixels ({error})") from None
    return file.getvalue()


@contextmanager
def _reading(mm_data: MultiModalData, max_pixels: int) -> Iterator[Image.Image]:
    """Opens it without decoding it, and names whatever then goes wrong."""
    try:
        image = Image.open(io.BytesIO(mm_data.data), formats=FORMATS)
        if image.width * image.height > max_pixels:
            raise RequestError(f"it is {image.width} x {image.height}, and --max-image-pixels is {max_pixels}")
        if image.format == "PNG" and (start := mm_data.data.rfind(b"eXIf")) > 0:
            # This chunk may follow the pixels, where Pillow would find it only by decoding them.
            length = int.from_bytes(mm_data.data[start - 4 : start])
            image.info.setdefault("exif", mm_data.data[start + 4 : start + 4 + length])
        yield image
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError("it is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"it has too many pixels. {error}") from None
    except Exception as error:  # decoders raise all kinds
        raise RequestError(f"the file is damaged or incomplete ({error})") from None


def _orientation(image: Image.Image) -> Any:
    with suppress(Exception):  # viewers ignore an EXIF block that is damaged
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # a PNG's own method would decode it
    return None


def _as_seen(image: Image.Image, orientation: Any, reduction: int = 1) -> Image.Image:
    """As a viewer shows it: rotated as EXIF says, and on white where it is transparent."""
    image.load()
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip this grey
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:  # or it would make a copy
        image = image.convert(mode)
    if reduction > 1:
        image = image.reduce(reduction)
    if mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    if orientation in TRANSPOSITIONS:
        image = image.transpose(TRANSPOSITIONS[orientation])
    return image
