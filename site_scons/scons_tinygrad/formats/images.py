"""The builders' `images`: how a camera's frame becomes one of a model's inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ..errors import Error, choices
from . import frames
from .frames import Frame
from .words import Word

# In the first plane.
PIXEL_BYTES = {"rgb": 3, "bgr": 3, "gray": 1, "nv12": 1, "yuyv": 2, "uyvy": 2, "rgba": 4, "bgra": 4}
YUV_FORMATS = ("nv12", "yuyv", "uyvy")
CHANNELS = ("rgb", "bgr", "gray", "luma")  # the last is the Y plane as it is stored
# The shares of red and of blue in luma.
LUMA_SHARES = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
FULL_RANGE = "-full"
_YUVS = [name + ending for name in LUMA_SHARES for ending in ("", FULL_RANGE)]
_KEYS = ("camera", "format", "fit", "channels", "mean", "std", "pad", "layout", "yuv")
_LETTERBOX_PAD = 114
_LARGEST_NUMBER = 1e6
_BYTE_RANGES = {"uint8": (0, 255), "int8": (-128, 127)}
# A quantiser that was calibrated on real pictures may clamp the darkest or brightest levels, and merge neighbours.
_MOST_CLAMPED_LEVELS, _FEWEST_DISTINCT_LEVELS = 32, 16


class Fit(Word):
    STRETCH = "stretch"
    LETTERBOX = "letterbox"
    CROP = "crop"
    WARP = "warp"


@dataclass(frozen=True)
class Span:
    """Where the whole frame lies along one side of the model's input. A crop starts before it."""

    start: int
    length: int


