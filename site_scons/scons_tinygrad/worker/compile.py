"""The compile phase: trace, then write the artifact and a manifest that is not yet verified."""

import dataclasses
import json
import pickle
from typing import Any

from ..adapter import devices, launches, machine_code, pickling
from ..errors import Error
from ..formats.files import sha256_file
from ..formats.manifest import Manifest, Piece
from ..host import cores
from ..job import Job
from ..verify.plan import Interface
from ..verify.precision import halves_on
from . import events, handover
from .cpu.clang import source_of
from .session import Session
from .traced import Traced

TWINS_FILE = "twins"
REPORT_FORMAT = 1


def run(job: Job) -> None:
    request, setup, session = job.request, job.setup, Session(job)
    if session.missing:
        events.send(
            note=f"{setup.tinygrad} lacks the internals for {', and for '.join(session.missing)}; building without."
        )
    traced = _trace(job, session)
    calls = launches.of(traced.jit, list(traced.arguments.values()))
    kernels, stats = _describe(calls, traced, session)
    events.send(kernel_hits=session.cache.hits, kernel_misses=session.cache.misses, stats=stats)
    if setup.beam:
        _tune(job, session, calls)
        return
    for name, limit in request.budget.items():
        if stats[name] > limit:
            raise Error(f"{name} is {stats[name]}, over its budget of {limit}. Shrink the model, or raise the budget.")
    if setup.profile.compile_only:
        job.output.write_text(
            json.dumps({"format": REPORT_FORMAT, "target": setup.flags["DEV"], **stats}, indent=1) + "\n"
        )
        return
    _write(job, session, traced, calls)
    Manifest(
        kind=request.kind,
        name=request.name,
        key=job.key,
        profile="",
        flags=setup.flags,
        target=session.target(),
        tinygrad=setup.tinygrad,
        compiler=setup.compiler,
        inputs=traced.inputs,
        outputs=traced.outputs,
        file=Piece(job.output.name, job.output.stat().st_size, sha256_file(job.output)),
        source=job.source,
        checkpoint=traced.checkpoint,
        slices={name: [part.start, part.stop, part.step] for name, part in traced.slices.items()},
        state=traced.state,
        warp=dataclasses.asdict(request.warp) if request.warp else None,
        stats=stats,
        kernels=tuple(kernels),
    ).write(job.output)


def _trace(job: Job, session: Session) -> Traced:
    if job.request.warp:
        from . import warp

        handover.give_interface(job, Interface(*job.request.warp.tensors(session.device)))
        return warp.trace(job.request.warp, session)
    from . import model

    graph, traced = model.read(job, session.device)
    job.request.tolerances([spec.name for spec in traced.outputs])  # a wrong name is refused before the long part
    handover.give_interface(job, Interface(traced.inputs, traced.outputs, traced.state))
    return model.trace(graph, traced, session, halves_on(session.device, job.setup.flags))


def _tune(job: Job, session: Session, calls: list[launches.Launch]) -> None:
    """Each kernel's result is sent as it is found, so that an interrupted search can go on later."""
    from ..adapter import search

    kernels: dict[str, Any] = {name: {} for name in session.lowering.originals}
    with cores.borrow(job.lock_folder, cores.count()) as spare:
        for done, (name, entry) in enumerate(search.best_options(session.lowering, calls, job.setup.beam, spare + 1)):
            kernels[name] = entry
            events.progress(done + 1, len(kernels))
            events.send(tuning={"target": session.tuning_target, "kernels": kernels})


def _write(job: Job, session: Session, traced: Traced, calls: list[launches.Launch]) -> None:
    if job.request.kind == "thneed":
        from . import thneed

        thneed.write(job.output, traced, calls)
        return
    if session.checks_on_host:
        (job.scratch / TWINS_FILE).write_bytes(pickle.dumps(session.twins))
    if session.device == "QCOM" and session.profile.cross:
        source = source_of("cache_flush.c")
        code = dataclasses.replace(session.host_clang, arch="arm64,generic").compile_all([source])[source]
        traced.jit.extras = {"cache_flush": machine_code.program("cache_flush", code)}
    # Each artifact numbers its buffers from a place of its own, far from any that a process counts up to.
    first_number = (int(job.key[:9], 16) + 1 << 24) + (1 << 60)
    pickling.dump(traced.jit, job.output, first_number, opens_cpu=session.device in devices.NEEDS_CPU)


def _describe(
    calls: list[launches.Launch], traced: Traced, session: Session
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    ours = getattr(traced.jit, "extras", {}).get("steps", {})
    programs = [call for call in calls if call.program is not None]
    kernels = [{"name": call.name, "id": session.lowering.id_of(call.program)} for call in programs]
    buffers = {id(buffer.base): buffer.base for call in calls for buffer in call.buffers}
    return kernels, {
        "kernels": sum(len(ours.get(call.name, [call])) for call in programs),
        "c_kernels": sum(map(len, ours.values())),
        "image_reads": sum(call.image_reads for call in programs),
        "memory_bytes": sum(buffer.nbytes for buffer in buffers.values()),
        "flops": sum(call.flops for call in programs),
    }
