"""Images as people have them. What each should look like is built by hand, from the format's own definition."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from headrace.contract.multimodal import MultiModalData
from headrace.errors import RequestError
from headrace.models.multimodal.images import blank_image, measure_image, open_image, save_image
from tests.support.vision import file_of, picture

PICTURE = picture(60, 40)
PIXELS = np.asarray(PICTURE)
GREY = PIXELS[..., 0]
ORIENTATION = 0x0112


def opened(data, max_pixels=10**6, **options):
    """The front end has counted its tokens from the header's size."""
    mm_data = MultiModalData("image", data, **options)
    pixels = open_image(mm_data, max_pixels)
    assert pixels.size == blank_image(measure_image(mm_data, max_pixels), mm_data).size
    return np.asarray(pixels).astype(int)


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


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_each_orientation_gives_the_pixels_that_pillow_does(kind, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    data = file_of(PICTURE, kind, exif=exif)
    assert np.array_equal(opened(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_a_png_may_have_its_exif_after_its_pixels():
    exif = Image.Exif()
    exif[ORIENTATION] = 8
    data = file_of(PICTURE, exif=exif)
    first, pixels, end = (data.index(name) - 4 for name in (b"eXIf", b"IDAT", b"IEND"))
    assert np.array_equal(opened(data[:first] + data[pixels:end] + data[first:pixels] + data[end:]), np.rot90(PIXELS))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_measuring_decodes_nothing(kind, monkeypatch):
    data, loads = file_of(PICTURE, kind), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", loads.append)
    assert measure_image(MultiModalData("image", data), 10**6) == (60, 40) and not loads


@pytest.mark.parametrize("reduction", [2, 4, 8])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_reduced_image_has_the_means_of_its_squares(kind, reduction):
    data = file_of(picture(403, 301), kind, quality=98, subsampling=0)
    squares = opened(data)[:296, :400].reshape(296 // reduction, reduction, 400 // reduction, reduction, 3)
    reduced = opened(data, reduction=reduction)[: 296 // reduction, : 400 // reduction]
    assert np.abs(reduced - squares.mean((1, 3))).mean() < 1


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
