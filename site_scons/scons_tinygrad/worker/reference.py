"""The reference phase: work out what the artifact should give, beside the compile and without any of its code."""

from __future__ import annotations

import functools
import itertools
import pickle
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from .. import events
from ..backends.choice import BackendName
from ..cache.kernels import KernelCache
from ..errors import Error
from ..formats import sizes as sizing
from ..formats.manifest import Interface
from ..host import cores
from ..job import Job
from ..verify import plan as plans
from ..verify import recorded
from ..verify.cases import Case
from ..verify.plan import Plan
from ..verify.recording import Recording
from ..verify.samples import Arrays
from . import variants
from .board import Board, Topic

_LARGEST_KEPT_PLAN = 128 << 20
_MOST_FRAMES = 4  # of a recording, which may have thousands. Each takes up to 18 runs of the reference

if TYPE_CHECKING:
    from ..verify.reference.model import Reference


def run(job: Job, board: Board) -> None:
    kept = job.kept_plan and KernelCache(job.kept_plan.folder, job.kept_plan.key)
    if kept and (data := kept.get("plan")):
        board.post_pickled(Topic.PLANS, data)
        return
    try:
        jobs, causes = variants.of(job), list[str]()
        first_references = _references(jobs[0], board, causes)
        first = list(itertools.islice(first_references, 1))
    finally:
        interfaces = board.wait_for(Topic.INTERFACES)  # of a bad model, the compile says what is wrong
    real, known_good = (
        _of_fitting_variants(jobs, interfaces, _real),
        _of_fitting_variants(jobs, interfaces, _known_good),
    )
    planned, all_causes, state = [], [causes], dict[str, Any]()
    for number, (own, interface) in enumerate(zip(jobs, interfaces)):
        if number:
            all_causes.append(causes := [])
        references = _references(own, board, causes) if number else itertools.chain(_emptied(first), first_references)
        with variants.blamed(own):
            if own.request.warp:
                planned.append(plans.of_warp(own.request.warp, interface))
            else:
                planned.append(_of_model(own, board, interface, references, causes, real[number], state))
    board.post_pickled(Topic.PLANS, data := pickle.dumps(list(zip(planned, known_good)), protocol=5))
    if job.kept_plan and kept:
        shutil.rmtree(job.kept_plan.folder, ignore_errors=True)
        if not any(all_causes) and len(data) <= _LARGEST_KEPT_PLAN:  # what stopped an engine may be mended
            kept.put("plan", data)


def _emptied(items: list[Reference]) -> Iterator[Reference]:
    """One variant's reference is then freed before the next one's is made."""
    while items:
        yield items.pop()


def _real(job: Job, interface: Interface) -> list[Arrays]:
    if not (path := job.request.inputs):
        return []
    recording = Recording(path, [interface], job.hashes.get("inputs"))
    return recording.some_samples(_MOST_FRAMES) if job.request.measures_error else recording.for_checking(_MOST_FRAMES)


def _known_good(job: Job, interface: Interface) -> list[Case]:
    if not job.request.known_good:
        return []
    results = [spec for spec in interface.outputs if spec.name not in interface.variant.hidden]
    path, inputs = job.request.known_good, sizing.callers_inputs(interface)
    pairs = recorded.read_known_good(path, inputs, results, job.hashes.get("known_good"))
    recorded.check_ranges(path, interface, [given for given, _ in pairs])
    return plans.known_good_cases(pairs, job.request.known_good_tolerance)


def _of_fitting_variants(
    jobs: Sequence[Job], interfaces: Sequence[Interface], read: Callable[[Job, Interface], list[Any]]
) -> list[list[Any]]:
    """A file of the user's is for the sizes that it fits, and must fit at least one of its entry's."""
    found, refusals, fitting = list[list[Any]](), {}, set()
    for job, interface in zip(jobs, interfaces):
        try:
            found.append(read(job, interface))
            fitting.add(interface.variant.entry)
        except Error as refusal:
            found.append([])
            refusals[interface.variant.entry] = refusal
    for entry in (entry for entry in refusals if entry not in fitting):
        raise refusals[entry]
    return found


def _spare_cores(job: Job, board: Board, wanted: int) -> AbstractContextManager[int]:
    """Until the compile has written its artifact, the free cores are left to it."""
    return cores.borrow(job.lock_folder, wanted if board.has(Topic.CALL_FORMS) else 0)


def _references(job: Job, board: Board, causes: list[str]) -> Iterator[Reference]:
    """On each engine that loads the model, best first. Why another does not is added to `causes`."""
    request = job.request
    if not request.onnx:
        return
    from ..verify.reference import engines, model, skeleton

    graph = skeleton.read(job.model, request.cut)
    # The evaluator is slow, and has faults of its own, so known-good outputs come before it.
    for engine in (engines.ONNXRUNTIME,) if request.known_good else engines.BEST_FIRST:
        try:
            yield model.Reference(graph, job.halves, engine, functools.partial(_spare_cores, job, board))
        except engines.Unavailable as cause:
            causes.append(str(cause))


def _of_model(
    job: Job,
    board: Board,
    interface: Interface,
    references: Iterable[Reference],
    causes: list[str],
    real: Sequence[Arrays],
    state: Arrays,
) -> Plan:
    """`state` is what the references of the earlier entries have left, and this one's writes to it in turn."""
    from ..verify.reference import engines

    request = job.request
    assert request.onnx is not None
    tolerances = request.tolerances([spec.name for spec in interface.outputs])

    def announce(title: str) -> None:
        if board.has(Topic.CALL_FORMS):  # until then the compile's progress is shown
            variants.report(job, f"reference on {title}")

    for reference in references:
        try:
            planner = plans.ModelPlanner(reference, interface, tolerances, announce)
            plan = planner.plan(real)
            planner.follow_other_entries(state)
            uses_winograd = job.tools.backend == BackendName.CPU and board.wait_for(Topic.USES_WINOGRAD)
            plan.half_blank = planner.half_blank() if uses_winograd else []
            break
        except engines.Unavailable as cause:
            causes.append(str(cause))
    else:
        plan = Plan(None, why_no_reference=", and ".join(causes))
    if causes and (plan.reference or request.known_good):
        stand_in = plan.reference or "known-good outputs"
        events.send(note=f"{request.onnx.name}: {causes[0]}, so it is checked against {stand_in}.")
    if plan.unreached and plan.cases and not (real or request.known_good):
        raise Error(
            f"at an end of its ranges {plan.unreached[0]}, {plan.why_empty}, so that size cannot be checked. "
            "Narrow the range in `shapes`, or give real inputs with inputs='FILE.npz'."
        )
    if plan.reference and not plan.cases and not request.known_good:
        raise Error(
            f"on seeded inputs {plan.why_empty}, so nothing can be checked. Give real ones with inputs='FILE.npz'."
        )
    return plan
