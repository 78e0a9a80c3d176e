"""Puts a loaded artifact through the plan's cases, and records the result in its manifest."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import Error
from ..formats.manifest import Manifest, Piece
from ..formats.model_file import ModelFile
from ..formats.precision import Halves, Precision, halves_on
from ..job import Job
from ..runtime.model import Model
from ..verify import cases, limits, summary, vectors
from ..verify import plan as plans
from ..verify.cases import Case, Inside, Origin
from ..verify.plan import Plan
from ..verify.review import Review
from ..verify.samples import Arrays
from . import phases
from .board import Board, Topic

if TYPE_CHECKING:
    from ..verify.reference.skeleton import Skeleton

_WAYS_OUT = (
    "The last good artifact is kept. Try another tinygrad or profile or, if that is only rounding, raise `tolerance`."
)
LookInside = Callable[[Arrays], Inside]


def verify(
    job: Job,
    board: Board,
    manifest: Manifest,
    model: Model,
    directly: Callable[[Arrays], Arrays] | None = None,
    *,
    on_target: bool,
) -> tuple[list[Case], bool]:
    """Returns the cases for test vectors, and whether any of them is no longer as the reference planned it.

    `model` is padded. `directly` calls the artifact without it.
    """
    piece = ThreadPoolExecutor(1).submit(Piece.of, job.output)
    (plan, known_good), look_inside = board.wait_for(Topic.PLAN), model._engine.inside
    given = job.request.tolerances([spec.name for spec in manifest.outputs])
    own = [] if plan.reference else _own_cases(model, manifest, given)
    uses_winograd = board.wait_for(Topic.USES_WINOGRAD)
    checked = [*plan.cases, *known_good, *own, *plan.half_blank]
    halves = halves_on(manifest.target.device, manifest.flags, manifest.precision)
    review = Review(plan, model, manifest.interface, look_inside, lambda: _skeleton(job), halves, given)
    try:
        findings = cases.run(model, checked, directly, manifest.checks, review)
    except cases.Mismatch as mismatch:
        if uses_winograd:
            raise phases.WinogradFailed(str(mismatch)) from None
        raise _failure(mismatch, plan, job, manifest, model, look_inside) from None
    for case in (case for case, found in zip(checked, findings) if case.expected and not found):
        plan.leave_out(case.title, "it fails one of the artifact's own checks")
    verification = summary.of(plan, known_good, findings, given, on_target=on_target)
    verification["layers_checked"], verification["tipped"] = review.layers_checked, list(review.tipped)
    if job.failed_with_winograd:
        verification["failed_with_winograd"] = True
    kept = review.for_vectors(list(itertools.compress(checked, findings)), on_target=on_target)
    replace(manifest, file=piece.result(), verification=verification, vectors=vectors.record(kept)).write(job.output)
    return kept, bool(review.tipped)


def _skeleton(job: Job) -> Skeleton:
    from ..verify.reference import skeleton

    assert job.request.onnx is not None
    return skeleton.read(ModelFile(job.request.onnx, job.pins), job.request.cut)


def _own_cases(model: Model, manifest: Manifest, given: dict[str, float]) -> list[Case]:
    rounds = halves_on(manifest.target.device, manifest.flags, manifest.precision) is not Halves.NOWHERE
    plain = limits.PLAIN_TOLERANCES[Precision.FP16 if rounds else Precision.FP32]
    return plans.own_cases(model, manifest.interface, dict.fromkeys(model.outputs, plain) | given)


def _failure(
    mismatch: cases.Mismatch, plan: Plan, job: Job, manifest: Manifest, model: Model, look_inside: LookInside
) -> Error:
    if mismatch.case.origin is Origin.KNOWN_GOOD:
        return Error(
            f"verification against the known-good outputs failed: {mismatch}. "
            "If the model has changed, update them with `scons-tinygrad known-good`."
        )
    sentences = [f"verification against {plan.reference or 'its own outputs'} failed: {mismatch}."]
    if plan.reference and job.request.onnx and job.evidence and mismatch.output:
        from . import diagnosis

        inputs = cases.whole_inputs(model, plan.cases, mismatch.case, manifest.interface)
        sentences.append(diagnosis.explained(job, manifest, look_inside, plan.reference, mismatch, inputs))
    return Error(" ".join([*sentences, _WAYS_OUT if manifest.tinygrad else _WAYS_OUT.replace("tinygrad or ", "")]))
