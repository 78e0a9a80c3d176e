"""The reference phase: work out what the artifact should give, beside the compile and without any of its code."""

from __future__ import annotations

import functools
import itertools
import pickle
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from .. import events
from ..backends.choice import BackendName
from ..cache.kernels import KernelCache
from ..errors import Error
from ..formats import precision
from ..formats.manifest import Interface
from ..formats.model_file import ModelFile
from ..host import cores
from ..job import Job
from ..verify import plan as plans
from ..verify import recorded
from ..verify.plan import Plan
from .board import Board, Topic

_LARGEST_KEPT_PLAN = 128 << 20

if TYPE_CHECKING:
    from ..verify.reference.model import Reference


def run(job: Job, board: Board) -> None:
    kept = job.kept_plan and KernelCache(job.kept_plan.folder, job.kept_plan.key)
    if kept and (data := kept.get("plan")):
        board.post_pickled(Topic.PLAN, data)
        return
    request, causes = job.request, list[str]()
    references = _references(job, board, causes)
    try:
        first = list(itertools.islice(references, 1))
    finally:
        interface = board.wait_for(Topic.INTERFACE)  # of a bad model, the compile says what is wrong
    known_good = []
    if request.known_good:
        pairs = recorded.read_known_good(
            request.known_good, interface.inputs, interface.outputs, job.hashes.get("known_good")
        )
        known_good = plans.known_good_cases(pairs, request.known_good_tolerance)
    plan = (
        plans.of_warp(request.warp, interface)
        if request.warp
        else _of_model(job, board, interface, itertools.chain(first, references), causes)
    )
    board.post_pickled(Topic.PLAN, data := pickle.dumps((plan, known_good), protocol=5))
    if job.kept_plan and kept:
        shutil.rmtree(job.kept_plan.folder, ignore_errors=True)
        if not causes and len(data) <= _LARGEST_KEPT_PLAN:  # what stopped an engine may be mended
            kept.put("plan", data)


def _spare_cores(job: Job, board: Board, wanted: int) -> AbstractContextManager[int]:
    """Until the compile has written its artifact, the free cores are left to it."""
    return cores.borrow(job.lock_folder, wanted if board.has(Topic.CALL_FORM) else 0)


def _references(job: Job, board: Board, causes: list[str]) -> Iterator[Reference]:
    """On each engine that loads the model, best first. Why another does not is added to `causes`."""
    request = job.request
    if not request.onnx:
        return
    from ..verify.reference import engines, model, skeleton

    graph = skeleton.read(ModelFile(request.onnx, job.pins), request.cut)
    halves = precision.halves_on(job.tools.profile.device, job.tools.flags, request.precision)
    # The evaluator is slow, and has faults of its own, so known-good outputs come before it.
    for engine in (engines.ONNXRUNTIME,) if request.known_good else engines.BEST_FIRST:
        try:
            yield model.Reference(graph, halves, engine, functools.partial(_spare_cores, job, board))
        except engines.Unavailable as cause:
            causes.append(str(cause))


def _of_model(job: Job, board: Board, interface: Interface, references: Iterable[Reference], causes: list[str]) -> Plan:
    from ..verify.reference import engines

    request, real = job.request, []
    assert request.onnx is not None
    if request.inputs:
        real = recorded.read_inputs(request.inputs, interface.inputs, interface.state, job.hashes.get("inputs"))
    tolerances = request.tolerances([spec.name for spec in interface.outputs])
    for reference in references:
        try:
            planner = plans.ModelPlanner(reference, interface, tolerances)
            plan = planner.plan(real)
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
    if plan.reference and not plan.cases and not request.known_good:
        raise Error(
            f"on seeded inputs {plan.why_empty}, so nothing can be checked. Give real ones with inputs='FILE.npz'."
        )
    return plan
