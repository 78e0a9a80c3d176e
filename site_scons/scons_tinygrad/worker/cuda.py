"""Compiles a graph with the CUDA back end, and tunes its tiles."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..adapter import cuda_jit, tensors
from ..adapter.emulation import Emulation
from ..compiler.backends import cuda
from ..compiler.backends.cuda.compilers import Compilers, emulations
from ..compiler.backends.cuda.gpu import Choice, Gpu, usual_size
from ..compiler.emit import cuda as emit
from ..compiler.ir.graph import Graph
from ..compiler.program import Launch, Program
from ..compiler.tracing import Traced
from ..formats.manifest import Device, Interface, Kind
from ..job import Job
from ..runtime.cuda import driver
from ..runtime.cuda.graph import Function, Node, seconds_of
from . import events
from .session import Session, generation_of

CANDIDATES_PER_WIDTH = 4
_TUNING_SECONDS = 50
_WORTHWHILE = 0.97  # of the time so far. Less may be the clock's noise


def _gpu(session: Session) -> Gpu:
    def as_tuned(kernel_id: str, _: Sequence[Choice]) -> Choice:
        return tuple(session.lowering.tuning.get(kernel_id, {}).get("tile", ()))

    profile, generation = session.profile, generation_of(session.arch)
    count = profile.multiprocessors or (usual_size(generation) if profile.cross else driver.multiprocessors())
    return Gpu(generation, count, as_tuned)


def _code(
    launches: Sequence[Launch], job: Job, gpu: Gpu, session: Session
) -> tuple[dict[str, bytes], dict[bytes, bytes]]:
    compilers = Compilers(job.setup.clang, gpu, session.workshop)
    ptx = compilers.ptx(launch.source or "" for launch in launches)
    return ptx, compilers.machine_code(job.setup.ptxas, ptx.values()) if job.setup.ptxas else {}


def compile_graph(graph: Graph, interface: Interface, job: Job, session: Session) -> tuple[Program, Traced]:
    gpu = _gpu(session)
    program = cuda.compile_graph(graph, interface, gpu)
    ptx, machine_code = _code(program.launches, job, gpu, session)
    if session.checks_on_host:
        session.twins |= {ptx[source]: Emulation(code) for source, code in emulations(ptx, session.host_clang).items()}
    by_keyword = job.request.kind is not Kind.WARP
    return program, emit.assembled(program, ptx, machine_code, overlaps=gpu.overlaps, by_keyword=by_keyword)


def tune(graph: Graph, interface: Interface, job: Job, session: Session) -> None:
    """In each round every kernel tries its next candidate, so a search that is cut short has tried the likeliest."""
    gpu, width, deadline = _gpu(session), job.setup.beam, time.monotonic() + _TUNING_SECONDS
    done = {name for name, entry in session.lowering.tuning.items() if entry.get("beam", 0) >= width}
    kernels: dict[str, Any] = {}
    best: dict[str, float] = {}
    for rank in range(CANDIDATES_PER_WIDTH * width):
        for name, tile, seconds in _timed_round(graph, interface, job, session, gpu, rank, done, kernels):
            if seconds < _WORTHWHILE * best.get(name, np.inf):
                best[name], kernels[name] = seconds, {"tile": list(tile)}
        events.progress(rank + 1, CANDIDATES_PER_WIDTH * width)
        if time.monotonic() > deadline:
            break
    reached = {"beam": (rank + 1) // CANDIDATES_PER_WIDTH}
    found = {name: entry and entry | reached for name, entry in kernels.items()}
    events.send(tuning={"target": session.tuning_target, "kernels": found})


def _timed_round(
    graph: Graph,
    interface: Interface,
    job: Job,
    session: Session,
    gpu: Gpu,
    rank: int,
    done: set[str],
    kernels: dict[str, Any],
) -> Iterator[tuple[str, Choice, float]]:
    tried: dict[str, Choice] = {}

    def of_this_rank(kernel_id: str, candidates: Sequence[Choice]) -> Choice | None:
        kernels.setdefault(kernel_id, {})
        if kernel_id in done or rank >= len(candidates):
            return None
        return tried.setdefault(kernel_id, candidates[rank])

    program = cuda.compile_graph(graph, interface, replace(gpu, prefers=of_this_rank))
    launches = {launch.tuning_id: launch for launch in reversed(program.launches) if launch.tuning_id in tried}
    ptx, machine_code = _code(list(launches.values()), job, gpu, session)
    memory = {buffer: tensors.from_numpy(np.zeros(buffer.size, np.uint8), Device.CUDA) for buffer in program.buffers}
    starts = {buffer: cuda_jit.address_of(tensors.buffer_of(tensor)) for buffer, tensor in memory.items()}
    for name, tile in tried.items():
        launch = launches[name]
        text = ptx[launch.source or ""]
        addresses = [starts[place.buffer] + place.offset for place in launch.operands]
        node = Node(Function(launch.name, text, machine_code.get(text)), launch.grid[0], launch.threads, addresses)
        seconds = seconds_of(node, overlaps=gpu.overlaps)
        print(f"{name} {tile}: {seconds * 1e6:.2f} us")
        yield name, tile, seconds
    cuda_jit.settle()
