"""Runs an artifact of the CUDA back end: its pickle gives the kernels and the memory, and a step is one graph."""

import hashlib
from typing import Any

import numpy as np

from ...adapter import capture, cuda_jit, launches, tensors
from ...formats.manifest import CHECKS, LENGTHS, Device, Manifest, TensorSpec, first_runs
from ...formats.warp import Warp
from ..engine import Engine, KernelTime
from . import EXTRAS_KEY, arrays, uploads
from .context import Turn
from .driver import cuda
from .graph import Function, Graph, Node, seconds_of

_ALIGNMENT = 16  # that kernels count on


class CudaEngine(Engine):
    driver: str | None = Device.CUDA
    reads_in_place = True

    def __init__(self, jit: Any, manifest: Manifest, threads: int) -> None:
        self.jit, self.turn, interface = jit, Turn(cuda_jit.context()), manifest.interface.without_empty()
        specs, self._outputs = ({spec.name: spec for spec in side} for side in (interface.inputs, interface.outputs))
        self._own = {
            name: tensors.empty(specs[name].shape, specs[name].dtype, specs[name].device)
            for name in capture.input_order(jit, list(specs))
        }
        self._launches = launches.of(jit, list(self._own.values()))
        self._results, self._kernels = dict(zip(self._outputs, capture.results(jit))), manifest.kernels
        with self.turn:
            self._find_addresses()
            self._build_graph(jit.extras[EXTRAS_KEY])
            cuda_jit.settle()
        self._sizes = {name: _bytes_of(spec) for name, spec in specs.items()}
        warp = Warp.from_record(manifest.warp) if manifest.warp else None
        self._uploads = uploads.Uploads(specs, self._homes, warp, threads)
        self._pointed_at, self._bound, self._given = dict(self._homes), dict[str, int](), dict[str, np.ndarray]()
        self._held: dict[str, Any] = {}  # the caller's arrays, which the GPU may still be reading
        self._downloads: dict[str, tuple[np.ndarray, int]] = {}
        self._is_downloaded = False

    def _find_addresses(self) -> None:
        """The pickle copies an input from the host to a buffer of its own, which we fill ourselves."""
        copies = {id(launch.buffers[1]): launch.buffers[0] for launch in self._launches if launch.program is None}
        buffers = {name: tensor.uop.base.buffer for name, tensor in self._own.items()}
        self._homes = {name: cuda_jit.address_of(copies.get(id(own), own)) for name, own in buffers.items()}
        self._written = {name: cuda_jit.address_of(tensors.buffer_of(tensor)) for name, tensor in self._results.items()}
        self._overwritten = [(start, start + _bytes_of(self._outputs[name])) for name, start in self._written.items()]
        for name, spec in self._outputs.items():
            arrays.offer(self._results[name], self._written[name], spec.shape, spec.dtype)
        self._launches = [launch for launch in self._launches if launch.program is not None]

    def _build_graph(self, extras: dict[str, Any]) -> None:
        functions: dict[bytes, Function] = {}
        self._nodes, self._overlaps = [], extras["overlaps"]
        for launch in self._launches:
            if (ptx := cuda_jit.code_of(launch.program)) not in functions:
                functions[ptx] = Function(launch.name, ptx, extras["machine_code"].get(hashlib.sha256(ptx).hexdigest()))
            assert launch.local_size is not None
            addresses = list(map(cuda_jit.address_of, launch.buffers))
            self._nodes.append(Node(functions[ptx], launch.global_size[0], launch.local_size[0], addresses))
        self._graph = Graph(self._nodes, overlaps=self._overlaps)
        self._uses: dict[str, list[tuple[int, int]]] = {name: [] for name in self._homes}
        names = {address: name for name, address in self._homes.items()}
        for number, node in enumerate(self._nodes):
            for place, address in enumerate(node.addresses):
                if address in names:
                    self._uses[names[address]].append((number, place))

    def new_buffer(self, spec: TensorSpec) -> np.ndarray:
        return uploads.lend(spec)

    def put(self, name: str, array: np.ndarray, *, keep: bool = False) -> None:
        if keep:
            self._uploads.send({name: array})
        else:
            self._given[name] = array

    def bind(self, name: str, tensor: Any) -> None:
        is_foreign = isinstance(tensor, arrays.GpuArray)
        address = tensor.address if is_foreign else cuda_jit.address_of(tensors.buffer_of(tensor))
        self._held[name], end = tensor, address + self._sizes[name]
        if address % _ALIGNMENT or any(first < end and address < last for first, last in self._overwritten):
            cuda.cuMemcpyDtoDAsync_v2(self._homes[name], address, self._sizes[name], None)
        else:
            self._bound[name] = address

    def enqueue(self) -> None:
        given, addresses = self._given, self._homes | self._bound
        self._given, self._bound, self._is_downloaded = {}, {}, False
        if given:
            self._uploads.send(given)
        if addresses != self._pointed_at:
            for name in (name for name, address in addresses.items() if address != self._pointed_at[name]):
                for node, place in self._uses[name]:
                    self._graph.point(node, place, addresses[name])
            self._pointed_at = addresses
        self._graph.launch()

    def wait(self) -> None:
        self._uploads.wait()

    def get(self, name: str) -> np.ndarray:
        """The first call after a run fetches all the outputs, unless it asks for what decides whether any is wanted."""
        if not self._downloads:
            stages = {output: uploads.pinned_like(spec) for output, spec in self._outputs.items()}
            self._downloads = {output: (stage, stage.ctypes.data) for output, stage in stages.items()}
        if not self._is_downloaded:
            wanted = [name] if name in (CHECKS, LENGTHS) else self._downloads
            for output in wanted:
                stage, address = self._downloads[output]
                cuda.cuMemcpyDtoHAsync_v2(address, self._written[output], stage.nbytes, None)
            self.wait()
            self._is_downloaded = wanted is self._downloads
        return self._downloads[name][0].copy()

    def tensor(self, name: str) -> Any:
        return self._results[name]

    def start_of(self, name: str, part: tuple[slice, ...]) -> Any:
        start, spec = super().start_of(name, part), self._outputs[name]
        strides = np.empty(spec.shape, spec.dtype).strides
        arrays.offer(start, self._written[name], start.shape, spec.dtype, strides)
        return start

    def feed(self, input_name: str, output_name: str) -> None:
        cuda.cuMemcpyDtoDAsync_v2(self._homes[input_name], self._written[output_name], self._sizes[input_name], None)

    def kernel_times(self) -> list[KernelTime]:
        with self.turn:
            return [
                KernelTime(
                    item.name, item.work_items, item.local_size, seconds_of(node, overlaps=self._overlaps), item.flops
                )
                for item, node in first_runs(self._kernels, list(zip(self._launches, self._nodes)))
            ]


def _bytes_of(spec: TensorSpec) -> int:
    return spec.size * np.dtype(spec.dtype).itemsize
