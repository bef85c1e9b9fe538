"""From an image as people have it to upright RGB pixels."""

import io
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.contract.errors import RequestError
from headrace.contract.media import Upload

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow's other readers are less hardened, and one runs Ghostscript
LOW_DETAIL = (512, 512)  # OpenAI's bound


def open_image(upload: Upload, most_pixels: int) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        image = Image.open(io.BytesIO(upload.data), formats=FORMATS)
        _check_size(image, most_pixels)  # from the header, before anything is decompressed
        pixels = _as_seen(image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise RequestError("it is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError as error:
        raise RequestError(f"it has too many pixels. {error}") from None
    except Exception as error:  # decoders raise all kinds
        raise RequestError(f"the file is damaged or incomplete ({error})") from None
    if upload.low_detail:
        pixels.thumbnail(LOW_DETAIL)
    return pixels


def save_image(given: Any) -> bytes:
    """Takes a Pillow image, or an array of bytes that is [height, width] or [height, width, channels]."""
    try:
        if not isinstance(given, Image.Image):
            if (pixels := np.asarray(given)).dtype != np.uint8 or pixels.ndim < 2:
                raise TypeError(f"it holds {pixels.dtype}, in the shape {list(pixels.shape)}")
            given = Image.fromarray(pixels)
        _as_seen(given).save(file := io.BytesIO(), "BMP")
    except Exception as error:
        raise RequestError(f"it is no URL, path, file, Pillow image or array of uint8 pixels ({error})") from None
    return file.getvalue()


def _check_size(image: Image.Image, most_pixels: int) -> None:
    if image.width * image.height > most_pixels:
        raise RequestError(f"it is {image.width} x {image.height}, and --max-image-pixels is {most_pixels}")


def _as_seen(image: Image.Image) -> Image.Image:
    """As a viewer shows it: turned as EXIF says, and on white where it is transparent."""
    image.load()
    with suppress(Exception):  # viewers ignore an EXIF block that is damaged
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16") or (
        image.mode == "I" and np.asarray(image).max() > 255
    ):  # Pillow would clip this grey
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
