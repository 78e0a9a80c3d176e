"""Compiles a graph for AMD's GPUs with the CUDA back end, and times that against tinygrad's kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..adapter import launches
from ..adapter.emulation import Emulation
from ..backends import gpu as cuda
from ..backends.gpu.compilers import Compilers, emulations
from ..backends.gpu.gpu import Gpu
from ..backends.tinygrad.tracing import Traced
from ..compiler.ir.graph import Graph
from ..formats.files import sha256_json
from ..formats.manifest import Device, Interface
from ..job import Job
from ..package import cuda as emit
from ..program import Launch, Program
from . import events, tile_search
from .session import AMD_SIZES, Session


def _gpu(session: Session, record: Mapping[str, Any]) -> Gpu:
    """The size is not asked of the device, so that a cross-build ships the kernels that were timed."""
    count = session.profile.multiprocessors or AMD_SIZES[session.arch]
    return Gpu(int(session.arch.removeprefix("gfx")[:2]), count, tile_search.as_tuned(record), is_amd=True)


def _assembled(program: Program, gpu: Gpu, job: Job, session: Session) -> Traced:
    sources = (launch.source or "" for launch in program.launches)
    code = Compilers(job.setup.clang, gpu, session.workshop).for_amd(session.arch, sources)
    if session.checks_on_host:
        twins = emulations(code, gpu, session.host_clang)
        session.twins |= {code[source]: Emulation(twin) for source, twin in twins.items()}
    return emit.plain(program, code, Device.AMD, by_keyword=job.request.by_keyword)


def compile_graph(graph: Graph, interface: Interface, job: Job, session: Session) -> tuple[Program, Traced]:
    gpu = _gpu(session, session.lowering.tuning)
    program = cuda.compile_graph(graph, interface, gpu)
    return program, _assembled(program, gpu, job, session)


def _id_of(graph: Graph) -> str:
    """Of the whole model in the tuning record. New weights keep it."""
    steps = [
        [type(value.producer and value.producer.primitive).__name__, value.shape, value.dtype.name]
        for value in graph.computed()
    ]
    return f"model_{sha256_json(steps)[:16]}"


def has_won(graph: Graph, job: Job, session: Session) -> bool:
    """Whether tuning found our kernels faster for this model."""
    winners = {name for name, entry in session.lowering.tuning.items() if entry.get("optimize")}
    if winners and _id_of(graph) not in winners:
        events.send(
            note=f"{job.request.name} has changed since it was tuned, so it gets tinygrad's kernels. Tune it again."
        )
        return False
    return bool(winners)


def tune(graph: Graph, interface: Interface, job: Job, session: Session, rivals: Sequence[launches.Launch]) -> None:
    """`rivals` are tinygrad's kernels for the same graph, tuned."""
    record = session.lowering.tuning
    gpu = _gpu(session, record)

    def timer(program: Program, chosen: Sequence[Launch]) -> list[float]:
        traced = _assembled(replace(program, launches=tuple(chosen)), gpu, job, session)
        return _seconds(launches.of(traced.jit, list(traced.arguments.values())))

    tiles = tile_search.best_tiles(graph, interface, gpu, record, job.setup.beam, timer)
    tuned = _gpu(session, record | {name: entry for name, entry in tiles.items() if entry})
    program = cuda.compile_graph(graph, interface, tuned)
    ours, theirs = sum(timer(program, program.launches)), sum(_seconds(rivals))
    wins = ours < tile_search.WORTHWHILE * theirs
    kernels: dict[str, Any] = {name: {} for name in session.lowering.originals}
    kernels |= tiles | {_id_of(graph): {"optimize": wins}}
    events.send(tuning={"target": session.tuning_target, "kernels": kernels})
    events.send(
        note=f"{job.request.name}: our kernels take {ours * 1e3:.3f} ms and tinygrad's {theirs * 1e3:.3f} ms, "
        f"so the record says to use {'ours' if wins else 'those'}."
    )


def _seconds(calls: Sequence[launches.Launch]) -> list[float]:
    return [call.least_seconds() for call in calls if call.program is not None]
