"""Kernels that run one after another at a single call of the driver."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import c_uint, c_void_p
from dataclasses import dataclass

import numpy as np

from ...errors import Error
from .driver import cuda, release_with, result_of

# A CUgraphEdgeData: from the port at which a kernel lets the next one start, and of the type that may wait for it.
_OVERLAPPING_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class Function:
    def __init__(self, name: str, ptx: bytes, machine_code: bytes | None) -> None:
        try:
            module = result_of(cuda.cuModuleLoadData, machine_code or ptx)
        except Error:  # a driver that is older than the assembler refuses its code, and compiles the PTX
            module = result_of(cuda.cuModuleLoadData, ptx)
        release_with(self, "cuModuleUnload", module)
        self.handle = result_of(cuda.cuModuleGetFunction, module, name.encode())


@dataclass(frozen=True)
class Node:
    function: Function
    blocks: int
    threads: int
    addresses: Sequence[int]


class _Parameters(ctypes.Structure):
    _fields_ = (
        *(("function", c_void_p), ("blocks", c_uint * 3), ("threads", c_uint * 3)),
        *(("shared_bytes", c_uint), ("arguments", c_void_p), ("extra", c_void_p)),
    )


class Graph:
    def __init__(self, nodes: Sequence[Node], *, overlaps: bool) -> None:
        """`overlaps` says that each kernel waits for the last by itself, and so may be started early."""
        self._nodes, graph = nodes, result_of(cuda.cuGraphCreate, 0)
        release_with(self, "cuGraphDestroy", graph)
        self._addresses = [np.array(node.addresses, np.uint64) for node in nodes]
        self._arguments = [own.ctypes.data + 8 * np.arange(len(own), dtype=np.uint64) for own in self._addresses]
        self._parameters = [
            _Parameters(node.function.handle, (node.blocks, 1, 1), (node.threads, 1, 1), 0, arguments.ctypes.data)
            for node, arguments in zip(nodes, self._arguments)
        ]
        self._handles = [
            result_of(cuda.cuGraphAddKernelNode, graph, None, 0, ctypes.byref(own)) for own in self._parameters
        ]
        if edges := len(nodes) - 1:
            earlier, later = ((c_void_p * edges)(*ends) for ends in (self._handles[:-1], self._handles[1:]))
            if overlaps and hasattr(cuda, "cuGraphAddDependencies_v2"):  # since CUDA 12.3
                cuda.cuGraphAddDependencies_v2(graph, earlier, later, _OVERLAPPING_EDGE * edges, edges)
            else:
                cuda.cuGraphAddDependencies(graph, earlier, later, edges)
        self._ready = result_of(cuda.cuGraphInstantiateWithFlags, graph, 0)
        release_with(self, "cuGraphExecDestroy", self._ready)

    def point(self, node: int, place: int, address: int) -> None:
        """Changes one argument for the launches to come."""
        self._addresses[node][place] = address
        cuda.cuGraphExecKernelNodeSetParams(self._ready, self._handles[node], ctypes.byref(self._parameters[node]))

    def launch(self) -> None:
        cuda.cuGraphLaunch(self._ready, None)


def seconds_of(node: Node, *, overlaps: bool) -> float:
    """By the GPU's clock, in a row of its like. One alone is shorter than the clock can tell."""
    repeats, tries = 16, 3
    graph, events = (
        Graph([node] * repeats, overlaps=overlaps),
        [result_of(cuda.cuEventCreate, 0) for _ in range(tries + 1)],
    )
    for event in events:
        release_with(graph, "cuEventDestroy_v2", event)
        graph.launch()
        cuda.cuEventRecord(event, None)
    cuda.cuStreamSynchronize(None)
    spans = (result_of(cuda.cuEventElapsedTime, *pair, kind=ctypes.c_float) for pair in itertools.pairwise(events))
    return min(spans) / 1e3 / repeats
