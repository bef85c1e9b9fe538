"""Images as people have them. What each should look like is built by hand, from the format's own definition."""

import io

import numpy as np
import pytest
from PIL import Image

from headrace.contract.errors import RequestError
from headrace.contract.media import Upload
from headrace.media.images import open_image, save_image
from tests.support.vision import file_of, picture

PICTURE = picture(60, 40)
PIXELS = np.asarray(PICTURE)
GREY = PIXELS[..., 0]
ORIENTATION = 0x0112


def opened(data, most_pixels=10**6, **options):
    return np.asarray(open_image(Upload("image", data, **options), most_pixels)).astype(int)


@pytest.mark.parametrize(
    ("data", "expected", "loss"),
    [
        (file_of(PICTURE), PIXELS, 0),
        (file_of(PICTURE, "BMP"), PIXELS, 0),
        (file_of(PICTURE, "WEBP", lossless=True), PIXELS, 0),
        (file_of(PICTURE, "JPEG", quality=98, subsampling=0, progressive=True), PIXELS, 2),
        (file_of(PICTURE.convert("CMYK"), "JPEG", quality=98), PIXELS, 2),
        (file_of(PICTURE, "GIF", save_all=True, append_images=[picture(60, 40, seed=1)]), PIXELS, 8),
        (file_of(Image.fromarray(GREY)), GREY[..., None], 0),
        (file_of(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY[..., None], 0),
        (save_image(Image.fromarray(GREY).convert("I")), GREY[..., None], 0),
        (file_of(PICTURE, exif=b"Exif\0\0junk"), PIXELS, 0),
    ],
    ids=["png", "bmp", "webp", "jpeg", "cmyk", "animated gif", "grey", "16-bit grey", "32-bit grey", "bad exif"],
)
def test_each_format_gives_its_picture_in_rgb(data, expected, loss):
    assert opened(data).shape == PIXELS.shape
    assert np.abs(opened(data) - expected).mean() <= loss


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_is_white(kind):
    pixels = np.zeros((4, 6, 4), np.uint8)  # black, and opaque only on the left
    pixels[:, :3, 3] = 255
    expected = np.where(pixels[..., 3:] == 255, 0, 255).repeat(3, axis=2)
    assert (opened(file_of(Image.fromarray(pixels), kind, lossless=True)) == expected).all()


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_a_photo_is_turned_as_its_exif_says(orientation, turns):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    data = file_of(PICTURE, "JPEG", exif=exif, quality=98, subsampling=0)
    for file in (data, save_image(Image.open(io.BytesIO(data)))):
        assert np.abs(opened(file) - np.rot90(PIXELS, turns)).mean() <= 2


def test_low_detail_fits_the_image_into_512_pixels():
    assert opened(file_of(picture(1024, 256)), low_detail=True).shape == (128, 512, 3)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (file_of(PICTURE, "EPS"), "not a PNG"),
        (file_of(PICTURE)[:300], "damaged or incomplete"),
        (file_of(Image.new("1", (2000, 501))), "2000 x 501, and --max-image-pixels is 1000000"),
    ],
    ids=["empty", "svg", "eps", "cut short", "too large"],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        opened(data)
