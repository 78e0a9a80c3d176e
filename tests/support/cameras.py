"""Frames of real pictures in each format, and what OpenCV makes of them."""

import cv2
import numpy as np

from . import needs

_TO = {
    "rgba": cv2.COLOR_RGB2RGBA,
    "bgra": cv2.COLOR_RGB2BGRA,
    "bgr": cv2.COLOR_RGB2BGR,
    "gray": cv2.COLOR_RGB2GRAY,
    "yuyv": cv2.COLOR_RGB2YUV_YUY2,
    "uyvy": cv2.COLOR_RGB2YUV_UYVY,
}
_FROM = {
    **{"rgba": cv2.COLOR_RGBA2RGB, "bgra": cv2.COLOR_BGRA2RGB},
    **{"bgr": cv2.COLOR_BGR2RGB, "gray": cv2.COLOR_GRAY2RGB, "nv12": cv2.COLOR_YUV2RGB_NV12},
    **{"yuyv": cv2.COLOR_YUV2RGB_YUY2, "uyvy": cv2.COLOR_YUV2RGB_UYVY},
}
_TO_LUMA = {"nv12": cv2.COLOR_YUV2GRAY_NV12, "yuyv": cv2.COLOR_YUV2GRAY_YUY2, "uyvy": cv2.COLOR_YUV2GRAY_UYVY}


def photograph(size, name="astronaut"):
    needs.package("skimage")
    import skimage.data

    return cv2.resize(getattr(skimage.data, name)(), size, interpolation=cv2.INTER_AREA)


def encoded(rgb, form):
    """In its natural shape."""
    if form != "nv12":
        return cv2.cvtColor(rgb, _TO[form]) if form in _TO else rgb
    planar, height = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420), len(rgb)
    return np.vstack([planar[:height], planar[height:].reshape(2, -1).T.reshape(height // 2, -1)])


def laid_out(frame, settings):
    """Flat, with noise wherever the layout has no pixel."""
    rows, layout, height = frame.reshape(len(frame), -1), settings.get("layout"), settings["camera"][1]
    if not layout:
        return frame
    stride, flat = layout["stride"], np.random.default_rng(0).integers(0, 256, layout["size"], np.uint8)
    for number, row in enumerate(rows):
        start = number * stride if number < height else layout["uv_offset"] + (number - height) * stride
        flat[start : start + len(row)] = row
    return flat


def by_opencv(frame, settings, size, matrix=None):
    """Levels from 0 to 255, as (channel, row, column)."""
    form, fit, (width, height) = settings.get("format", "rgb"), settings.get("fit", "stretch"), size
    picture = cv2.cvtColor(frame, _FROM[form]) if form in _FROM else frame
    if (channels := settings.get("channels", "rgb")) == "luma":
        picture = cv2.cvtColor(frame, _TO_LUMA[form])
    elif channels != "rgb":
        picture = cv2.cvtColor(picture, _TO[channels])
    pad = np.broadcast_to(settings.get("pad", 114), 3).tolist()
    scale = (min if fit == "letterbox" else max)(np.divide(size, settings["camera"]))
    if fit == "warp":
        border = cv2.BORDER_CONSTANT if "pad" in settings else cv2.BORDER_REPLICATE
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        picture = cv2.warpPerspective(picture, matrix, size, flags=flags, borderMode=border, borderValue=pad)
    else:
        picture = cv2.resize(
            picture, size if fit == "stretch" else [round(side * scale) for side in settings["camera"]]
        )
    spare_rows, spare_columns = np.abs(np.subtract(picture.shape[:2], (height, width))).tolist()
    top, left = spare_rows // 2, spare_columns // 2
    if fit == "letterbox":
        margins = top, spare_rows - top, left, spare_columns - left
        picture = cv2.copyMakeBorder(picture, *margins, cv2.BORDER_CONSTANT, value=pad)
    elif fit == "crop":
        picture = picture[top : top + height, left : left + width]
    return np.atleast_3d(picture).transpose(2, 0, 1).astype(np.float32)
