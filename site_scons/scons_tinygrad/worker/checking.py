"""Puts a loaded artifact through the plan's cases, and records the result in its manifest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from .. import events
from ..errors import Error
from ..formats.manifest import Manifest, Piece
from ..formats.precision import Halves, Precision
from ..formats.quantisation import Quantisation
from ..job import Job
from ..runtime.model import Model
from ..verify import across_variants, cases, limits, summary, vectors
from ..verify import plan as plans
from ..verify.cases import Case, Inside, Origin
from ..verify.plan import Plan
from ..verify.review import Review
from ..verify.samples import Arrays
from . import phases, promise, variants
from .board import Board, Topic

if TYPE_CHECKING:
    from ..verify.reference.skeleton import Skeleton

_WAYS_OUT = (
    "The last good artifact is kept. Try another tinygrad or profile or, if that is only rounding, raise `tolerance`."
)
LookInside = Callable[[Arrays], Inside]
Call = Callable[[Arrays], Arrays]


def verify(
    job: Job,
    board: Board,
    whole: Manifest,
    models: Sequence[Model],
    direct_calls: Sequence[Call | None],
    *,
    on_target: bool,
) -> tuple[list[list[Case]], bool]:
    """Returns each variant's cases for test vectors, and whether any is no longer as the reference planned it.

    There is a padded model for each variant, and perhaps a function that calls it without our loader.
    """
    piece, verified, vector_cases = ThreadPoolExecutor(1).submit(Piece.of, job.output), [], []
    for number, (own, manifest) in enumerate(zip(variants.of(job), whole.variants)):
        with variants.blamed(own):
            manifest, kept = _verified(own, board, number, manifest, models[number], direct_calls[number], on_target)
        verified.append(manifest)
        vector_cases.append(kept)
    events.send(progress="verify, the variants in order" if len(models) > 1 else "hashing the artifact")
    across_variants.check(models, [own.interface for own in verified])
    verified = _with_errors(job, board, verified, models)
    replace(Manifest.joined(verified), file=piece.result()).write(job.output)
    return vector_cases, any(own.verification["tipped"] for own in verified)


def _with_errors(job: Job, board: Board, manifests: Sequence[Manifest], models: Sequence[Model]) -> list[Manifest]:
    """All the sizes of an entry share one measurement."""
    records: dict[str, Quantisation] = {}
    for own in variants.of(job) if job.request.measures_error else ():
        if (entry := own.request.variant.entry) not in records:
            of_entry = [model for model, manifest in zip(models, manifests) if manifest.variant.entry == entry]
            with variants.blamed(own):
                records[entry] = promise.checked(own, board.wait_for(Topic.PROMISES)[entry], of_entry)
    return [replace(own, quantisation=records.get(own.variant.entry, {})) for own in manifests]


def _verified(
    job: Job, board: Board, number: int, manifest: Manifest, model: Model, directly: Call | None, on_target: bool
) -> tuple[Manifest, list[Case]]:
    (plan, known_good), look_inside = board.wait_for(Topic.PLANS)[number], model._inside
    given = job.request.tolerances([spec.name for spec in manifest.outputs])
    own = [] if plan.reference else _own_cases(model, manifest, given)
    uses_winograd = board.wait_for(Topic.USES_WINOGRAD)
    checked = [*plan.cases, *known_good, *own, *plan.half_blank]
    halves = manifest.halves
    review = Review(plan, model, manifest.interface, look_inside, lambda: _skeleton(job), halves, given)
    try:
        findings = cases.run(
            model, checked, directly, manifest.checks, review, lambda step: variants.report(job, f"verify, {step}")
        )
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
    return replace(manifest, verification=verification, vectors=vectors.record(kept)), kept


def _skeleton(job: Job) -> Skeleton:
    from ..verify.reference import skeleton

    return skeleton.read(job.model, job.request.cut)


def _own_cases(model: Model, manifest: Manifest, given: dict[str, float]) -> list[Case]:
    rounds = manifest.halves is not Halves.NOWHERE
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
