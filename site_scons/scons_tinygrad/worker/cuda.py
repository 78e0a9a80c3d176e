"""Compiles a graph with the CUDA back end, and tunes its tiles."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..adapter import cuda_jit, tensors
from ..adapter.emulation import Emulation
from ..backends import gpu as cuda
from ..backends.gpu.compilers import Compilers, emulations
from ..backends.gpu.gpu import Gpu
from ..backends.tinygrad.tracing import Traced
from ..compiler.ir.graph import Graph
from ..formats.manifest import Device, Interface
from ..job import Job
from ..package import cuda as emit
from ..program import Launch, Program
from ..runtime.cuda.graph import Function, Node, seconds_of
from . import events, tile_search
from .session import Session


def _gpu(session: Session) -> Gpu:
    return tile_search.nvidia_gpu(session.profile, session.arch, session.lowering.tuning)


def _code(
    launches: Sequence[Launch], job: Job, gpu: Gpu, session: Session
) -> tuple[dict[str, bytes], dict[bytes, bytes]]:
    compilers = Compilers(job.setup.clang, gpu, session.workshop)
    ptx = compilers.ptx(launch.source or "" for launch in launches)
    return ptx, compilers.machine_code(job.setup.ptxas, ptx.values()) if job.setup.ptxas else {}


def program_of(graph: Graph, interface: Interface, session: Session) -> Program:
    return cuda.compile_graph(graph, interface, _gpu(session))


def traced(program: Program, job: Job, session: Session) -> Traced:
    gpu = _gpu(session)
    ptx, machine_code = _code(program.launches, job, gpu, session)
    if session.checks_on_host:
        twins = emulations(ptx, gpu, session.host_clang)
        session.twins |= {ptx[source]: Emulation(code) for source, code in twins.items()}
    return emit.assembled(program, ptx, machine_code, overlaps=gpu.overlaps, by_keyword=job.request.by_keyword)


def tune(graph: Graph, interface: Interface, job: Job, session: Session) -> None:
    gpu = _gpu(session)

    def timer(program: Program, launches: Sequence[Launch]) -> Iterator[float]:
        ptx, machine_code = _code(launches, job, gpu, session)
        memory = {
            buffer: tensors.from_numpy(np.zeros(buffer.size, np.uint8), Device.CUDA) for buffer in program.buffers
        }
        starts = {buffer: cuda_jit.address_of(tensors.buffer_of(tensor)) for buffer, tensor in memory.items()}
        for launch in launches:
            text = ptx[launch.source or ""]
            addresses = [starts[place.buffer] + place.offset for place in launch.operands]
            node = Node(Function(launch.name, text, machine_code.get(text)), launch.grid[0], launch.threads, addresses)
            yield seconds_of(node, overlaps=gpu.overlaps)
        cuda_jit.settle()

    found = tile_search.best_tiles(graph, interface, gpu, session.lowering.tuning, job.setup.beam, timer)
    events.send(tuning={"target": session.tuning_target, "kernels": found})
