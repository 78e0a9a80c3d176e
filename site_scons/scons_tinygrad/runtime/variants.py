"""What `load` returns for an artifact that has entries, or sizes that vary."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from ..errors import Error
from ..formats import sizes as sizing
from ..formats.manifest import Manifest
from .engine import Engine
from .model import Model
from .ranges import RangedModel, shape_of


def model_of(label: str, whole: Manifest, engines: Sequence[Engine]) -> Model:
    """There is an engine for each of the artifact's variants."""
    by_entry = defaultdict(list)
    for manifest, engine in zip(whole.variants, engines, strict=True):
        entry = manifest.variant.entry
        by_entry[entry].append(model_for(f"{label}, entry {entry!r}" if entry else label, manifest, engine))
    entries = {
        name: SizedModel(own) if own[0]._interface.variant.sizes or own[1:] else own[0]
        for name, own in by_entry.items()
    }
    return entries[""] if "" in entries else ModelWithEntries(label, entries)


def model_for(label: str, variant: Manifest, engine: Engine) -> Model:
    return (RangedModel if variant.variant.dimensions else Model)._of(label, variant, engine)


class SizedModel(Model):
    """It hands each call to the variant for its inputs' sizes, and otherwise stands for the largest."""

    def __init__(self, models: Sequence[Model]) -> None:
        vars(self).update(vars(models[-1]))
        self._by_spans = {tuple(own._interface.variant.spans.values()): own for own in models}
        self._sides = list(self._interface.variant.spans)

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        return self._chosen(inputs, named)(inputs, **named)

    def tensors(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        return self._chosen(inputs, named).tensors(inputs, **named)

    def _variants(self) -> list[Model]:
        return list(self._by_spans.values())

    def _chosen(self, inputs: Mapping[str, Any] | None, named: Mapping[str, Any]) -> Model:
        """Where a size cannot be read, any variant will say what is wrong with the input."""
        if not isinstance(inputs, Mapping | None):
            return self._variants()[-1]
        given, sizes = {**(inputs or {}), **named}, []
        for name, axis in self._sides:
            if name not in given:
                raise Error(f"{self._label}: missing input {name!r}. Its inputs are {', '.join(self.inputs)}.")
            if len(shape := shape_of(given[name])) != len(self.inputs[name].shape):
                return self._variants()[-1]
            sizes.append(shape[axis])
        for spans, model in self._by_spans.items():
            if all(size in span for span, size in zip(spans, sizes)):
                return model
        for side, size, spans in zip(self._sides, sizes, zip(*self._by_spans)):
            if not any(size in span for span in spans):
                raise Error(f"{self._label}: {self._complaint(side, size, spans)}")
        return next(model for spans, model in self._by_spans.items() if sizes[0] in spans[0])

    def _complaint(self, side: tuple[str, int], size: int, spans: Sequence[range]) -> str:
        for dimension in (own for own in self._interface.variant.chosen if side in own.sides):
            whole = replace(dimension, low=spans[0][0], high=spans[-1][-1])
            return str(sizing.outside(self._interface, whole, *side, size))
        return (
            f"input {side[0]!r} has the size {size} along axis {side[1]}, and it was built for "
            f"{sorted({span[0] for span in spans})}. Pad it, or add that size to `shapes`."
        )


class ModelWithEntries(Model):
    """Only its entries can be called. They share its state."""

    def __init__(self, label: str, entries: dict[str, Model]) -> None:
        vars(self).update(vars(next(iter(entries.values()))))
        self._label, self.entries, self.inputs, self.outputs, self.slices = label, entries, {}, {}, {}
        self.state = {name: output for entry in entries.values() for name, output in entry.state.items()}
        self.metadata = {key: text for entry in entries.values() for key, text in entry.metadata.items()}

    def __call__(self, *positional: Any, **named: Any) -> NoReturn:
        first = next(iter(self.entries))
        raise Error(f"{self._label}: it has the entries {', '.join(self.entries)}. Use one, as in entries[{first!r}].")

    tensors = buffer = __call__

    def _variants(self) -> list[Model]:
        return [model for entry in self.entries.values() for model in entry._variants()]
