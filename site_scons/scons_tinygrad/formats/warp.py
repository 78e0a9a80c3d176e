"""The geometry of an NV12 camera frame and of a warp over it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import Error, whole_number
from .manifest import Interface, TensorSpec

MAX_SIDE = 16384
MAX_FRAME_BYTES = 1 << 30
NEUTRAL_CHROMA = 128


@dataclass(frozen=True)
class Frame:
    width: int
    height: int
    stride: int
    uv_offset: int
    size: int


@dataclass(frozen=True)
class Warp:
    frame: Frame
    width: int
    height: int
    border: int | None = None  # None clamps to the image
    frame_skip: int | None = None  # None is a luma warp, which keeps no queue

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Warp":
        """As in a manifest, to which a later release may have added keys."""
        frame = Frame(*(record["frame"][item.name] for item in fields(Frame)))
        return Warp(frame, *(record[item.name] for item in fields(Warp)[1:]))

    @property
    def planes_shape(self) -> tuple[int, int, int]:
        return 6, self.height // 2, self.width // 2

    def interface(self, device: str) -> Interface:
        """The inputs and the outputs are in call order."""

        def pixels(name: str, *shape: int) -> TensorSpec:
            return TensorSpec(name, shape, "uint8", device)

        def view(prefix: str) -> tuple[TensorSpec, ...]:
            return pixels(f"{prefix}frame", self.frame.size), TensorSpec(f"{prefix}M", (3, 3), "float32", "NPY")

        if self.frame_skip is None:
            return Interface(view(""), (pixels("luma", 1, self.width * self.height),), {})
        planes, *plane = self.planes_shape
        queue = (planes * (self.frame_skip + 1), *plane)
        inputs: list[TensorSpec] = []
        outputs = []
        for prefix in ("", "big_"):
            inputs += [pixels(f"{prefix}queue", *queue), *view(prefix)]
            outputs += [pixels(f"new_{prefix}queue", *queue), pixels(f"{prefix}pair", 1, 2 * planes, *plane)]
        return Interface(tuple(inputs), tuple(outputs), {"queue": "new_queue", "big_queue": "new_big_queue"})


def sides(what: str, value: Any, *, even: bool) -> tuple[int, int]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise Error(f"{what} is {value!r}. Give (width, height).")
    width, height = (
        whole_number(f"{what} {side}", size, 1, MAX_SIDE) for side, size in zip(("width", "height"), value)
    )
    if even and (width % 2 or height % 2):
        raise Error(f"{what} is {width}x{height}. Chroma has half the size, so both sides must be even.")
    return width, height


def frame_of(camera: Any, layout: Any = "padded") -> Frame:
    """`layout` is 'padded' (Qualcomm's, as in openpilot), 'packed', or a dict of stride, uv_offset and size."""
    width, height = sides("camera", camera, even=True)
    if layout == "padded":
        stride, y_height, uv_height = _up(width, 128), _up(height, 32), _up(height // 2, 16)
        planes = _up(stride * (y_height + uv_height) + 4096 + max(16384, 8 * stride), 4096)
        return Frame(width, height, stride, stride * y_height, _up(planes + 512 * _up(width, 512), 4096))
    given = {} if layout == "packed" else layout
    if not isinstance(given, Mapping) or not set(given) <= {"stride", "uv_offset", "size"}:
        raise Error(f"layout is {layout!r}. Give 'padded', 'packed', or a dict of stride, uv_offset and size.")

    def at_least(key: str, lowest: int) -> int:
        return whole_number(f"layout {key}", given.get(key, lowest), lowest, MAX_FRAME_BYTES)

    stride = at_least("stride", width)
    uv_offset = at_least("uv_offset", stride * height)
    return Frame(width, height, stride, uv_offset, at_least("size", uv_offset + stride * height // 2))


def _up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
