"""A loaded variant whose inputs' sizes may be any in a range, or whose state grows."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import Error
from ..formats import sizes as sizing
from ..formats.manifest import LENGTHS, Interface, TensorSpec
from ..verify.cases import Inside
from .engine import Engine
from .model import Model


def shape_of(value: Any) -> tuple[int, ...]:
    """It is empty for what has no shape, of which the check of the input then says more."""
    with contextlib.suppress(ValueError):
        return tuple(value.shape) if hasattr(value, "shape") else np.shape(value)
    return ()


@functools.lru_cache(1024)
def _in_shape(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    return replace(
        spec, shape=tuple(shape[axis] if axis in spec.varying else own for axis, own in enumerate(spec.shape))
    )


class RangedModel(Model):
    """The kernels work on padded tensors, and are told the true sizes. The caller sees neither."""

    def __init__(
        self,
        label: str,
        engine: Engine,
        interface: Interface,
        slices: Mapping[str, Sequence[int | None]],
        metadata: Mapping[str, str],
    ) -> None:
        super().__init__(label, engine, interface, slices, metadata)
        self.inputs = {spec.name: self.inputs[spec.name] for spec in sizing.callers_inputs(interface)}
        self.state = {name: output for name, output in self.state.items() if name in self.inputs}
        self._required = self.inputs.keys() - self.state.keys()
        self._varying = {spec.name for spec in interface.inputs if spec.varying}
        self._lengths: list[int] | None = None  # of the last step

    def _spec_for(self, name: str, value: Any) -> TensorSpec:
        spec, shape = self.inputs[name], shape_of(value)
        return _in_shape(spec, shape) if spec.varying and len(shape) == len(spec.shape) else spec

    def _checked(self, inputs: Mapping[str, Any] | None, named: dict[str, Any]) -> dict[str, Any]:
        checked, variant = super()._checked(inputs, named), self._interface.variant
        try:
            sizes = sizing.of_shapes(self._interface, {name: tuple(value.shape) for name, value in checked.items()})
        except Error as error:
            raise Error(f"{self._label}: {error}") from None
        for grown in (own for own in variant.growing if own.name in sizes):
            for name in (name for name, _ in grown.sides if name in self.inputs and name not in checked):
                raise Error(f"{self._label}: state {name!r} grows with state that is given. Give all of it, or none.")
        return checked | {
            name: np.array(own, np.int64) for name, own in sizing.as_inputs(self._interface, sizes).items()
        }

    def _run(self, checked: dict[str, Any]) -> None:
        engine, varying, self._lengths = self._engine, self._varying & checked.keys(), None
        at_risk = self._interface.state_inputs.keys() & checked.keys() if self._stops_at_checks else ()
        kept = {name: engine.whole_state(name) for name in at_risk}
        try:
            for name in varying:
                engine.put_part(name, checked[name])
            engine.step(
                {name: checked[name] for name in checked.keys() - varying}, stops_at_checks=self._stops_at_checks
            )
        except Error as error:
            for name, array in kept.items():
                engine.put(name, array)
            raise Error(f"{self._label}: {error}") from None

    def _output(self, name: str) -> np.ndarray:
        if not (spec := self.outputs[name]).varying or not spec.size:
            return super()._output(name)
        self._lengths, shape = self._lengths or self._engine.get(LENGTHS).tolist(), list(spec.shape)
        for axis in spec.varying:  # a length may be any after a failed check
            shape[axis] = min(max(self._lengths[spec.lengths[axis] or 0], 0), shape[axis])
        return self._engine.get_part(name, tuple(shape))

    def _inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        return self._engine.inside(self._checked(inputs, {}))
