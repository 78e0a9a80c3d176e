"""Runs a Program on an NVIDIA GPU. All work goes to the default stream, as tinygrad's and PyTorch's does."""

import contextlib
import functools
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...adapter import cuda_sharing
from ...errors import Error
from ...formats.artifact import Device
from ...formats.manifest import LENGTHS, Manifest, TensorSpec
from ...formats.ports import Placed, placed_variants
from ...formats.warp import Warp
from .. import locking
from ..binding import CARRIES_STATE, LEAVES_QUEUED, READS_IN_PLACE, STOPS_AT_CHECKS, Instance, ProgramFile
from ..program_engine import ProgramEngine, host_array_of
from ..tensor_bridge import bridge
from . import arrays, driver, uploads
from .context import InContext
from .driver import cuda, result_of

_CUDA = str(Device.CUDA)
_ALIGNMENT = 16  # of an operand, as in runtime/c/cuda.c


class _Tinygrads(NamedTuple):
    """How tinygrad uses the GPU."""

    context: int | None
    uses_default_stream: bool


@functools.cache
def _tinygrads() -> _Tinygrads:
    """Opens its device, in the primary context if it can be made to."""
    with cuda_sharing.in_the_primary_context():
        device = bridge().open(_CUDA)
    device.synchronize()  # which makes its context the current one
    return _Tinygrads(result_of(cuda.cuCtxGetCurrent), cuda_sharing.uses_only_the_default_stream(device))


def _context_for_models() -> int:
    """A program that has imported tinygrad may give us its Tensors. PyTorch and CuPy use the primary context."""
    driver.arch()
    with locking.TINYGRAD, contextlib.suppress(Exception):  # a tinygrad that fails here still leaves the model to run
        if "tinygrad" in sys.modules and (theirs := _tinygrads().context):
            return theirs
    return result_of(cuda.cuDevicePrimaryCtxRetain, 0)


def engines_for(file: ProgramFile, whole: Manifest, threads: int) -> "list[CudaEngine]":
    lock = InContext(context := _context_for_models())
    with lock:
        instance = Instance(file, 1, Error)
    return [CudaEngine(instance, variant, lock, context, threads) for variant in placed_variants(whole)]


