"""Tensors and their memory. Nothing here needs a compiler."""

import ctypes
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, dtypes
from tinygrad.dtype import _from_np_dtype, _to_np_dtype

__all__ = ["Tensor", "dtypes"]


def dtype_for(dtype: Any) -> Any:
    return _from_np_dtype(np.dtype(dtype))


def dtype_name(tensor: Tensor) -> str:
    found = _to_np_dtype(tensor.dtype)
    return np.dtype(found).name if found else tensor.dtype.name


def from_numpy(array: np.ndarray, device: str) -> Tensor:
    """A tensor with a buffer, even for a scalar, which tinygrad would turn into a constant."""
    flat = np.require(array, requirements=["C", "W"]).reshape(-1)
    if device == "NPY":
        return Tensor(flat, device="NPY").reshape(array.shape)
    tensor = empty(array.shape, array.dtype, device)
    write(buffer_of(tensor), flat)
    return tensor


def empty(shape: tuple[int, ...], dtype: Any, device: str) -> Tensor:
    return Tensor.empty(shape, dtype=dtype_for(dtype), device=device)


def own_copy(tensor: Tensor, device: str) -> Tensor:
    """Computed into a buffer that nothing else uses."""
    return Tensor.empty(tensor.shape, dtype=tensor.dtype, device=device).assign(tensor.to(device))


def count_up(count: int, device: str) -> Tensor:
    return Tensor.arange(count).to(device)


def buffer_of(tensor: Tensor) -> Any:
    return tensor.uop.base.buffer.ensure_allocated()


def whole(tensor: Tensor) -> Tensor:
    """The same values, filling a buffer in order. Only a view or a lazy tensor needs a kernel for that."""
    uop = tensor.uop
    while uop.op.name == "RESHAPE":
        uop = uop.src[0]
    return tensor if uop.op.name == "BUFFER" else own_copy(tensor, tensor.device).realize()


def address_of(buffer: Any) -> int:
    memory = buffer.ensure_allocated()._buf
    return memory.ctypes.data if isinstance(memory, np.ndarray) else int(memory.va_addr)


def host_bytes(buffer: Any) -> np.ndarray:
    """The memory of a CPU or NPY buffer, in place."""
    return np.frombuffer((ctypes.c_char * buffer.nbytes).from_address(address_of(buffer)), np.uint8)


def write(buffer: Any, array: np.ndarray) -> None:
    data = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    if buffer.device == "NPY":
        host_bytes(buffer)[:] = data
    else:
        buffer.allocator._copyin(buffer._buf, data.data)


def read(buffer: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    array = np.empty(shape, dtype)
    buffer.allocator._copyout(array.reshape(-1).view(np.uint8).data, buffer._buf)
    return array


def copy(destination: Any, source: Any) -> None:
    """Between two buffers of one device."""
    allocator = destination.allocator
    if hasattr(allocator, "_transfer") and getattr(allocator, "supports_transfer", True):
        allocator._transfer(destination._buf, source._buf, source.nbytes, src_dev=allocator.dev, dest_dev=allocator.dev)
    else:
        write(destination, read(source, (source.nbytes,), np.uint8))


def synchronize(device: str) -> None:
    Device[device].synchronize()
