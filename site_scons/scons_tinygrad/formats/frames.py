"""Where the pixels of a camera's frame lie in its bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import Error, whole_number

MAX_SIDE = 16384
MAX_FRAME_BYTES = 1 << 30


@dataclass(frozen=True)
class Frame:
    width: int
    height: int
    stride: int
    uv_offset: int  # 0 if it has one plane
    size: int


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
    """Of NV12. `layout` is 'padded' (Qualcomm's, as in openpilot), 'packed', or a dict of its numbers."""
    width, height = sides("camera", camera, even=True)
    if layout == "padded":
        stride, y_height, uv_height = _up(width, 128), _up(height, 32), _up(height // 2, 16)
        planes = _up(stride * (y_height + uv_height) + 4096 + max(16384, 8 * stride), 4096)
        return Frame(width, height, stride, stride * y_height, _up(planes + 512 * _up(width, 512), 4096))
    given = {} if layout == "packed" else layout
    if not isinstance(given, Mapping) or not set(given) <= {"stride", "uv_offset", "size"}:
        raise Error(f"layout is {layout!r}. Give 'padded', 'packed', or a dict of stride, uv_offset and size.")
    stride = _at_least(given, "stride", width)
    uv_offset = _at_least(given, "uv_offset", stride * height)
    return Frame(width, height, stride, uv_offset, _at_least(given, "size", uv_offset + stride * height // 2))


def one_plane(camera: Any, layout: Any, pixel_bytes: int) -> Frame:
    width, height = sides("camera", camera, even=False)
    given = {} if layout == "packed" else layout
    if not isinstance(given, Mapping) or not set(given) <= {"stride", "size"}:
        raise Error(f"layout is {layout!r}. For this format, give 'packed', or a dict of stride and size in bytes.")
    stride = _at_least(given, "stride", width * pixel_bytes)
    return Frame(width, height, stride, 0, _at_least(given, "size", stride * height))


def planes_only(frame: Frame) -> Frame:
    """A padded frame without what follows its chroma."""
    return replace(frame, size=frame.uv_offset + frame.stride * _up(frame.height // 2, 16))


def _at_least(layout: Mapping[str, Any], key: str, lowest: int) -> int:
    if lowest > MAX_FRAME_BYTES:
        raise Error(f"a frame of this layout has over {MAX_FRAME_BYTES >> 30} GiB. Check its stride.")
    return whole_number(f"layout {key}", layout.get(key, lowest), lowest, MAX_FRAME_BYTES)


def _up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
