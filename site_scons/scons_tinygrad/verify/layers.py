"""Compares the tensors inside an artifact with the reference's, each within limits of its own."""

from collections.abc import Iterator, Mapping

import numpy as np

from ..formats.onnx_order import name_of
from ..frozen import frozen
from . import compare, limits
from .precision import Halves
from .reference.model import Reference
from .reference.skeleton import Skeleton
from .samples import Arrays

_ELEMENTS_AT_ONCE = 1 << 24  # each trial holds as many


@frozen
class Row:
    tensor: str
    node: str
    operator: str
    extremes: tuple[float, float] | None  # in the reference, if it holds floats
    finding: compare.Finding | None  # if the artifact stores it
    values: np.ndarray | None = None  # the artifact's, without padding

    @property
    def is_wrong(self) -> bool:
        return self.finding is not None and self.finding.share_of_limit > 1


def compared(skeleton: Skeleton, halves: Halves, engine: str, inputs: Arrays, actual: Arrays) -> list[Row]:
    """In the order of the graph."""
    makers = {name: node for node in skeleton.model.graph.node for name in node.output if name}
    extremes = Reference(skeleton, halves, engine, watched=makers).exact(inputs).extremes
    findings: dict[str, tuple[compare.Finding, np.ndarray]] = {}
    for batch in _batches({name: actual[name] for name in makers if name in actual}):
        findings |= _findings(Reference(skeleton.also_giving(batch), halves, engine), inputs, batch)
    return [
        Row(name, name_of(node), node.op_type, extremes.get(name), *findings.get(name, (None, None)))
        for name, node in makers.items()
        if name in extremes or name in findings
    ]


def _batches(arrays: Arrays) -> Iterator[Arrays]:
    batch: Arrays = {}
    for name, array in arrays.items():
        if batch and array.size + sum(item.size for item in batch.values()) > _ELEMENTS_AT_ONCE:
            yield batch
            batch = {}
        batch[name] = array
    if batch:
        yield batch


def _findings(
    reference: Reference, inputs: Arrays, actual: Mapping[str, np.ndarray]
) -> dict[str, tuple[compare.Finding, np.ndarray]]:
    exact = reference.exact(inputs).outputs
    trials = reference.trials([inputs] * max(lineage.trials for lineage in reference.outputs.values()))
    stepped, findings = reference.stepped(inputs), {}
    for name, array in actual.items():
        if name not in exact:  # the data has left it empty
            continue
        if array.ndim == exact[name].ndim > 0:
            array = array[tuple(map(slice, exact[name].shape))]
        if exact[name].size != array.size:
            findings[name] = compare.Finding(np.inf, np.inf), array
            continue
        noisy, off = (
            [run[name] for run in runs if np.shape(run.get(name, ())) == exact[name].shape]
            for runs in (trials, stepped)
        )
        bounds = limits.by_noise(exact[name], noisy or [exact[name]], off, reference.outputs[name])
        findings[name] = compare.measured(array.reshape(exact[name].shape), bounds), array
    return findings
