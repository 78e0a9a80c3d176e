"""Checks what a caller gives for one input, and converts it only where no value is wrapped or cut."""

import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import Error
from ..formats.artifact import Device
from ..formats.images import Image
from ..formats.manifest import TensorSpec
from . import locking
from .cuda import arrays
from .engine import Engine
from .tensor_bridge import bridge

_ARRAYS = (np.ndarray, np.generic)
_NARROWER = {"float32": ("float16",), "float64": ("float16", "float32")}


def checked_input(spec: TensorSpec, value: Any, engine: Engine) -> Any:
    """An array of the input's shape and type, or a tensor that can be used where it is."""
    if spec.image:
        value = _flat_frame(spec.name, spec.image, value)
    if not isinstance(value, _ARRAYS):
        if _is_tensor(value):
            value = _from_tensor(spec, value, engine)
        else:
            on_gpu = arrays.taken(value, spec.name) if engine.reads_gpu_arrays else None
            value = _from_gpu(spec, on_gpu, engine) if on_gpu else _from_python(spec, value)
        if not isinstance(value, _ARRAYS):
            return value
    if value.shape != spec.shape or value.dtype != spec.dtype:
        _check_form(spec, value.shape, value.dtype.name)
    array = np.asarray(value, spec.dtype)
    if (
        spec.index_limit is not None
        and array.size
        and not -spec.index_limit <= int(array.min()) <= int(array.max()) < spec.index_limit
    ):
        raise Error(
            f"input {spec.name!r} holds {array.min()} to {array.max()}, and indexes a table of "
            f"{spec.index_limit} rows. Check what produces it."
        )
    return array


def _flat_frame(name: str, image: Image, frame: Any) -> Any:
    if image.cameras > 1 and isinstance(frame, list | tuple):
        return _joined_frames(name, image, frame)
    if isinstance(frame, bytes | bytearray | memoryview | mmap.mmap):
        frame = np.asarray(memoryview(frame))
    if not hasattr(frame, "shape"):
        raise Error(f"input {name!r} is a {type(frame).__name__}. Give the frame as bytes, or as an array of uint8.")
    if (shape := tuple(frame.shape)) not in image.input_shapes:
        raise Error(
            f"input {name!r} has {math.prod(shape)} elements, in shape {shape}, and a frame of {image.title} has "
            f"{image.size}, in shape {image.input_shapes[0]} or flat. "
            "Build for this camera's size, `format` and `layout`."
        )
    if _is_tensor(frame):
        with locking.TINYGRAD:
            return frame.reshape(-1)
    return frame.reshape(-1)


def _joined_frames(name: str, image: Image, frames: Sequence[Any]) -> np.ndarray:
    if len(frames) != image.cameras:
        raise Error(f"input {name!r} has {len(frames)} frames, and the model takes {image.cameras}. Give one for each.")
    one = replace(image, cameras=1)
    flat = [_flat_frame(f"{name}[{place}]", one, frame) for place, frame in enumerate(frames)]
    if not all(isinstance(frame, np.ndarray) and frame.dtype == np.uint8 for frame in flat):
        raise Error(f"input {name!r} lists frames that are not bytes or numpy's uint8. Convert them, or stack them.")
    return np.concatenate(flat)


def _from_gpu(spec: TensorSpec, array: arrays.GpuArray, engine: Engine) -> Any:
    """Indices are checked on the host."""
    if array.shape != spec.shape or array.dtype != spec.dtype:
        _check_form(spec, array.shape, array.dtype.name)
        raise Error(f"input {spec.name!r} is {array.dtype}, and should be {spec.dtype}. Convert it on the GPU.")
    if spec.index_limit is None and spec.size:
        return array
    with engine.lock:
        return array.to_numpy()


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("tinygrad"), "Tensor", ()))


def _from_tensor(spec: TensorSpec, tensor: Any, engine: Engine) -> Any:
    with locking.TINYGRAD:
        shape, dtype, device = bridge().describe(tensor)
        _check_form(spec, shape, dtype)
        if device != Device.CPU:
            locking.refuse_inherited(device, f"input {spec.name!r}")
        return engine.taken(spec, tensor) if spec.size else np.empty(shape, dtype)


def _from_python(spec: TensorSpec, value: Any) -> np.ndarray:
    """Element by element: numpy would wrap 300 into a byte, and round large integers that stand beside a float."""
    remedy = f"Give a numpy array of {spec.dtype}, a number, or nested lists of numbers."
    if not isinstance(value, int | float | list | tuple):
        raise Error(f"input {spec.name!r} is a {type(value).__name__}. {remedy}")
    uneven = Error(f"input {spec.name!r} has rows of different lengths. It should have shape {spec.shape}.")
    try:
        elements = np.array(value, object)
    except ValueError:
        raise uneven from None
    dtype = np.dtype(spec.dtype)
    lowest, highest = _range_of(dtype)
    numbers = []
    for element in elements.reshape(-1):
        if isinstance(element, np.ndarray | np.generic) and not element.ndim:
            element = element.item()
        if isinstance(element, list | tuple | np.ndarray):
            raise uneven
        if not isinstance(element, int | float):
            raise Error(f"input {spec.name!r} holds a {type(element).__name__}. {remedy}")
        if dtype.kind == "f":
            fits = not highest < abs(element) < math.inf
        else:
            fits = lowest <= element <= highest and element == int(element)
        if not fits:
            raise _does_not_fit(spec, element)
        numbers.append(element if dtype.kind == "f" else int(element))
    return np.array(numbers, dtype).reshape(elements.shape)


def _range_of(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _does_not_fit(spec: TensorSpec, number: Any) -> Error:
    shown = "a huge integer" if isinstance(number, int) and number.bit_length() > 128 else number
    return Error(f"input {spec.name!r} holds {shown}, which {spec.dtype} cannot hold. Round, clip or scale it first.")


def _check_form(spec: TensorSpec, shape: tuple[int, ...], dtype: str) -> None:
    if shape != spec.shape:
        is_frame = spec.name.endswith("frame") and spec.dtype == "uint8"
        remedy = (
            "Give a flat frame, or build the warp for this camera's `layout`."
            if is_frame
            else "Reshape it, or build for that shape."
        )
        raise Error(f"input {spec.name!r} has shape {shape}, and should have {spec.shape}. {remedy}")
    if dtype != spec.dtype and dtype not in _NARROWER.get(spec.dtype, ()):
        raise Error(f"input {spec.name!r} is {dtype}, and should be {spec.dtype}. Convert it with astype.")
