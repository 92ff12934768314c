"""Files as cameras, editors and scanners save them give the picture that a viewer shows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.vision import drawing, file_of

Image = pytest.importorskip("PIL.Image")

from accelerate_awq.model_patches.images.files import BadImage, decode_image, open_image  # noqa: E402

PICTURE = drawing("red")
PICTURE.paste("blue", (0, 0, 30, 12))  # so that every turn and mirror shows


def error(content, expected=PICTURE):
    picture = decode_image(open_image(content))
    assert (picture.mode, picture.size) == ("RGB", expected.size)
    return np.abs(np.asarray(picture, float) - np.asarray(expected.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("format", "mode"),
    [(format, "RGB") for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")]
    + [("PNG", "P"), ("PNG", "RGBA"), ("JPEG", "CMYK"), ("TIFF", "CMYK")],
)
def test_a_format_and_a_mode(format, mode):
    assert error(file_of(PICTURE.convert(mode), format)) < 4


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90")])
def test_it_is_turned_as_its_exif_says(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert error(file_of(PICTURE.transpose(Image.Transpose[stored]), format, exif=exif)) < 4


def test_what_is_transparent_is_white():
    pixels = np.array(PICTURE.convert("RGBA"))
    pixels[pixels.min(-1) == 255] = 0  # black underneath, as most programs leave it
    cut_out = Image.fromarray(pixels)
    for content in (file_of(cut_out), file_of(cut_out.quantize()), file_of(cut_out, "GIF")):
        assert error(content) < 1
    assert error(file_of(cut_out.convert("LA")), PICTURE.convert("L")) < 1


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bits_are_scaled_and_32_refused(format):
    grey = PICTURE.convert("L")
    assert error(file_of(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), format), grey) == 0
    with pytest.raises(BadImage, match="32 bits"):
        error(file_of(grey.convert("F"), "TIFF"))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    assert error(file_of(PICTURE, format, save_all=True, append_images=[drawing("green")])) < 4


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.floats(0, 0.9))
def test_a_file_that_is_cut_short_is_refused(format, share):
    content = file_of(PICTURE, format)
    with pytest.raises(BadImage, match="damaged"):
        error(content[: int(len(content) * share)])


def test_postscript_is_not_read():
    with pytest.raises(BadImage, match="none of PNG"):
        open_image(file_of(PICTURE, "EPS"))
