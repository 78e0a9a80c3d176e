"""A loaded artifact: checks the caller's inputs, runs it, and carries its state."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..artifact.manifest import TensorSpec
from ..errors import Error, choices
from .engine import Engine


class Model:
    """Call it with a dict or keywords of numpy arrays or tinygrad Tensors. It returns a dict of numpy arrays."""

    def __init__(
        self,
        label: str,
        engine: Engine,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        state: Mapping[str, str],
        slices: Mapping[str, Sequence[int | None]],
    ) -> None:
        self.inputs = {spec.name: spec for spec in inputs}
        self.outputs = {spec.name: spec for spec in outputs}
        self.state = dict(state)
        self.slices = {name: slice(*bounds) for name, bounds in slices.items()}
        self._label, self._engine = label, engine
        self._required = self.inputs.keys() - self.state.keys()
        self._turn = threading.Lock()
        self.reset()

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        with self._turn:
            self._start(inputs, named)
            return {name: self._engine.get(name) for name in self.outputs}

    def tensors(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Like a call, but returns the tinygrad Tensors on the device. The next call overwrites them."""
        with self._turn:
            self._start(inputs, named)
            return {name: self._engine.tensor(name) for name in self.outputs}

    def reset(self) -> None:
        """Set the state to zeros."""
        with self._turn:
            for name in self.state:
                self._engine.put(name, np.zeros(self.inputs[name].shape, self.inputs[name].dtype), keep=True)

    def _start(self, inputs: Mapping[str, Any] | None, named: dict[str, Any]) -> None:
        if inputs is not None:
            if not isinstance(inputs, Mapping):
                raise Error(f"{self._label}: give the inputs by name: {', '.join(self.inputs)}.")
            if twice := inputs.keys() & named.keys():
                raise Error(f"{self._label}: input {min(twice)!r} is given twice. Give it once.")
            named = {**inputs, **named}
        # All are checked before any is stored, so that a refused call leaves the state alone.
        checked = {name: self._checked(name, value) for name, value in named.items()}
        if not self._required <= checked.keys():
            missing = ", ".join(repr(name) for name in self.inputs if name in self._required - checked.keys())
            raise Error(f"{self._label}: missing input {missing}. Its inputs are {', '.join(self.inputs)}.")
        for name, value in checked.items():
            if isinstance(value, np.ndarray):
                self._engine.put(name, value)
            else:
                self._engine.bind(name, value)
        self._engine.enqueue()
        for input_name, output_name in self.state.items():
            self._engine.feed(input_name, output_name)

    def _checked(self, name: str, value: Any) -> Any:
        spec = self.inputs.get(name)
        if spec is None:
            raise Error(f"{self._label}: unknown input {name!r}. {choices(name, self.inputs)}")
        if hasattr(value, "uop"):
            from ..adapter import tensors

            self._check_form(spec, tuple(value.shape), tensors.dtype_name(value))
            if (
                value.device == spec.device != "NPY"
                and spec.index_limit is None
                and tensors.dtype_name(value) == spec.dtype
            ):
                return tensors.whole(value)
            value = tensors.read(tensors.buffer_of(tensors.whole(value)), spec.shape, tensors.dtype_name(value))
        if not isinstance(value, np.ndarray | np.generic):
            raise Error(
                f"{self._label}: input {name!r} is a {type(value).__name__}. Give a numpy array of {spec.dtype}."
            )
        if value.shape != spec.shape or value.dtype != spec.dtype:
            self._check_form(spec, value.shape, value.dtype.name)
        array = np.asarray(value, spec.dtype)
        if (
            spec.index_limit is not None
            and not -spec.index_limit <= int(array.min()) <= int(array.max()) < spec.index_limit
        ):
            raise Error(
                f"{self._label}: input {name!r} holds {array.min()} to {array.max()}, and indexes a table of "
                f"{spec.index_limit} rows. Check what produces it."
            )
        return array

    def _check_form(self, spec: TensorSpec, shape: tuple[int, ...], dtype: str) -> None:
        if shape != spec.shape:
            is_frame = spec.name.endswith("frame") and spec.dtype == "uint8"
            remedy = (
                "Give a flat frame, or build the warp for this camera's `layout`."
                if is_frame
                else "Reshape it, or build for that shape."
            )
            raise Error(f"{self._label}: input {spec.name!r} has shape {shape}, and should have {spec.shape}. {remedy}")
        if dtype != spec.dtype and (dtype, spec.dtype) != ("float16", "float32"):
            raise Error(
                f"{self._label}: input {spec.name!r} is {dtype}, and should be {spec.dtype}. Convert it with astype."
            )
