"""Other libraries' arrays on the GPU, such as PyTorch's and CuPy's, by the CUDA Array Interface."""

import contextlib
import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from ...errors import Error, first_line
from .driver import POINTER_DEVICE, cuda, result_of

INTERFACE = "__cuda_array_interface__"
_DEFAULT_STREAM = 1
_PYTORCH_TYPES: dict[object, np.dtype] = {}  # as its interface has named them so far


class GpuArray(NamedTuple):
    owner: Any  # which keeps the memory
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def to_numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        cuda.cuMemcpyDtoHAsync_v2(array.ctypes.data, self.address, array.nbytes, None)
        cuda.cuStreamSynchronize(None)
        return array


def taken(value: Any, name: str) -> GpuArray | None:
    """Returns an input, ready for work on the default stream, or None if it is not on a GPU."""
    # PyTorch takes longer to describe a tensor than a small network's layer takes to run.
    is_plain = _is_plain_tensor_of_pytorch(value)
    if is_plain and value.dtype in _PYTORCH_TYPES:
        return GpuArray(value, value.data_ptr(), tuple(value.shape), _PYTORCH_TYPES[value.dtype])
    array = _by_interface(value, f"input {name!r}")
    if is_plain and array:
        _PYTORCH_TYPES[value.dtype] = array.dtype
    return array


def _is_plain_tensor_of_pytorch(value: Any) -> bool:
    """A subclass may keep its elements elsewhere."""
    torch: Any = sys.modules.get("torch")
    return (
        type(value) is getattr(torch, "Tensor", None)
        and value.is_cuda
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested or value.get_device())
        and value.is_contiguous()
        and value.data_ptr() != 0  # as it is once its storage has been freed
    )


def _by_interface(value: Any, label: str) -> GpuArray | None:
    try:
        described = getattr(value, INTERFACE, None)
    except Exception as error:
        raise Error(f"{label} cannot be shared ({first_line(error)}). Give a plain tensor or a numpy array.") from None
    if described is None:
        return None
    array = GpuArray(value, described["data"][0], tuple(described["shape"]), np.dtype(described["typestr"]))
    strides = described.get("strides")
    if described.get("mask") is not None or (strides and not _is_in_order(array, strides)):
        raise Error(f"{label} is on the GPU, and its elements are not in order. Make it contiguous.")
    if 0 not in array.shape:
        _check_device(array, label)
    if described.get("stream") not in (None, _DEFAULT_STREAM):
        cuda.cuStreamSynchronize(described["stream"])
    return array


def _is_in_order(array: GpuArray, strides: tuple[int, ...]) -> bool:
    return all(
        size == 1 or stride == array.dtype.itemsize * math.prod(array.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(array.shape, strides))
    )


def _check_device(array: GpuArray, label: str) -> None:
    try:
        device = result_of(cuda.cuPointerGetAttribute, POINTER_DEVICE, array.address, kind=ctypes.c_int)
    except Error:
        raise Error(f"{label} names memory that NVIDIA's driver does not know. Give an array that is alive.") from None
    if device:
        raise Error(f"{label} is on GPU {device}, and the model on GPU 0. Move it, or set CUDA_VISIBLE_DEVICES.")


def offer(
    holder: Any, address: int, shape: tuple[int, ...], dtype: str, strides: tuple[int, ...] | None = None
) -> None:
    """Lets those libraries use the memory behind an object of ours."""
    described = {"shape": shape, "typestr": np.dtype(dtype).str, "data": (address, False), "strides": strides}
    with contextlib.suppress(AttributeError):  # of a tinygrad whose Tensors take no attributes
        setattr(holder, INTERFACE, described | {"version": 3, "stream": _DEFAULT_STREAM})