@dataclass(frozen=True)
class Image:
    frame: Frame
    format: str
    fit: str
    yuv: str
    # Each of these has one number or one for each channel, until the model is known:
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad: tuple[float, ...]  # none repeats the frame's edge
    channels: str  # empty until then, if the build file does not say
    # Of the model's input:
    width: int = 0
    height: int = 0
    channels_last: bool = False
    shape: tuple[int, ...] = ()
    dtype: str = ""
    cameras: int = 1  # the pictures that it holds. Their frames follow each other

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Image":
        """As in a manifest, to which a later release may have added keys."""
        frame = Frame(*(record["frame"][item.name] for item in fields(Frame)))
        values = (record[item.name] for item in fields(Image)[1:] if item.name in record or item.name != "cameras")
        return Image(frame, *(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]

    @property
    def title(self) -> str:
        padding = "" if self.frame.stride == self._row_bytes else f" with a stride of {self.frame.stride}"
        several = f" from each of {self.cameras} cameras" * (self.cameras > 1)
        return f"{self.frame.width}x{self.frame.height} {self.format}{padding}{several}"

    @property
    def size(self) -> int:
        """Returns the bytes of all its frames."""
        return self.cameras * self.frame.size

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return (3, 3) if self.cameras == 1 else (self.cameras, 3, 3)

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        """Returns those that all its frames may be given in together, the most natural first."""
        if self.cameras == 1:
            return self.frame_shapes
        stacks = dict.fromkeys([(self.cameras,), self.shape[:-3]])
        return [*((*stack, *shape) for stack in stacks for shape in self.frame_shapes), (self.size,)]

    @property
    def has_one_component(self) -> bool:
        """Whether the model gets one byte of each pixel, with nothing to decode."""
        return self.format == "gray" or self.channels == "luma"

    @property
    def _row_bytes(self) -> int:
        return self.frame.width * PIXEL_BYTES[self.format]

    @property
    def frame_shapes(self) -> list[tuple[int, ...]]:
        """Those that a frame may be given in, the most natural first."""
        size, stride, pixel = self.frame.size, self.frame.stride, PIXEL_BYTES[self.format]
        shapes = [(size // stride, stride // pixel, pixel), (size // stride, stride)]
        return [shape for shape in (*shapes[:: 1 if pixel > 1 else -1], (size,)) if math.prod(shape) == size]

    @property
    def spans(self) -> tuple[Span, Span]:
        """Across, then down."""
        sides = (self.width, self.frame.width), (self.height, self.frame.height)
        scales = [own / camera for own, camera in sides]
        if self.fit != Fit.STRETCH:
            scales = [min(scales) if self.fit == Fit.LETTERBOX else max(scales)] * 2
        lengths = [max(round(camera * scale), 1) for (_, camera), scale in zip(sides, scales)]
        across, down = (Span(int((own - length) / 2), length) for (own, _), length in zip(sides, lengths))
        return across, down

    @property
    def to_camera(self) -> list[list[float]] | None:
        """For coordinates in which a picture spans from 0 to its width, as boxes have. A warp's caller has its own."""
        if self.fit == Fit.WARP:
            return None
        across, down = self.spans
        wider, taller = self.frame.width / across.length, self.frame.height / down.length
        return [[wider, 0, -across.start * wider], [0, taller, -down.start * taller], [0, 0, 1]]

    def feeding(self, name: str, shape: tuple[int, ...], dtype: str) -> "Image":
        """With what the model's input decides."""
        padded = (1,) * (3 - len(shape)) + shape
        counts = [1] if self.channels in ("gray", "luma") else [3] if self.channels else [3, 1]
        found = [(count, axis) for count in counts for axis in (-3, -1) if padded[axis] == count]
        if len(shape) < 2 or not found or 0 in shape:
            wanted = " or ".join(map(str, counts))
            raise Error(
                f"images names {name!r}, whose shape {shape} is not that of pictures with {wanted} channels. "
                "Check `channels` and `shapes`."
            )
        if dtype not in ("float16", "float32", "float64", "uint8", "int8"):
            raise Error(f"images names {name!r}, which is {dtype}. Name an input of floats or of bytes.")
        count, axis = found[0]
        for key in (key for key in ("mean", "std", "pad") if len(getattr(self, key)) > count):
            raise Error(f"the {key} of image {name!r} has three numbers, and the model takes one channel. Give one.")
        mean, std, pad = (
            numbers * count if len(numbers) == 1 else numbers for numbers in (self.mean, self.std, self.pad)
        )
        if dtype in _BYTE_RANGES:
            for own_mean, own_std in zip(mean, std):
                _check_that_bytes_hold(name, dtype, own_mean, own_std)
        height, width = padded[-3:-1] if axis == -1 else padded[-2:]
        channels = self.channels or ("rgb" if count == 3 else "gray")
        sized = replace(self, width=width, height=height, channels_last=axis == -1, shape=shape, dtype=dtype)
        return replace(sized, mean=mean, std=std, pad=pad, channels=channels, cameras=math.prod(padded[:-3]))


def _check_that_bytes_hold(name: str, dtype: str, mean: float, std: float) -> None:
    (lowest, highest), levels = _BYTE_RANGES[dtype], [round((pixel - mean) / std) for pixel in range(256)]
    held = [level for level in levels if lowest <= level <= highest]
    if (clamped := len(levels) - len(held)) > _MOST_CLAMPED_LEVELS:
        loss = f"clamps {clamped} of a pixel's 256 levels"
    elif len(set(held)) < _FEWEST_DISTINCT_LEVELS:
        loss = f"rounds a pixel's 256 levels to {len(set(held))}"
    else:
        return
    raise Error(
        f"images names {name!r}, which is {dtype}, and with a mean of {mean:g} and a std of {std:g} that {loss}. "
        f"Give it 'mean': {-lowest} and 'std': 1, or those that match how the model's input was quantised."
    )


def matrix_name(name: str) -> str:
    """Of the input that a warp adds."""
    return f"{name}_matrix"


def checked(given: Mapping[str, Any]) -> Image:
    """One entry of a build file's `images`."""
    for key in given.keys() - set(_KEYS):
        raise Error(f"unknown key {key!r}. {choices(key, _KEYS)}")
    if "camera" not in given:
        raise Error("it has no 'camera'. Give the frame's (width, height).")
    form, fit = _one_of(given, "format", list(PIXEL_BYTES)), _one_of(given, "fit", [fit.value for fit in Fit])
    camera, layout = given["camera"], given.get("layout", "packed")
    frame = frames.frame_of(camera, layout) if form == "nv12" else frames.one_plane(camera, layout, PIXEL_BYTES[form])
    if form in YUV_FORMATS and frame.width % 2:
        raise Error(f"camera is {frame.width} wide. Chroma has half the width, so that must be even.")
    if "yuv" in given and form not in YUV_FORMATS:
        raise Error(
            f"it has a 'yuv', and its format is {form}. Give a format of {', '.join(YUV_FORMATS)}, or no 'yuv'."
        )
    mean, std = _numbers(given, "mean", 0), _numbers(given, "std", 1)
    if min(map(abs, std)) < 1 / _LARGEST_NUMBER:
        raise Error(f"std is {given['std']!r}, and the model gets (pixel - mean) / std. Give a number such as 255.")
    if max(map(abs, std)) < 1 and 0 < max(map(abs, mean)) <= 1:
        raise Error(
            f"mean is {given['mean']!r} and std {given['std']!r}, and pixels go from 0 to 255. Multiply both by 255."
        )
    if "pad" in given and fit in (Fit.STRETCH, Fit.CROP):
        raise Error(f"it has a 'pad', and its fit is {fit}, which leaves no margin. Give fit 'letterbox', or no 'pad'.")
    is_padded = fit == Fit.LETTERBOX or (fit == Fit.WARP and "pad" in given)
    pad = _numbers(given, "pad", _LETTERBOX_PAD) if is_padded else ()
    channels = _one_of(given, "channels", list(CHANNELS)) if "channels" in given else ""
    if channels == "luma" and form not in YUV_FORMATS:
        raise Error(f"its channels are 'luma', and a frame of {form} has no Y plane. Give 'gray'.")
    return Image(frame, form, fit, _one_of(given, "yuv", _YUVS), mean, std, pad, channels)


def _one_of(given: Mapping[str, Any], key: str, known: list[str]) -> str:
    """The first is the default."""
    value = given.get(key, known[0])
    if not isinstance(value, str) or value.lower() not in known:
        raise Error(f"unknown {key} {value!r}. {choices(value, known)}")
    return value.lower()


def _numbers(given: Mapping[str, Any], key: str, default: float) -> tuple[float, ...]:
    value = given.get(key, default)
    value = value.tolist() if hasattr(value, "tolist") else value
    numbers = tuple(value) if isinstance(value, tuple | list) else (value,)
    are_sound = all(isinstance(number, int | float) and abs(number) <= _LARGEST_NUMBER for number in numbers)
    if len(numbers) not in (1, 3) or not are_sound:
        raise Error(f"{key} is {value!r}. Give one number, or one for each channel, on the scale of 0 to 255.")
    return tuple(map(float, numbers))