class CudaEngine(ProgramEngine):
    driver: str | None = Device.CUDA
    reads_gpu_arrays = True

    def __init__(self, instance: Instance, variant: Placed, lock: InContext, context: int, threads: int) -> None:
        super().__init__(instance, variant, lock)
        self._context, manifest = context, variant.manifest
        self._addresses = {name: self.instance.memory(port) for name, port in self._output_ports.items()}
        warp = Warp.from_record(manifest.warp) if manifest.warp else None
        self._uploads = uploads.Uploads(self.instance, self._inputs, self._input_ports, warp, threads)
        self._held: dict[str, Any] = {}  # the caller's arrays, which the GPU may still be reading
        self._downloads: dict[str, tuple[np.ndarray, int]] = {}
        self._part_stages: dict[str, np.ndarray] = {}  # of the outputs whose shapes vary
        self._is_downloaded = False

    def new_buffer(self, spec: TensorSpec) -> np.ndarray:
        return uploads.lend(spec)

    def taken(self, spec: TensorSpec, tensor: Any) -> Any:
        shape, dtype, device = bridge().describe(tensor)
        is_ours_to_read = device == _CUDA and dtype == spec.dtype and spec.index_limit is None
        if not (is_ours_to_read and _tinygrads().context == self._context):
            return host_array_of(tensor)
        if (address := bridge().address_of(tensor)) is None:
            address = bridge().address_of(tensor := tensor.contiguous())
        if address is None:
            return host_array_of(tensor)
        if not _tinygrads().uses_default_stream:
            bridge().synchronize(_CUDA)
        return arrays.GpuArray(tensor, address, shape, np.dtype(dtype))

    def state_at_risk(self, name: str, given: Any) -> np.ndarray | None:
        """The runtime copies in what is on the host, is not aligned, or lies in one of its results."""
        is_read_in_place = isinstance(given, arrays.GpuArray) and given.address % _ALIGNMENT == 0 and not self._tensors
        return None if is_read_in_place else super().state_at_risk(name, given)

    def step(self, inputs: Mapping[str, Any], *, stops_at_checks: bool) -> None:
        on_the_host, lent = {}, {}
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                on_the_host[name] = value
            else:
                self._held[name], lent[self._input_ports[name]] = value, value.address
        if self._tensors and not _tinygrads().uses_default_stream:
            bridge().synchronize(_CUDA)  # it may still be reading the last results
        if on_the_host:
            self._uploads.send(on_the_host)
        self._is_downloaded = False
        self._run(lent, CARRIES_STATE | READS_IN_PLACE | LEAVES_QUEUED | STOPS_AT_CHECKS * stops_at_checks)

    def get(self, name: str) -> np.ndarray:
        """The first call after a step fetches all its results, unless it asks only for their lengths."""
        if name in (hidden := self._interface.variant.hidden):
            return self.instance.read(self._addresses[name], self._outputs[name].shape, self._outputs[name].dtype)
        if not self._downloads:
            fixed = (spec for own, spec in self._outputs.items() if own not in hidden and not spec.varying)
            stages = {spec.name: uploads.pinned_like(spec) for spec in fixed}
            self._downloads = {output: (stage, stage.ctypes.data) for output, stage in stages.items()}
        if not self._is_downloaded:
            wanted = [name] if name == LENGTHS else self._downloads
            for output in wanted:
                stage, address = self._downloads[output]
                cuda.cuMemcpyDtoHAsync_v2(address, self._addresses[output], stage.nbytes, None)
            self._uploads.wait()
            self._is_downloaded = wanted is self._downloads
        return self._downloads[name][0].copy()

    def put_part(self, name: str, value: Any) -> None:
        if not isinstance(value, np.ndarray):
            self._held[name] = value
            self.instance.queue_part(self._input_ports[name], value.shape, value.address, is_written=True)
        elif name in self._interface.state_inputs:  # which is seldom given, and too large to keep pinned memory for
            dense = np.ascontiguousarray(value)
            self.instance.queue_part(self._input_ports[name], dense.shape, dense.ctypes.data, is_written=True)
            self._uploads.wait()
        else:
            self._uploads.send_part(name, value)

    def get_parts(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        found = {}
        for name, shape in shapes.items():
            if name in self._interface.variant.hidden:
                found[name] = np.empty(shape, self._outputs[name].dtype)
            else:
                if name not in self._part_stages:
                    self._part_stages[name] = uploads.pinned_like(self._outputs[name]).reshape(-1)
                found[name] = self._part_stages[name][: math.prod(shape)].reshape(shape)
            self.instance.queue_part(self._output_ports[name], shape, found[name].ctypes.data, is_written=False)
        self._uploads.wait()
        return {name: array.copy() for name, array in found.items()}

    def tensor(self, name: str, part: tuple[slice, ...] = ()) -> Any:
        spec, address, theirs = self._outputs[name], self._addresses[name], _tinygrads()
        if theirs.context != self._context:  # whose kernels cannot reach our memory
            cuda.cuCtxSetCurrent(self._context)
            tensor = bridge().from_numpy(self.get(name)[part], _CUDA)
            cuda.cuCtxSetCurrent(self._context)
        else:
            if name not in self._tensors:
                self._tensors[name] = bridge().over(address, spec.shape, spec.dtype, _CUDA, self.instance)
                arrays.offer(self._tensors[name], address, spec.shape, spec.dtype)
            if not theirs.uses_default_stream:
                self._uploads.wait()
            if not part:
                return self._tensors[name]
            tensor = self._tensors[name][part]
        arrays.offer(tensor, address, tensor.shape, spec.dtype, np.empty(spec.shape, spec.dtype).strides)
        return tensor
