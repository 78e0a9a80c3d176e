"""What `load` returns for an artifact that has entries, or lists of sizes."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..errors import Error
from ..formats.manifest import Manifest
from .engine import Engine
from .model import Model


def model_of(label: str, whole: Manifest, engines: Sequence[Engine]) -> Model:
    """There is an engine for each of the artifact's variants."""
    by_entry = defaultdict(list)
    for manifest, engine in zip(whole.variants, engines, strict=True):
        entry = manifest.variant.entry
        by_entry[entry].append(Model._of(f"{label}, entry {entry!r}" if entry else label, manifest, engine))
    entries = {name: SizedModel(own) if own[0]._interface.variant.sizes else own[0] for name, own in by_entry.items()}
    return entries[""] if "" in entries else ModelWithEntries(label, entries)


class SizedModel(Model):
    """It hands each call to the variant for its inputs' sizes, and otherwise stands for the largest."""

    def __init__(self, models: Sequence[Model]) -> None:
        vars(self).update(vars(models[-1]))
        self._sides = [(name, axis) for name, axis, _ in self._interface.variant.sizes]
        self._by_sizes = {tuple(size for *_, size in model._interface.variant.sizes): model for model in models}

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, np.ndarray]:
        return self._chosen(inputs, named)(inputs, **named)

    def tensors(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        return self._chosen(inputs, named).tensors(inputs, **named)

    def _variants(self) -> list[Model]:
        return list(self._by_sizes.values())

    def _chosen(self, inputs: Mapping[str, Any] | None, named: Mapping[str, Any]) -> Model:
        """Where a size cannot be read, any variant will say what is wrong with the input."""
        if not isinstance(inputs, Mapping | None):
            return self._variants()[-1]
        given, sizes = {**(inputs or {}), **named}, []
        for name, axis in self._sides:
            if name not in given:
                raise Error(f"{self._label}: missing input {name!r}. Its inputs are {', '.join(self.inputs)}.")
            if len(shape := _shape_of(given[name])) != len(self.inputs[name].shape):
                return self._variants()[-1]
            sizes.append(shape[axis])
        if model := self._by_sizes.get(tuple(sizes)):
            return model
        for (name, axis), size, listed in zip(self._sides, sizes, zip(*self._by_sizes)):
            if size not in listed:
                raise Error(
                    f"{self._label}: input {name!r} has the size {size} along axis {axis}, and it was built for "
                    f"{sorted(set(listed))}. Pad it, or add that size to `shapes`."
                )
        return next(model for own, model in self._by_sizes.items() if own[0] == sizes[0])


def _shape_of(value: Any) -> tuple[int, ...]:
    with contextlib.suppress(ValueError):
        return tuple(value.shape) if hasattr(value, "shape") else np.shape(value)
    return ()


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
