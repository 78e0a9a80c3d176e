"""Calls a pickle's JIT as openpilot does, with none of our loader."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error
from ..openpilot.roles import Call
from ..program.call_form import CallForm
from ..runtime.binding import Instance
from ..runtime.tensor_bridge import TensorBridge
from ..verify.samples import Arrays

_HALF = np.finfo(np.float16)


class PlainTensors(TensorBridge):
    def alias(self, tensor: Any) -> Any:
        """tinygrad documents no way to make a second Tensor in the same memory."""
        return self.from_numpy(self.to_numpy(tensor), tensor.device)


class BufferTensors:
    """These compile no kernel, which a device that stands in for another could not run."""

    def __init__(self) -> None:
        from ..adapter import tensors

        self._tensors, self._bridge = tensors, TensorBridge()
        self.from_numpy, self.alias = tensors.from_numpy, tensors.alias

    def to_numpy(self, tensor: Any) -> np.ndarray:
        return self._tensors.read(self._tensors.buffer_of(tensor), *self._bridge.describe(tensor)[:2])


class _Placed(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str
    device: str
    owner: object


class ArraysAsTensors:
    """This stands in for the TensorBridge, so that a Program's calls are checked with no tinygrad."""

    def __init__(self, instance: Instance) -> None:
        self._instance, self.over = instance, _Placed

    def from_numpy(self, array: np.ndarray, device: str) -> _Placed:
        own = np.array(array, order="C")
        return _Placed(own.ctypes.data, own.shape, own.dtype.name, "CPU", own)

    def to_numpy(self, tensor: _Placed) -> np.ndarray:
        return self._instance.read(tensor.address, tensor.shape, tensor.dtype)

    def alias(self, tensor: _Placed) -> _Placed:
        return tensor

    def describe(self, tensor: _Placed) -> tuple[Any, ...]:
        return tensor.shape, tensor.dtype, tensor.device

    def address_of(self, tensor: _Placed) -> int:
        return tensor.address

    def synchronize(self, device: str) -> None:
        """All work has ended when a call returns."""


def called(jit: Any, form: CallForm, model: Callable[[Arrays], Arrays], tensors: Any, inputs: Arrays) -> Arrays:
    """Returns the outputs as the caller gets them, and those that it does not get as `model` gives them.

    What the call left in the Tensors that it should only read is copied back to `inputs`. A JIT that returns its state
    is also called with its own results, as its callers do.
    """
    given = {name: inputs[name].astype(dtype) for name, (_, dtype, _) in form["inputs"].items()}
    computed = model(inputs | {name: array.astype(inputs[name].dtype) for name, array in given.items()})
    values = {name: tensors.from_numpy(given[name], device) for name, (_, _, device) in form["inputs"].items()}
    # If one output feeds several inputs, only one of them can be its memory.
    updated = {name: output for output, name in {output: name for name, output in form["state"].items()}.items()}
    if form["call"] == Call.FILLS:
        described = form["outputs"].items()
        delivered = {
            name: tensors.from_numpy(np.zeros(shape, dtype), device) for name, (shape, dtype, device) in described
        }
        delivered |= {output: tensors.alias(values[name]) for name, output in updated.items()}
        jit(output_buffers=delivered, **values)
    elif form["call"] == Call.UPDATES:
        delivered = {output: values[name] for name, output in updated.items()}
        (delivered[form["shown"][0]],) = jit(**values)
    else:
        delivered = _returned(jit, form, values)
    for name in values.keys() - (() if form["call"] == Call.RETURNS else updated.keys()):
        inputs[name][...] = tensors.to_numpy(values[name])
    outputs = computed | {name: _unrounded(tensors.to_numpy(held), computed[name]) for name, held in delivered.items()}
    if updated and form["call"] == Call.RETURNS:
        copies = {name: tensors.from_numpy(outputs[output], values[name].device) for name, output in updated.items()}
        expected = {name: tensors.to_numpy(held) for name, held in _returned(jit, form, values | copies).items()}
        delivered = _returned(jit, form, values)
        delivered = _returned(jit, form, values | {name: delivered[output] for name, output in updated.items()})
        for name, held in delivered.items():
            if not np.array_equal(tensors.to_numpy(held), expected[name], equal_nan=True):
                raise Error(f"output {name!r} is wrong if the last results are the state. Try another tinygrad.")
    return outputs


def _returned(jit: Any, form: CallForm, values: dict[str, Any]) -> dict[str, Any]:
    result = jit(**values) if form["by_keyword"] else jit(*values.values())
    if len(form["shown"]) == 1:
        return {form["shown"][0]: result}
    return result if form["by_keyword"] else dict(zip(form["shown"], result))


def _unrounded(delivered: np.ndarray, computed: np.ndarray) -> np.ndarray:
    """The limits do not allow for a last rounding to half, so an element that differs only by that counts as before."""
    if delivered.dtype != np.float16:
        return delivered
    return np.where(np.isclose(delivered, computed, _HALF.eps, _HALF.smallest_normal), computed, delivered)
