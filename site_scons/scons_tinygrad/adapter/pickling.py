"""Pickles that are the same bytes in any process and share no buffer with each other."""

import ctypes
import dataclasses
import enum
import itertools
import pickle
import types
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.device import Buffer
from tinygrad.dtype import DType
from tinygrad.uop.ops import Ops, UOp

from . import tensors

ALIGNMENT = 64
_SHARED = (UOp, Buffer, Tensor, DType, type, types.FunctionType, enum.Enum)


def _renumbered(fields: tuple[Any, ...], next_number: Callable[[], int]) -> tuple[Any, ...]:
    """tinygrad takes two buffers with one number for the same memory, and numbers them from 0 in every process."""
    op, dtype, sources, argument, *rest = fields
    if op.name == "UNIQUE":
        argument = next_number()
    elif op is Ops.BUFFER and hasattr(argument, "slot") and argument.device is not None:
        argument = dataclasses.replace(argument, slot=next_number())
    return op, dtype, sources, argument, *rest


class _Statement:
    def __init__(self, source: str) -> None:
        self.source = source

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self.source, {})


class Pickler(pickle._Pickler):
    """The standard pickler also records which equal values happen to be one object, which varies from run to run."""

    def __init__(self, file: IO[bytes], *arguments: Any, **options: Any) -> None:
        super().__init__(file, *arguments, **options)
        self._file, self._strings = file, dict[str, str]()

    def dump_renumbered(self, value: Any, first_number: int, *, opens_cpu: bool) -> None:
        self._numbers = itertools.count(first_number)
        if opens_cpu:
            source = Path(__file__).with_name("open_cpu.py").read_text(encoding="utf-8") + "open_cpu(is_probed=True)\n"
            statement = pickle._Pickler(self._file, 5)
            statement.fast = True
            statement.dump(_Statement(source))
            self._file.seek(-len(pickle.STOP), 1)
            self._file.write(pickle.POP)
        self.dump(value)

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if type(value) is str:
            value = self._strings.setdefault(value, value)
        super().save(value, save_persistent_id)  # type: ignore[misc]

    def _save_buffer(self: Any, buffer: pickle.PickleBuffer) -> None:
        """The standard pickler copies it first."""
        if self._buffer_callback is None and not buffer.raw().readonly:
            self.save_bytearray(buffer.raw())
        else:
            self.save_picklebuffer(buffer)

    dispatch = pickle._Pickler.dispatch | {pickle.PickleBuffer: _save_buffer}

    def memoize(self, value: Any) -> None:
        if isinstance(value, (str, *_SHARED)):
            super().memoize(value)  # type: ignore[misc]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, UOp):
            fields = _renumbered(value.__reduce__()[1], self._numbers.__next__)
            return UOp, (*fields[:5], None, *fields[6:])  # without the names of the Python calls that made it
        if isinstance(value, Buffer) and value.device == "CPU" and value.is_allocated():
            value.allocator.dev.synchronize()
            value.as_memoryview = lambda: tensors.host_bytes(value).data  # in place of tinygrad's copy
        return NotImplemented


def _buffer(*fields: Any) -> Buffer:
    """tinygrad's constructor would hold three copies of the weights at once."""
    device, size, dtype, opaque, options, data, *rest = fields
    buffer = Buffer(device, size, dtype, opaque, options, None, *rest)
    if data is not None and buffer.device == "CPU" and isinstance(data, bytearray):
        data += bytes(ALIGNMENT)
        start = ctypes.addressof(ctypes.c_char.from_buffer(data))
        aligned = -(-start // ALIGNMENT) * ALIGNMENT
        ctypes.memmove(aligned, start, buffer.nbytes)
        buffer.allocate(external_ptr=aligned)
        buffer.adopted = data  # keeps the memory alive
    elif data is not None:
        tensors.write(buffer.allocate(), np.frombuffer(data, np.uint8))
    return buffer


def _uop(*fields: Any) -> UOp:
    return UOp(*_renumbered(fields, UOp.unique_num.__next__))


class Unpickler(pickle.Unpickler):
    """It gives every buffer a new number, so that two loads of one artifact share none."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _uop if found is UOp else _buffer if found is Buffer else found


def arena_on(device: str, data: bytes) -> Buffer:
    tensors.write(arena := Buffer(device, len(data), dtypes.uint8).allocate(), np.frombuffer(data, np.uint8))
    return arena
