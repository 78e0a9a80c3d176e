"""Turns a picture's file into the frame that the camera would have given for it."""

import io
import warnings
from pathlib import Path

import numpy as np

from ..errors import Error, first_line
from ..formats.images import YUV_FORMATS, Image
from .image_reference import luma_of, planes_of, yuv_encoding

_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP")


def frame_of(path: Path, data: bytes, image: Image) -> np.ndarray:
    rgb = _decoded(path, data, image.frame.width, image.frame.height).astype(np.float32)
    if image.format in YUV_FORMATS:
        matrix, offsets = yuv_encoding(image.yuv)
        components = rgb @ matrix.T.astype(np.float32) + offsets.astype(np.float32)
    else:
        components = rgb @ luma_of("bt601")[:, None] if image.format == "gray" else rgb
    frame = np.zeros(image.frame.size, np.uint8)
    for plane, component in zip(planes_of(image, frame), np.moveaxis(components, -1, 0)):
        rows, columns = plane.shape
        # A sample of chroma is the mean of the pixels that share it.
        shared = component.reshape(rows, len(component) // rows, columns, -1).mean((1, 3))
        plane[...] = np.rint(shared).clip(0, 255)
    return frame


def _decoded(path: Path, data: bytes, width: int, height: int) -> np.ndarray:
    """A picture of another size is scaled until it covers the camera's frame, and is cut to that."""
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise Error(f"{path}: reading a picture needs the Python package pillow. Install it.") from None
    try:
        with warnings.catch_warnings(action="error", category=PIL.Image.DecompressionBombWarning):
            stored = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if stored.mode.startswith(("I", "F")):
            raise Error(f"{path}: its pixels have over 8 bits, and the camera's have 8. Save it with 8.")
        picture = PIL.ImageOps.exif_transpose(stored).convert("RGB")
    except PIL.UnidentifiedImageError:
        raise Error(f"{path}: this is not a picture. Save it again, or remove it.") from None
    except (OSError, ValueError, SyntaxError, Warning, PIL.Image.DecompressionBombError) as error:
        raise Error(f"{path}: cannot read the picture ({first_line(error)}). Save it again, or remove it.") from None
    return np.asarray(picture if picture.size == (width, height) else PIL.ImageOps.fit(picture, (width, height)))
