"""Passes tinygrad's Tensors to and from our own runtime, with any tinygrad.

All of it works with the names that tinygrad documents. A few private ones save copies, and each of those is tried
before it is trusted. Pickles hold this text, so it imports nothing of ours but what they hold too.
"""

import contextlib
import functools
import threading
import weakref
from typing import Any

import numpy as np

from ..adapter.open_cpu import open_cpu

_TYPE_NAMES = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_kept_for_ever: list[object] = []


class TensorBridge:
    def __init__(self) -> None:
        import tinygrad

        self._tinygrad: Any = tinygrad
        self._types = {name: getattr(tinygrad.dtypes, name) for name in _TYPE_NAMES.split()}
        self._type_names = {dtype: name for name, dtype in self._types.items()}
        self._shows_addresses: dict[str, bool] = {}

    def open(self, device: str) -> Any:
        if device == "CPU":
            open_cpu()
        return self._tinygrad.Device[device]

    def synchronize(self, device: str) -> None:
        self._tinygrad.Device[device].synchronize()

    def describe(self, tensor: Any) -> tuple[tuple[int, ...], str, str]:
        """Returns its shape, numpy's name for its type, and its device."""
        return tuple(tensor.shape), self._type_names.get(tensor.dtype) or str(tensor.dtype), tensor.device

    def from_numpy(self, array: np.ndarray, device: str) -> Any:
        """Returns a Tensor with a buffer of its own, even for a scalar, which tinygrad would turn into a constant."""
        flat = self._tinygrad.Tensor(np.array(array).reshape(-1), device=device).realize()
        with contextlib.suppress(AttributeError):
            if flat.uop.op.name == "RESHAPE":  # a JIT of 0.12 would take this for another form than `from_blob` gives
                flat = self._tinygrad.Tensor(flat.uop.src[0], device=device)
        return flat.reshape(array.shape)

    def zeros(self, described: Any) -> dict[str, Any]:
        """`described` has each Tensor's shape, type and device, by name."""
        return {
            name: self.from_numpy(np.zeros(shape, dtype), device) for name, (shape, dtype, device) in described.items()
        }

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return np.array(tensor.numpy(), order="C")

    def assign(self, tensor: Any, array: np.ndarray) -> None:
        tensor.assign(self.from_numpy(array, tensor.device)).realize()

    def over(self, address: int, shape: tuple[int, ...], dtype: str, device: str, owner: object) -> Any:
        """Returns a Tensor in memory that `owner` keeps. Other Tensors that are computed from it may outlive it."""
        flat = self._tinygrad.Tensor.from_blob(address, (int(np.prod(shape)),), dtype=self._types[dtype], device=device)
        try:
            weakref.finalize(_buffer_of(flat), self._release, owner, device).atexit = False
        except Exception:
            _kept_for_ever.append(owner)
        return flat.reshape(shape)

    def _release(self, owner: object, device: str) -> None:
        """A thread of tinygrad's may still be reading the host's memory. A GPU's driver waits before it frees any."""
        _kept_for_ever.append(owner)
        # The garbage collector may run this on that very thread, which cannot wait for itself.
        if not type(threading.current_thread()).__module__.startswith("tinygrad"):
            with contextlib.suppress(Exception):
                if device == "CPU":
                    self.synchronize(device)
                _kept_for_ever.remove(owner)

    def address_of(self, tensor: Any) -> int | None:
        """Returns where its elements lie in order, or None if they do not, or if this tinygrad does not show it."""
        device = tensor.device
        if device not in self._shows_addresses:
            self._shows_addresses[device] = device in ("CPU", "CUDA", "NPY") and self._finds_a_known_address(device)
        if not self._shows_addresses[device]:
            return None
        if self._hides_pending_writes:
            tensor.realize()
        return _address_of(tensor) or _address_of(tensor.realize())

    @functools.cached_property
    def _hides_pending_writes(self) -> bool:
        """Some tinygrads leave no mark on a Tensor whose slice has been assigned to, until it is realized."""
        with contextlib.suppress(Exception):
            whole, part = (self._tinygrad.Tensor.empty(size, device="NPY") for size in (4, 2))
            whole[1:3].assign(part)
            return _buffer_of(whole) is not None
        return True

    def _finds_a_known_address(self, device: str) -> bool:
        """Nothing reads this memory, so a GPU may be told that it is its own."""
        array = np.zeros(4, np.float32)
        with contextlib.suppress(Exception):
            if device == "NPY":
                tensor = self._tinygrad.Tensor(array, device=device)
            else:
                tensor = self._tinygrad.Tensor.from_blob(array.ctypes.data, (4,), dtype="float32", device=device)
            square = tensor.reshape(2, 2)
            return [_address_of(view) for view in (square, square.T, tensor[1:])] == [array.ctypes.data, None, None]
        return False


bridge = functools.cache(TensorBridge)


def _buffer_of(tensor: Any) -> Any:
    uop = tensor.uop
    while uop.op.name == "RESHAPE":
        uop = uop.src[0]
    return uop.buffer if uop.op.name == "BUFFER" else None


def _address_of(tensor: Any) -> int | None:
    try:
        memory = _buffer_of(tensor).ensure_allocated()._buf
        if isinstance(memory, np.ndarray):
            return memory.ctypes.data if memory.flags.c_contiguous else None
        return int(getattr(memory, "va_addr", None) or getattr(memory, "value", memory))
    except Exception:
        return None
