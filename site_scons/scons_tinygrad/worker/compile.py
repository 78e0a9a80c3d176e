"""The compile phase: from the source to the artifact, and a manifest that is not yet verified."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..adapter import launches, machine_code
from ..backends.tinygrad.tracing import Traced
from ..formats.manifest import Device, Interface, Kind, Piece
from ..host import cores
from ..job import Job
from ..program import Program
from ..runtime import native
from . import cpu_program, events, packing, recording, source
from .session import Session
from .source import Description

if TYPE_CHECKING:
    from ..compiler.ir.graph import Graph

REPORT_FORMAT = 1


def run(job: Job) -> None:
    request, setup, session = job.request, job.setup, Session(job)
    if session.missing:
        events.send(
            note=f"{setup.tinygrad} lacks the internals for {', and for '.join(session.missing)}; building without."
        )
    with source.suggesting_cuts(job):
        if setup.beam:
            _search(job, session)
            return
        model, program, traced = (_from_the_kernels_phase if job.has_own_cpu_kernels else _from_source)(job, session)
    stats = recording.stats_of(program, (session.cache, session.own_cache), is_ours=session.optimizes)
    _note_stale_tuning(job, session, program)
    recording.check_budget(job, stats)
    if setup.profile.compile_only:
        job.output.write_text(
            json.dumps({"format": REPORT_FORMAT, "target": setup.flags["DEV"], **stats}, indent=1) + "\n"
        )
        return
    manifest = recording.manifest_of(job, model, program, session.target(), stats)
    if request.kind is Kind.THNEED:
        from ..package import thneed

        thneed.write(job.output, program)
        piece = Piece.of(job.output)
    else:
        del program  # the pickle has its own copy of the weights
        packing.write(job, session, traced, model)
        piece = Piece(job.output.name, job.output.stat().st_size, "")  # it is hashed while it is verified
    replace(manifest, file=piece, runtime=native.VERSION if job.has_own_cpu_kernels else None).write(job.output)


def _from_the_kernels_phase(job: Job, session: Session) -> tuple[Description, Program, Traced]:
    from ..package import jit

    program, model, code, twin, session.own_cache = cpu_program.take(job)
    if twin:
        session.twins[code] = None, None, machine_code.program(native.KERNEL_NAME, twin)
    return model, program, jit.traced(program, code, by_keyword=job.request.by_keyword)


def _from_source(job: Job, session: Session) -> tuple[Description, Program, Traced]:
    graph, model = source.optimised(job)
    if session.may_optimize and session.device == Device.AMD:
        from . import amd

        if session.optimizes or amd.has_won(graph, job, session):
            session.optimizes = True
            return model, *amd.compile_graph(graph, model.interface, job, session)
    elif session.optimizes:
        from . import cuda

        program = cuda.program_of(graph, model.interface, session)
        del graph  # the program has its own copy of most weights
        return model, program, cuda.traced(program, job, session)
    return model, *_with_tinygrads(graph, model.interface, job, session)


def _search(job: Job, session: Session) -> None:
    """On AMD it starts with tinygrad's kernels, which ours then have to beat. Ours for a CPU have nothing to tune."""
    if job.has_own_cpu_kernels:
        return
    graph, model = source.optimised(job)
    if session.optimizes and session.device == Device.CUDA:
        from . import cuda

        cuda.tune(graph, model.interface, job, session)
        return
    program, traced = _with_tinygrads(graph, model.interface, job, session)
    recording.stats_of(program, (session.cache, session.own_cache), is_ours=False)
    tuned = _tune(job, session, launches.of(traced.jit, list(traced.arguments.values())))
    if session.may_optimize and session.device == Device.AMD:
        from . import amd

        amd.tune(graph, model.interface, job, session, tuned)


def _with_tinygrads(graph: Graph, interface: Interface, job: Job, session: Session) -> tuple[Program, Traced]:
    from ..backends import tinygrad

    target = tinygrad.Target(
        session.device,
        stores_halves=session.device != Device.CL or session.profile.images,
        takes_offsets=job.request.kind is not Kind.THNEED,
        tuning_id=session.lowering.id_of,
    )
    return tinygrad.compile_graph(graph, interface, target, by_keyword=job.request.by_keyword)


def _note_stale_tuning(job: Job, session: Session, program: Program) -> None:
    unused = {"beam", "optimize"}
    if session.device == Device.AMD:  # whose record is for both kinds of kernel
        unused |= {"opts"} if session.optimizes else {"tile"}
    tuned = {name for name, entry in session.lowering.tuning.items() if entry.keys() - unused}
    if stale := tuned - {*session.lowering.originals, *(launch.tuning_id for launch in program.launches)}:
        events.send(
            note=f"{job.request.name} no longer has {len(stale)} of its {len(tuned)} tuned kernels. Tune it again."
        )


def _tune(job: Job, session: Session, calls: list[launches.Launch]) -> list[launches.Launch]:
    """Returns the calls, tuned. Each result is sent as it is found, so that an interrupted search can go on later."""
    from ..adapter import search

    kernels: dict[str, Any] = {name: {} for name in session.lowering.originals}
    record = session.lowering.tuning if session.device == Device.AMD else {}
    kept: dict[str, Any] = {name: {} for name, entry in record.items() if entry.keys() & {"tile", "optimize"}}
    fastest: dict[str | None, launches.Launch] = {}
    with cores.borrow(job.lock_folder, cores.count()) as spare:
        found = search.best_options(session.lowering, calls, job.setup.beam, spare + 1)
        for done, (name, entry, launch) in enumerate(found):
            kernels[name], fastest[name] = entry, launch
            events.progress(done + 1, len(kernels))
            events.send(tuning={"target": session.tuning_target, "kernels": kernels | kept})
    return [fastest.get(session.lowering.id_of(call.program), call) for call in calls if call.program is not None]
