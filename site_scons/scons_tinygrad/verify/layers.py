"""A table of a model's tensors: the range of each, and the error of those that an artifact stores."""

from dataclasses import dataclass

import numpy as np

from ..formats.onnx_order import name_of
from ..formats.precision import Halves
from . import compare
from .reference.model import Reference
from .reference.skeleton import Skeleton
from .samples import Arrays
from .stepwise import Stepwise, without_padding


@dataclass(frozen=True)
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


def compared(
    skeleton: Skeleton, halves: Halves, engine: str, inputs: Arrays, actual: Arrays, *, has_ranges: bool = False
) -> list[Row]:
    """In the order of the graph."""
    actual = without_padding(skeleton, engine, inputs, actual) if has_ranges else actual
    makers = {name: node for node in skeleton.model.graph.node for name in node.output if name}
    extremes = Reference(skeleton, halves, engine, watched=makers).exact(inputs).extremes
    results = Stepwise(skeleton, halves, engine, inputs, actual).of_tensors(actual)
    findings = {name: (result.finding, result.values) for name, result in results.items()}
    return [
        Row(name, name_of(node), node.op_type, extremes.get(name), *findings.get(name, (None, None)))
        for name, node in makers.items()
        if name in extremes or name in findings
    ]
