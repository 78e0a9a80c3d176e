"""Tensors and their memory. Nothing here needs a compiler."""

import ctypes
import mmap
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.uop.ops import Ops, UOp

__all__ = ["Tensor"]


def from_numpy(array: np.ndarray, device: str) -> Tensor:
    """A tensor with a buffer, even for a scalar, which tinygrad would turn into a constant."""
    flat = np.require(array, requirements=["C", "W"]).reshape(-1)
    if device == "NPY":
        return Tensor(flat, device="NPY").reshape(array.shape)
    tensor = empty(array.shape, array.dtype, device)
    write(buffer_of(tensor), flat)
    return tensor


def empty(shape: tuple[int, ...], dtype: Any, device: str) -> Tensor:
    return Tensor.empty(shape, dtype=getattr(dtypes, np.dtype(dtype).name), device=device)


def private_zeros(shape: tuple[int, ...], dtype: Any, device: str) -> Tensor:
    if device != "CPU":
        return from_numpy(np.zeros(shape, dtype), device)
    tensor = empty(shape, dtype, device)
    allocate_privately(tensor.uop.base.buffer)
    return tensor


def allocate_privately(buffer: Any) -> None:
    """tinygrad maps CPU buffers as shared, so after a fork both processes would write the same memory."""
    base = buffer.base
    if base.device == "CPU" and not base.is_allocated():
        base.adopted = mmap.mmap(-1, base.nbytes, mmap.MAP_PRIVATE)  # the attribute keeps the memory alive
        base.allocate(external_ptr=ctypes.addressof(ctypes.c_char.from_buffer(base.adopted)))


def own_copy(tensor: Tensor, device: str) -> Tensor:
    """Computed into a buffer that nothing else uses."""
    return Tensor.empty(tensor.shape, dtype=tensor.dtype, device=device).assign(tensor.to(device))


def alias(tensor: Tensor) -> Tensor:
    """Another tensor in the same memory, which a JIT takes for a buffer of its own."""
    buffer = buffer_of(tensor)
    return Tensor(UOp.from_buffer(buffer.view(buffer.size, buffer.dtype, 0).ensure_allocated())).reshape(tensor.shape)


def buffer_of(tensor: Tensor) -> Any:
    return tensor.uop.base.buffer.ensure_allocated()


def stored_in(tensor: Tensor) -> Any:
    """Its buffer, unless it is a mere number."""
    return tensor.uop.base.buffer if tensor.uop.base.op is Ops.BUFFER else None


def whole(tensor: Tensor) -> Tensor:
    """The same values, filling a buffer in order. Only a view or a lazy tensor needs a kernel for that."""
    uop = tensor.uop
    while uop.op.name == "RESHAPE":
        uop = uop.src[0]
    return tensor if uop.op.name == "BUFFER" else own_copy(tensor, tensor.device).realize()


def host_bytes(buffer: Any) -> np.ndarray:
    """Returns the memory of a CPU or NPY buffer, in place."""
    memory = buffer.ensure_allocated()._buf
    address = memory.ctypes.data if isinstance(memory, np.ndarray) else int(memory.va_addr)
    return np.frombuffer((ctypes.c_char * buffer.nbytes).from_address(address), np.uint8)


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


def bytes_within(buffer: Any, start: int, size: int) -> Any:
    return buffer.ensure_allocated().view(size, dtypes.uint8, start)


def copy(destination: Any, source: Any) -> None:
    """Between two buffers of one device."""
    allocator = destination.allocator
    # Over USB tinygrad turns transfers off, as two GPUs cannot reach each other. Each still has its copy queue.
    has_queue = getattr(getattr(allocator, "dev", None), "hw_copy_queue_t", None) is not None
    if destination.device == "CL":
        _copy_opencl(destination, source)
    elif hasattr(allocator, "_transfer") and (has_queue or getattr(allocator, "supports_transfer", True)):
        allocator._transfer(destination._buf, source._buf, source.nbytes, src_dev=allocator.dev, dest_dev=allocator.dev)
    else:
        write(destination, read(source, (source.nbytes,), np.uint8))


def _copy_opencl(destination: Any, source: Any) -> None:
    from tinygrad.runtime import ops_cl

    queue, size = source.allocator.dev.queue, source.nbytes
    # Until the middle of July 2026, a buffer's options stood beside its handle.
    handles = (buffer._buf[0] if isinstance(buffer._buf, tuple) else buffer._buf for buffer in (source, destination))
    ops_cl.check(ops_cl.cl.clEnqueueCopyBuffer(queue, *handles, 0, 0, size, 0, None, None))
