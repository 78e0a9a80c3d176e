"""Tensors and their memory. Nothing here needs a compiler."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import tinygrad
from tinygrad import Context, Device, Tensor, dtypes
from tinygrad.dtype import _from_np_dtype, _to_np_dtype
from tinygrad.uop.ops import Ops, UOp

__all__ = ["Context", "Tensor", "dtypes"]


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


def filled(size: int, device: str, fill: Callable[[np.ndarray], None]) -> Tensor:
    """Bytes, which are written in place if the host can reach them."""
    buffer = buffer_of(tensor := empty((size,), np.uint8, device))
    if device == "CPU" or hasattr(buffer.allocator, "stands_in"):
        fill(host_bytes(buffer))
    else:
        fill(memory := np.empty(size, np.uint8))
        write(buffer, memory)
    return tensor


def number(value: Any, dtype: Any, device: str) -> Tensor:
    return Tensor(value, device=device, dtype=dtype_for(dtype))


def shift_left(x: Tensor, count: Tensor) -> Tensor:
    """Up to 0.13, the operators take only unsigned numbers, and a count that is a Python integer."""
    return _shifted(Ops.SHL, x, count)


def shift_right(x: Tensor, count: Tensor) -> Tensor:
    return _shifted(Ops.SHR, x, count)


def _shifted(op: Ops, x: Tensor, count: Tensor) -> Tensor:
    x, count = x._broadcasted(count)
    return x._apply_uop(lambda left, right: left.alu(op, right), count)


def without_images() -> Context:
    return Context(IMAGE=0)


def renderer_of(device: str) -> Any:
    return Device[device].renderer


def has_type(device: str, dtype: Any) -> bool:
    renderer = renderer_of(device)
    if hasattr(renderer, "supported_dtypes"):
        return dtype_for(dtype) in renderer.supported_dtypes()
    return tinygrad.device.is_dtype_supported(dtype_for(dtype))  # for the default device, which is a job's


def empty(shape: tuple[int, ...], dtype: Any, device: str) -> Tensor:
    return Tensor.empty(shape, dtype=dtype_for(dtype), device=device)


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


def count_up(count: int, device: str) -> Tensor:
    return Tensor.arange(count).to(device)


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

    # Older tinygrads keep a buffer's options beside its handle.
    handles = (buffer._buf[0] if isinstance(buffer._buf, tuple) else buffer._buf for buffer in (source, destination))
    ops_cl.check(
        ops_cl.cl.clEnqueueCopyBuffer(source.allocator.dev.queue, *handles, 0, 0, source.nbytes, 0, None, None)
    )


def synchronize(device: str) -> None:
    Device[device].synchronize()
