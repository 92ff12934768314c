"""From an image file to the picture that a viewer shows."""

from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # of Pillow's others, some run a program


class BadImage(ValueError):
    """The message continues a sentence that begins with the image's name."""


def open_image(content: bytes) -> Image.Image:
    """Reads only the header, which has the size."""
    try:
        return Image.open(BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise BadImage("has too many pixels. Scale it down.") from error
    except Exception as error:  # a reader raises whatever the bytes lead it to
        raise BadImage(f"is damaged, or is none of {', '.join(FORMATS)}. Save it again as one of those.") from error


def decode_image(opened: Image.Image) -> Image.Image:
    """In RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    if opened.mode in ("I", "F"):
        raise BadImage("has 32 bits for a value, in no known range. Save it with 8 or 16.")
    try:
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I;16"):  # Pillow would clip it to white
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture.convert("RGB")
    except Exception as error:
        raise BadImage("is damaged or cut short. Save it again.") from error
    finally:
        opened.close()
