"""What a model should be given for a camera's frame, in plain numpy."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..formats.images import FULL_RANGE, LUMA_SHARES, YUV_FORMATS, Fit, Image, Span, matrix_name

_LEVEL_ERROR = 2.0**-14  # some roundings of a float32 near 255
_PLACE_ERROR = 2.0**-20  # of the frame's longer side


@dataclass(frozen=True)
class Picture:
    image: Image
    levels: np.ndarray  # (camera, row, column, channel), from 0 to 255
    slack: np.ndarray | float  # how far float32 may be from them

    def as_input(self, noise: np.ndarray | float = 0) -> np.ndarray:
        """`noise` is in units of the slack."""
        image = self.image
        values = (self.levels + self.slack * noise - np.array(image.mean)) / np.array(image.std)
        if np.dtype(image.dtype).kind != "f":
            values = np.rint(values).clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max)
        values = values if image.channels_last else np.moveaxis(values, -1, -3)
        return values.astype(np.float32 if image.dtype == "float16" else image.dtype, order="C").reshape(image.shape)


def pictures_of(images: Mapping[str, Image], inputs: Mapping[str, np.ndarray]) -> dict[str, Picture]:
    found = {}
    for name, image in images.items():
        frames = inputs[name].reshape(image.cameras, -1)
        if image.fit == Fit.WARP:
            each = [_warped(image, *pair) for pair in zip(frames, inputs[matrix_name(name)].reshape(-1, 3, 3))]
            found[name] = Picture(image, *map(np.stack, zip(*each)))
        else:
            found[name] = Picture(image, np.stack([_fitted(image, frame) for frame in frames]), _LEVEL_ERROR)
    return found


def planes_of(image: Image, frame: np.ndarray) -> list[np.ndarray]:
    """Views of Y, U and V, of red, green and blue, or of gray. Chroma has its own size."""
    layout = image.frame
    rows = frame[: layout.height * layout.stride].reshape(layout.height, layout.stride)
    if image.format in ("rgb", "bgr", "rgba", "bgra"):
        step = len(image.format)
        return [rows[:, image.format.index(colour) : step * layout.width : step] for colour in "rgb"]
    if image.format in ("yuyv", "uyvy"):
        return [rows[:, image.format.index(own) : 2 * layout.width : 2 if own == "y" else 4] for own in "yuv"]
    if image.format == "gray":
        return [rows[:, : layout.width]]
    chroma = frame[layout.uv_offset :][: layout.height // 2 * layout.stride].reshape(-1, layout.stride)
    return [rows[:, : layout.width], chroma[:, 0 : layout.width : 2], chroma[:, 1 : layout.width : 2]]


def _fitted(image: Image, frame: np.ndarray) -> np.ndarray:
    def places(span: Span, own: int, camera: int) -> tuple[np.ndarray, np.ndarray]:
        """With whether the frame is there."""
        centres = np.arange(own) + 0.5 - span.start
        return centres * camera / span.length - 0.5, (centres > 0) & (centres < span.length)

    x, has_column = places(image.spans[0], image.width, image.frame.width)
    y, has_row = places(image.spans[1], image.height, image.frame.height)
    levels = np.full((image.height, image.width, len(image.mean)), image.pad or 0, np.float64)
    levels[np.ix_(has_row, has_column)] = _sampled(image, frame, x[None, has_column], y[has_row, None], ())
    return levels


def _warped(image: Image, frame: np.ndarray, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the levels and their slack."""
    y, x = np.indices((image.height, image.width))
    with np.errstate(all="ignore"):
        across, down, depth = np.tensordot(matrix.astype(np.float64), [x, y, np.ones_like(x)], 1)
        longer = max(image.frame.width, image.frame.height)
        x, y = (np.nan_to_num(place / depth, nan=-1).clip(-1, longer) for place in (across, down))
    levels, error = _sampled(image, frame, x, y, image.pad), _PLACE_ERROR * longer
    shifted = (_sampled(image, frame, x + right, y + lower, image.pad) for right, lower in ((error, 0), (0, error)))
    return levels, _LEVEL_ERROR + np.sum([np.abs(other - levels) for other in shifted], 0)


def _sampled(image: Image, frame: np.ndarray, x: np.ndarray, y: np.ndarray, outside: tuple[float, ...]) -> np.ndarray:
    planes, (height, width), total = planes_of(image, frame), (image.frame.height, image.frame.width), np.zeros(1)
    for row in (np.floor(y), np.floor(y) + 1):
        for column in (np.floor(x), np.floor(x) + 1):
            rows, columns = row.clip(0, height - 1).astype(int), column.clip(0, width - 1).astype(int)
            stored = [plane[rows * len(plane) // height, columns * plane.shape[1] // width] for plane in planes]
            colours = _decoded(image, np.stack(stored, -1).astype(np.float64))
            if outside:
                colours = np.where(((rows == row) & (columns == column))[..., None], colours, outside)
            total = total + colours * ((1 - abs(y - row)) * (1 - abs(x - column)))[..., None]
    return total


def _decoded(image: Image, stored: np.ndarray) -> np.ndarray:
    if image.format == "gray":
        return stored.repeat(len(image.mean), -1)
    if image.channels == "luma":
        return stored[..., :1]
    if image.format in YUV_FORMATS:
        stored = _from_yuv(stored, image.yuv)
    if image.channels == "gray":
        return stored @ luma_of("bt601")[:, None]
    return stored[..., ::-1] if image.channels == "bgr" else stored


def luma_of(standard: str) -> np.ndarray:
    red, blue = LUMA_SHARES[standard]
    return np.array([red, 1 - red - blue, blue])


def yuv_encoding(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix and the offsets that take red, green and blue to Y, U and V, by the standard's formula."""
    luma, (red, _, blue) = luma_of(name.removesuffix(FULL_RANGE)), np.eye(3)
    encoding = np.array([luma, (blue - luma) / (2 - 2 * luma[2]), (red - luma) / (2 - 2 * luma[0])])
    black, spans = (0, [255, 255, 255]) if name.endswith(FULL_RANGE) else (16, [219, 224, 224])
    return encoding * np.array(spans)[:, None] / 255, np.array([black, 128, 128])


def _from_yuv(yuv: np.ndarray, name: str) -> np.ndarray:
    """Like OpenCV, it takes luma below black for black."""
    matrix, offsets = yuv_encoding(name)
    return ((np.maximum(yuv, [offsets[0], 0, 0]) - offsets) @ np.linalg.inv(matrix).T).clip(0, 255)
