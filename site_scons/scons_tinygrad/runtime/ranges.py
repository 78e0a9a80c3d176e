"""A loaded variant whose inputs' sizes may be any in a range, or whose state grows."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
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

    def _spec_for(self, name: str, value: Any) -> TensorSpec:
        spec, shape = self.inputs[name], shape_of(value)
        if spec.varying and shape and len(shape) != len(spec.shape):
            raise Error(
                f"input {name!r} has shape {shape}, and should have {len(spec.shape)} axes, which can be as large as "
                f"{spec.shape}. Reshape it."
            )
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
        engine, varying = self._engine, self._varying & checked.keys()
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

    def _results(self, names: Collection[str]) -> dict[str, np.ndarray]:
        shapes, specs = {}, [spec for name in names if (spec := self.outputs[name]).varying and spec.size]
        lengths = self._engine.get(LENGTHS).tolist() if specs else []
        for spec in specs:
            shape = list(spec.shape)
            for axis in spec.varying:  # a length may be any after a failed check
                shape[axis] = min(max(lengths[spec.lengths[axis] or 0], 0), shape[axis])
            shapes[spec.name] = tuple(shape)
        parts = self._engine.get_parts(shapes) if shapes else {}
        return {name: parts[name] if name in parts else self._output(name) for name in names}

    def _inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        return self._engine.inside(self._checked(inputs, {}))
