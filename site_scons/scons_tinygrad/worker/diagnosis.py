"""After a failed verification: finds the first ONNX node that goes wrong, and keeps what shows it."""

import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from .. import events
from ..formats.manifest import LENGTHS, Manifest
from ..formats.onnx_order import name_of
from ..job import Job
from ..openpilot import roles
from ..verify import layers, recorded
from ..verify.cases import Inside, Mismatch
from ..verify.image_reference import pictures_of
from ..verify.reference import editing, skeleton
from ..verify.reference.model import Reference
from ..verify.review import WrongLayer
from ..verify.samples import Arrays

_NODES_NAMED = 5


def explained(
    job: Job,
    manifest: Manifest,
    look_inside: Callable[[Arrays], Inside],
    engine: str,
    mismatch: Mismatch,
    inputs: Arrays,
) -> str:
    """Some sentences for the error. The failure stands whatever becomes of this search."""
    assert job.evidence is not None
    events.send(progress="finding the first wrong layer")
    job.evidence.folder.mkdir(exist_ok=True)
    recorded.write_inputs(job.evidence.folder / "inputs.npz", inputs)
    try:
        actual = mismatch.stored if isinstance(mismatch, WrongLayer) else _tensors(job, manifest, look_inside, inputs)
        return _searched(job, manifest, actual, engine, str(mismatch.output), inputs)
    except Exception:
        traceback.print_exc()
        return f"Its inputs are in {job.evidence.label}."


def _tensors(job: Job, manifest: Manifest, look_inside: Callable[[Arrays], Inside], inputs: Arrays) -> Arrays:
    if manifest.stats["c_kernels"]:
        return look_inside(inputs).tensors
    from ..backends.tinygrad.inside import recomputed  # which needs tinygrad, as a library does not

    return recomputed(manifest, job.model, inputs)


def _searched(job: Job, manifest: Manifest, actual: Arrays, engine: str, output: str, inputs: Arrays) -> str:
    assert job.evidence is not None
    graph = skeleton.read(job.model, roles.cut_of(manifest))
    halves = manifest.halves
    rows = layers.compared(graph, halves, engine, inputs, actual, has_ranges=bool(manifest.variant.dimensions))
    trouble = Reference(graph, halves, engine).exact(inputs).trouble
    warning = f"On these inputs {trouble}. " if trouble else ""
    if output == LENGTHS:
        output = next(spec.name for spec in manifest.outputs if spec.lengths)
    first = next((row.tensor for row in rows if row.is_wrong), None)
    if first is None and output in actual:
        return f"{warning}Run one by one, no layer is wrong. The inputs are in {job.evidence.label}."
    right = {row.tensor: row.values for row in rows if row.values is not None and not row.is_wrong}
    pictures = {name: picture.as_input() for name, picture in pictures_of(graph.images, inputs).items()}
    part, part_inputs = graph.part_before(first or output, inputs | pictures | right)
    _keep(job.evidence.folder, part, part_inputs)
    return (
        f"{warning}It first goes wrong in {_nodes_of(part)}. "
        f"{job.evidence.label} has the inputs, and that part as a model."
    )


def _keep(folder: Path, part: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> None:
    onnx.save(part, folder / "layer.onnx")
    recorded.write_inputs(folder / "layer_inputs.npz", inputs)


def _nodes_of(part: onnx.ModelProto) -> str:
    varying = editing.varying_tensors(part.graph, [value.name for value in part.graph.input])
    nodes = [node for node in part.graph.node if varying.intersection(node.output)] or part.graph.node[-1:]
    names = [f"{name_of(node)!r} ({node.op_type})" for node in nodes]
    if len(names) > _NODES_NAMED:
        return f"one of the {len(names)} nodes from {names[0]} to {names[-1]}"
    first, *others = names
    return f"node {first}" + (f", which is computed with {', '.join(others)}" if others else "")
