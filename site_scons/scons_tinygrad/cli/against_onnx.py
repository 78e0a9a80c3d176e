"""`verify --onnx`: a build's check, on this machine and with other samples."""

import math
from pathlib import Path

from google.protobuf.message import DecodeError

from ..errors import Error
from ..formats import onnx_file, precision, quantisation
from ..formats.manifest import Manifest
from ..formats.model_file import ModelFile
from ..formats.onnx_cut import Cut
from ..openpilot import roles
from ..verify import cases, limits
from ..verify.cases import Case
from ..verify.plan import ModelPlanner, Plan
from ..verify.reference import engines, skeleton
from ..verify.reference.model import Reference
from ..verify.review import Review
from ..verify.samples import warped_images
from .opened import Opened

_FIRST_SEED = 51  # not the build's


def check(opened: Opened, path: Path) -> tuple[str, dict[str, float]]:
    graph, manifest, model = skeleton_for(opened, path), opened.manifest, opened.model._padded()
    halves = manifest.halves if manifest else precision.Halves.NOWHERE
    plan, review = _plan(opened, path, graph, halves), None
    if manifest:
        review = Review(
            plan, model, manifest.interface, opened.model._inside, lambda: graph, halves, _tolerances(manifest)
        )
    if not plan.cases:
        raise Error(f"{path}: on seeded inputs {plan.why_empty}, so nothing can be checked. Leave --onnx out.")
    try:
        findings = cases.run(model, plan.cases, checks=opened.model._interface.checks, judge=review)
    except cases.Mismatch as mismatch:
        raise Error(f"against {path}, {mismatch}. Build it again from that model.") from None
    ordinary = [found for case, found in zip(plan.cases, findings) if case.is_ordinary]
    return str(plan.reference), cases.worst(ordinary or findings, lambda finding: finding.error)


def skeleton_for(opened: Opened, path: Path) -> skeleton.Skeleton:
    """The model, cut as it was for the artifact."""
    sha256 = onnx_file.scan(path)["sha256"]  # which names what is wrong with a file
    if opened.manifest and opened.manifest.quantisation.get("model_sha256", sha256) != sha256:
        kept = f"build/tinygrad/TARGET/{quantisation.FOLDER}/{quantisation.file_name(opened.manifest.variant.entry)}"
        raise Error(
            f"its build quantised the model, and {path} is not the result. Name {kept}, "
            "which a build leaves unless it takes the artifact from a cache."
        )
    manifest, other = (
        opened.manifest,
        f"it has other inputs or outputs than {path}. Name the model that it was built from.",
    )
    try:
        graph = skeleton.read(ModelFile(path), roles.cut_of(manifest) if manifest else Cut())
    except (DecodeError, ValueError):
        raise Error(f"{path}: truncated, or not an ONNX model. Export or download the model again.") from None
    inputs = opened.model.inputs.keys() - warped_images(opened.model.inputs.values())
    if len(graph.inputs) != len(inputs) or len(opened.model.outputs) > len(graph.model.graph.output):
        raise Error(other)
    return graph


def _plan(opened: Opened, path: Path, graph: skeleton.Skeleton, halves: precision.Halves) -> Plan:
    manifest, causes = opened.manifest, []
    for engine in engines.BEST_FIRST:
        try:
            reference = Reference(graph, halves, engine)
            return _of_ours(reference, manifest) if manifest else _of_foreign_thneed(reference, opened)
        except engines.Unavailable as cause:
            causes.append(str(cause))
    raise Error(f"{path}: {', and '.join(causes)}, so it is unchecked. Mend that, or leave --onnx out.")


def _tolerances(manifest: Manifest) -> dict[str, float]:
    checked = manifest.verification
    # The first release took one tolerance for all outputs.
    for_all = {spec.name: checked["tolerance"] for spec in manifest.outputs if checked["rule"] == "given"}
    return checked.get("given", for_all)


def _of_ours(reference: Reference, manifest: Manifest) -> Plan:
    return ModelPlanner(reference, manifest.interface, _tolerances(manifest)).plan(first_seed=_FIRST_SEED)


def _of_foreign_thneed(reference: Reference, opened: Opened) -> Plan:
    """Its tensors may be flat and nameless, so they are matched by position. The rule is that of openpilot's runner."""
    model, plan = opened.model, Plan(reference.engine)
    input_names = model.inputs if model.inputs.keys() == reference.inputs.keys() else reference.inputs
    output_names = model.outputs if model.outputs.keys() <= reference.outputs.keys() else reference.outputs
    for seed in (_FIRST_SEED, _FIRST_SEED + 1):
        inputs, shaped = opened.sample(seed), {}
        for name, array in zip(input_names, inputs.values()):
            declared = [dim.dim_value or 1 for dim in reference.inputs[name].shape.dim]
            is_flat = array.ndim == 1 and array.size == math.prod(declared)
            shaped[name] = array.reshape(declared) if is_flat else array
        outputs = reference.exact(shaped).outputs
        expected = {
            ours: [limits.by_element(outputs[theirs], 1e-2, at_least=10)]
            for ours, theirs in zip(model.outputs, output_names)
        }
        plan.cases.append(Case(f"sample {seed}", inputs, expected))
    return plan
