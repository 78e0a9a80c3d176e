"""A loaded artifact: checks the caller's inputs, runs it, and returns its outputs."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import Error, choices
from ..formats.manifest import CHECKS, GENERATOR, LENGTHS, Interface, Manifest, TensorSpec
from ..verify.cases import Inside
from . import locking
from .engine import Engine
from .inputs import checked_input


class _Frame(TensorSpec):
    @property
    def to_camera(self) -> np.ndarray | None:
        """Takes (x, y, 1) in the model's picture to the camera's frame."""
        matrix = self.image and self.image.to_camera
        return None if matrix is None else np.array(matrix)


class Model:
    """Call it with a dict or keywords of arrays, Tensors, numbers or lists. It returns a dict of numpy arrays."""

    def __init__(
        self,
        label: str,
        engine: Engine,
        interface: Interface,
        slices: Mapping[str, Sequence[int | None]],
        metadata: Mapping[str, str],
    ) -> None:
        self.inputs = {spec.name: _Frame(**vars(spec)) if spec.image else spec for spec in interface.inputs}
        hidden = {LENGTHS, CHECKS, *interface.variant.hidden}
        self.outputs = {spec.name: spec for spec in interface.outputs if spec.name not in hidden}
        self.state, self.metadata = interface.state_inputs, dict(metadata)
        self.entries: dict[str, Model] = {}
        self.slices = {name: slice(*bounds) for name, bounds in slices.items()}
        self._label, self._engine = label, engine
        self._required = self.inputs.keys() - self.state.keys()
        self._empty_inputs = {spec.name for spec in interface.inputs if not spec.size}
        self._empty_outputs = {spec.name for spec in interface.outputs if not spec.size}
        self._interface, self._stops_at_checks, self._has_tensors = interface, True, False
        self._ragged = [spec for spec in interface.outputs if spec.lengths and spec.name in self.outputs]
        self._padded_by_data = [
            own for own in self._ragged if len(own.lengths) - own.lengths.count(None) > len(own.varying)
        ]
        self._seed, self._drawing_engines = 0, list[Engine]()
        self.reset()

    @classmethod
    def _of(cls, label: str, manifest: Manifest, engine: Engine) -> "Model":
        return cls(label, engine, manifest.interface, manifest.slices, manifest.metadata)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        checked = self._checked(inputs, named)
        with self._engine.lock:
            self._run(checked)
            outputs = self._results(self.outputs)
            for name, part in self._real_parts(self._padded_by_data) if self._padded_by_data else ():
                outputs[name] = np.ascontiguousarray(outputs[name][part])
            return outputs

    def tensors(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Like a call, but returns the tinygrad Tensors on the device. The next call overwrites them."""
        checked = self._checked(inputs, named)
        if not self._has_tensors:  # making them uses tinygrad, which later calls need not wait for
            with locking.TINYGRAD, self._engine.lock:
                self._engine.prepare_tensors()
            self._has_tensors = True
        with self._engine.lock:
            self._run(checked)
            outputs = {name: self._engine.tensor(name) for name in self.outputs if name not in self._empty_outputs}
            for name, part in self._real_parts(self._ragged) if self._ragged else ():
                outputs[name] = self._engine.tensor(name, part)
            return outputs

    def buffer(self, name: str) -> np.ndarray:
        """A new array to fill and give as an input. A GPU copies from it directly."""
        self._check_process()
        if name not in self.inputs:
            raise Error(f"{self._label}: unknown input {name!r}. {choices(name, self.inputs)}")
        spec = self.inputs[name]
        with self._engine.lock:
            return self._engine.new_buffer(spec) if spec.size else np.zeros(spec.shape, spec.dtype)

    def reset(self) -> None:
        """Set the state to zeros, and start the sequence of random numbers again."""
        self._check_process()
        with self._engine.lock:
            self._engine.reset()
            for engine in self._drawing_engines:
                engine.put(GENERATOR, np.array([self._seed, 0], np.uint64).view(np.int64))

    def _variants(self) -> list["Model"]:
        """Returns a model for each entry at each set of sizes, in the manifest's order."""
        return [self]

    def _padded(self) -> "Model":
        """The same model, for checking it: its outputs are those of the pickle, and a failed check is no error."""
        twin = copy.copy(self)
        twin.outputs = {spec.name: spec for spec in self._interface.outputs}
        twin._stops_at_checks, twin._ragged, twin._padded_by_data = False, [], []
        return twin

    def _real_parts(self, specs: Sequence[TensorSpec]) -> Iterator[tuple[str, tuple[slice, ...]]]:
        lengths = self._engine.get(LENGTHS).tolist()
        for spec in specs:
            yield spec.name, tuple(slice(None if place is None else lengths[place]) for place in spec.lengths)

    def _results(self, names: Collection[str]) -> dict[str, np.ndarray]:
        return {name: self._output(name) for name in names}

    def _output(self, name: str) -> np.ndarray:
        if name in self._empty_outputs:
            return np.empty(self.outputs[name].shape, self.outputs[name].dtype)
        return self._engine.get(name)

    def _start(self, inputs: Mapping[str, Any] | None, named: dict[str, Any]) -> None:
        """A call that fetches no outputs, for timing."""
        self._run(self._checked(inputs, named))

    def _run(self, checked: dict[str, Any]) -> None:
        kept = {}
        if self._interface.checks and self._stops_at_checks:
            kept = {name: self._engine.state_at_risk(name, checked[name]) for name in self.state if name in checked}
        try:
            self._engine.step(checked, stops_at_checks=self._stops_at_checks)
        except Error as error:
            for name, array in kept.items():
                if array is not None:
                    self._engine.put(name, array)
            raise Error(f"{self._label}: {error}") from None

    def _spec_for(self, name: str, value: Any) -> TensorSpec:
        return self.inputs[name]

    def _inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        return self._engine.inside(inputs)

    def _check_process(self) -> None:
        if self._engine.driver:
            locking.refuse_inherited(self._engine.driver, self._label)

    def _checked(self, inputs: Mapping[str, Any] | None, named: dict[str, Any]) -> dict[str, Any]:
        """All are checked before any is stored, so that a refused call leaves the state alone."""
        self._check_process()
        if inputs is not None:
            if not isinstance(inputs, Mapping):
                raise Error(f"{self._label}: give the inputs by name: {', '.join(self.inputs)}.")
            if twice := inputs.keys() & named.keys():
                raise Error(f"{self._label}: input {min(twice)!r} is given twice. Give it once.")
            named = {**inputs, **named}
        checked = {}
        for name, value in named.items():
            if name not in self.inputs:
                raise Error(f"{self._label}: unknown input {name!r}. {choices(name, self.inputs)}")
            try:
                checked[name] = checked_input(self._spec_for(name, value), value, self._engine)
            except Error as error:
                raise Error(f"{self._label}: {error}") from None
        if not self._required <= checked.keys():
            missing = ", ".join(repr(name) for name in self.inputs if name in self._required - checked.keys())
            raise Error(f"{self._label}: missing input {missing}. Its inputs are {', '.join(self.inputs)}.")
        return {name: checked[name] for name in checked.keys() - self._empty_inputs} if self._empty_inputs else checked
