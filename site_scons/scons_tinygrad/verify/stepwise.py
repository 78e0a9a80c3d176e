"""Compares each tensor that an artifact stores with what the reference makes of the tensors stored just before it.

From end to end, one rounding that falls the other way at a quantiser or a TopK changes all that follows. Limits that
allow for this hide small faults, and limits that do not refuse sound artifacts. Here nothing is handed on: each layer
starts from the artifact's own values, and has to answer only for its own rounding.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..formats.manifest import LENGTHS, TensorSpec
from ..formats.onnx_order import needed_in_order
from ..formats.precision import Halves, Precision
from . import compare, limits
from .compare import Bound, Finding
from .lineage import Lineage
from .reference import parts, plain
from .reference.model import Reference
from .reference.skeleton import Skeleton
from .samples import Arrays

_ELEMENTS_AT_ONCE = 1 << 24  # each trial holds as many


@dataclass(frozen=True)
class Result:
    values: np.ndarray  # the artifact's, without padding
    finding: Finding
    complaint: str | None = None  # if it is beyond its limits. The words follow the tensor's name


class Stepwise:
    """One call of an artifact. `stored` has the tensors of the model that could be read from inside it.

    `precision` is that of the outputs in question. It only says which tensors are near enough to need no trials.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        halves: Halves,
        engine: str,
        inputs: Arrays,
        stored: Arrays,
        precision: Precision = Precision.FP32,
    ) -> None:
        made = (name for node in skeleton.model.graph.node for name in node.output)
        self.stored = {name: stored[name] for name in made if name in stored and stored[name].size}
        kinds = parts.cut_points(skeleton)
        self._cuts = {name: array for name, array in self.stored.items() if name in kinds}
        self._whole, self._halves, self._engine = skeleton, halves, engine
        has_halves = precision is not Precision.FP32 and halves is not Halves.NOWHERE
        self._floats = (
            Precision.BF16 if precision is Precision.BF16 else Precision.FP16 if has_halves else Precision.FP32
        )
        self._has_quantisers = precision is Precision.INT8
        self._skeleton = parts.reading(skeleton, self._cuts, kinds)
        self._inputs = inputs | {parts.input_for(name): array for name, array in self._cuts.items()}

    def read_by(self, tensors: Collection[str]) -> list[str]:
        """Returns the stored tensors from which these are computed directly."""
        return parts.tensors_read_by(parts.computing(self._skeleton, tensors))

    def cuts_before(self, tensors: Sequence[str]) -> set[str]:
        """Returns the stored tensors from which these are computed, directly or not."""
        nodes = needed_in_order(self._whole.model.graph.node, tensors)
        return {name for node in nodes for name in node.output if name in self._cuts}

    def of_tensors(self, names: Collection[str]) -> dict[str, Result]:
        """Checks those of the named tensors that are stored and not empty, in the order of the graph."""
        found: dict[str, Result] = {}
        for batch in _batches({name: array for name, array in self.stored.items() if name in names}):
            found |= self._compared(batch, ())
        return found

    def of_outputs(self, outputs: Arrays, specs: Sequence[TensorSpec]) -> dict[str, Result]:
        """Checks the model's outputs, which are padded as a pickle's are."""
        own = {value.name for value in self._skeleton.model.graph.output}
        return self._compared({name: array for name, array in outputs.items() if name in own or name == LENGTHS}, specs)

    def _part(self, names: Collection[str]) -> Skeleton:
        return parts.computing(self._skeleton, [name for name in names if name != LENGTHS])

    def _compared(self, actual: Arrays, specs: Sequence[TensorSpec]) -> dict[str, Result]:
        """Most tensors are so near that the trials, which take most of the time, are run only for the rest."""
        exact, found = plain.outputs_of(self._part(actual), self._engine, self._inputs, specs), {}
        for name, values in exact.items():
            stored = actual[name] if specs else _unpadded(actual[name], values)
            quick = limits.without_trials(values, stored.dtype, self._floats, has_quantisers=self._has_quantisers)
            found[name] = _result(stored, quick)
        if not (doubtful := [name for name, result in found.items() if result.complaint]):
            return found
        # The lengths of padded outputs are one tensor, which needs them all.
        reference = Reference(self._part(actual if specs else doubtful), self._halves, self._engine)
        reference.pad_to(specs)
        reference.exact(self._inputs)  # which tells it the shapes of its noise
        count = max(reference.outputs[name].trials for name in doubtful)
        trials, stepped = reference.trials([self._inputs] * count), reference.stepped(self._inputs)
        for name in doubtful:
            noisy, off = (_alike(runs, name, exact[name]) for runs in (trials, stepped))
            bounds = limits.by_noise(exact[name], noisy or [exact[name]], off, reference.outputs[name])
            stored, lineage = found[name].values, reference.outputs[name]
            found[name] = _result(stored, [limits.as_stored(bound, stored.dtype) for bound in bounds])
            if found[name].complaint and lineage == Lineage() and exact[name].dtype.kind == "f":
                # Among a layer's millions of elements, the noise on a few cancels in every trial, as in 1 + erf(x).
                others = _alike(reference.trials([self._inputs] * count, step=1), name, exact[name])
                (first,), (second,) = bounds, limits.by_noise(exact[name], others or [exact[name]], off, lineage)
                wider = replace(first, limits=np.maximum(first.limits, second.limits))
                found[name] = _result(stored, [limits.as_stored(wider, stored.dtype)])
        return found


def without_padding(skeleton: Skeleton, engine: str, inputs: Arrays, stored: Arrays) -> Arrays:
    """For an artifact with ranges, all of whose tensors are padded. The reference knows their true shapes."""
    made = [name for node in skeleton.model.graph.node for name in node.output if name in stored]
    exact = plain.outputs_of(parts.computing(skeleton, made), engine, inputs, ()) if made else {}
    return {name: np.ascontiguousarray(_unpadded(stored[name], array)) for name, array in exact.items()}


def _alike(runs: Sequence[Mapping[str, np.ndarray]], name: str, exact: np.ndarray) -> list[np.ndarray]:
    return [run[name] for run in runs if name in run and run[name].shape == exact.shape]


def _unpadded(stored: np.ndarray, exact: np.ndarray) -> np.ndarray:
    return stored[tuple(map(slice, exact.shape))] if stored.ndim == exact.ndim > 0 else stored


def _result(stored: np.ndarray, bounds: Sequence[Bound]) -> Result:
    if not compare.fits(stored, bounds):
        complaint = f"has shape {stored.shape}, and the reference's has {bounds[0].values.size} elements"
        return Result(stored, Finding(np.inf, np.inf), complaint)
    finding = compare.measured(stored, bounds)
    return Result(stored, finding, compare.complaint(stored, bounds) if finding.share_of_limit > 1 else None)


def _batches(arrays: Arrays) -> Iterator[Arrays]:
    batch: Arrays = {}
    elements = 0
    for name, array in arrays.items():
        if batch and elements + array.size > _ELEMENTS_AT_ONCE:
            yield batch
            batch, elements = {}, 0
        batch[name], elements = array, elements + array.size
    if batch:
        yield batch
