"""Runs a Program through the C runtime that its file holds. This is for a CPU, and cuda/engine.py extends it."""

import ctypes
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import Error
from ..formats.artifact import Device
from ..formats.manifest import Manifest, TensorSpec
from ..formats.ports import Placed, placed_variants
from ..verify.cases import Inside
from . import layer_memory, locking
from .binding import CARRIES_STATE, STOPS_AT_CHECKS, Instance, array_at
from .engine import Engine, KernelTime
from .tensor_bridge import bridge

_WORTH_READING_IN_PLACE = 1 << 16  # bytes of an input
_WORTH_HANDING_OVER = 1 << 18  # bytes of an output, which is then not copied


class ProgramEngine(Engine):
    """What is the same on every device. The engines of an artifact's variants share one instance and its lock."""

    def __init__(self, instance: Instance, variant: Placed, lock: Any) -> None:
        self.instance, self.lock = instance, lock
        self._manifest, self._number, (self._input_ports, self._output_ports, _), self._first_launch = variant
        self._interface = interface = variant.manifest.interface.without_empty()
        self._inputs, self._outputs = ({s.name: s for s in side} for side in (interface.inputs, interface.outputs))
        self._tensors: dict[str, Any] = {}
        self._given = instance.new_pointers()

    def _run(self, lent: Mapping[int, int], options: int) -> None:
        """`lent` has the addresses, by port, that this step uses in place of the runtime's own memory."""
        instance = self.instance
        try:
            for port, address in lent.items():
                self._given[port] = address
            status = instance.step(self._number, self._given, options)
        finally:
            for port in lent:
                self._given[port] = None
        if status:
            instance.check(status)

    def state_at_risk(self, name: str, given: Any) -> np.ndarray | None:
        return self.whole_state(name)

    def whole_state(self, name: str) -> np.ndarray:
        spec = self._inputs[name]
        return self.instance.read(self.instance.memory(self._input_ports[name]), spec.shape, spec.dtype)

    def put(self, name: str, value: Any) -> None:
        self.instance.write(self.instance.memory(self._input_ports[name]), np.asarray(value, self._inputs[name].dtype))

    def prepare_tensors(self) -> None:
        try:
            bridge()
        except ModuleNotFoundError as error:
            raise Error(f"Tensors need {error.name}. Install it, or call the model itself for numpy arrays.") from None

    def reset(self) -> None:
        self.instance.check(self.instance.reset())

    def kernel_times(self) -> list[KernelTime]:
        """A CPU runs them on one thread."""
        instance, times, seconds = self.instance, [], ctypes.c_double()
        with self.lock:
            self._run({}, 0)  # the last step may have used memory that is gone
            for number, kernel in enumerate(self._manifest.kernels, self._first_launch):
                instance.check(instance.time(number, ctypes.byref(seconds)))
                pieces, threads = instance.pieces(number), instance.is_on_a_gpu and instance.block_threads(number)
                whole, block = ((pieces * threads, 1, 1), (threads, 1, 1)) if threads else ((pieces,), None)
                times.append(KernelTime(kernel.name, whole, block, seconds.value, kernel.flops))
        return times

    def inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        instance = self.instance
        if not self._manifest.layers:
            return Inside({})
        with self.lock:
            for name in self._input_ports:
                (self.put_part if self._inputs[name].varying else self.put)(name, inputs[name])
            self._run({}, 0)
            return Inside(
                layer_memory.read_by_launch(
                    self._manifest, self._first_launch, instance.launch, instance.operand, instance.check
                )
            )


class _Results:
    """The arrays that steps write one output to. Memory comes back when the caller has dropped every view of it."""

    def __init__(self, like: np.ndarray) -> None:
        self._like = like
        self._free: deque[tuple[mmap.mmap, int]] = deque(maxlen=2)

    def fresh(self) -> tuple[np.ndarray, int]:
        """Returns an array with its address."""
        memory, address = self._free.pop() if self._free else (mmap.mmap(-1, self._like.nbytes, mmap.MAP_PRIVATE), 0)
        array: np.ndarray = np.ndarray(self._like.shape, self._like.dtype, memory)
        address = address or array.ctypes.data
        weakref.finalize(array, self._free.append, (memory, address)).atexit = False
        return array, address


class CpuEngine(ProgramEngine):
    def __init__(
        self, instance: Instance, variant: Placed, lock: Any, check_weights: Callable[[], None] | None
    ) -> None:
        """`check_weights` raises an Error if the weights, which are mapped, may have changed."""
        super().__init__(instance, variant, lock)
        self.driver, self._check_weights = None, check_weights
        self._input_views, self._output_views = (
            {name: array_at(instance.memory(ports[name]), spec.shape, spec.dtype) for name, spec in specs.items()}
            for specs, ports in ((self._inputs, self._input_ports), (self._outputs, self._output_ports))
        )
        # State is read in place, so that the model's own need not be saved in case the step fails.
        self._read_in_place = {
            name
            for name, view in self._input_views.items()
            if view.nbytes >= _WORTH_READING_IN_PLACE or name in self._interface.state_inputs
        }
        self._large_outputs = {
            name: _Results(view)
            for name, view in self._output_views.items()
            if view.nbytes >= _WORTH_HANDING_OVER and name not in self._interface.variant.hidden
        }
        self._handed_over: dict[str, np.ndarray] = {}

    def taken(self, spec: TensorSpec, tensor: Any) -> Any:
        return host_array_of(tensor)

    def state_at_risk(self, name: str, given: Any) -> np.ndarray | None:
        """The runtime copies in what is not aligned, or lies in one of its results."""
        return None if given.flags.aligned and not self._tensors else super().state_at_risk(name, given)

    def _run(self, lent: Mapping[int, int], options: int) -> None:
        if self._tensors:
            bridge().synchronize(Device.CPU)  # a thread of tinygrad's may still be reading the last results
        super()._run(lent, options)

    def step(self, inputs: Mapping[str, Any], *, stops_at_checks: bool) -> None:
        lent, ordered = {}, []
        for name, array in inputs.items():
            if name in self._read_in_place:
                ordered.append(np.ascontiguousarray(array))
                lent[self._input_ports[name]] = ordered[-1].ctypes.data
            else:
                self._input_views[name][...] = array
        if self._large_outputs:
            self._handed_over.clear()
            for name, results in self._large_outputs.items():
                self._handed_over[name], lent[self._output_ports[name]] = results.fresh()
        if self._check_weights:
            self._check_weights()
        self._run(lent, CARRIES_STATE | STOPS_AT_CHECKS * stops_at_checks)
        if self._check_weights:
            self._check_weights()

    def get(self, name: str) -> np.ndarray:
        return self._handed_over[name] if name in self._handed_over else self._output_views[name].copy()

    def put_part(self, name: str, value: Any) -> None:
        self._input_views[name][tuple(map(slice, value.shape))] = value

    def get_parts(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        return {name: self._part(name, shape) for name, shape in shapes.items()}

    def _part(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        part = self._handed_over.get(name, self._output_views[name])[tuple(map(slice, shape))]
        is_handed_over = name in self._handed_over and part.flags.c_contiguous and part.nbytes >= _WORTH_HANDING_OVER
        return part if is_handed_over else part.copy()

    def prepare_tensors(self) -> None:
        """From now on, steps write every output to its Tensor's memory."""
        super().prepare_tensors()
        bridge().open(Device.CPU)
        self._large_outputs.clear()
        self._handed_over.clear()
        for name, view in self._output_views.items():
            self._tensors[name] = bridge().over(view.ctypes.data, view.shape, view.dtype.name, "CPU", self.instance)

    def tensor(self, name: str, part: tuple[slice, ...] = ()) -> Any:
        return self._tensors[name][part] if part else self._tensors[name]


def engines_for(
    instance: Instance, whole: Manifest, check_weights: Callable[[], None] | None = None
) -> list[CpuEngine]:
    lock = locking.own_lock()
    return [CpuEngine(instance, variant, lock, check_weights) for variant in placed_variants(whole)]


def host_array_of(tensor: Any) -> np.ndarray:
    """Returns a Tensor's values, without a copy if they lie in order in the host's memory."""
    shape, dtype, device = bridge().describe(tensor)
    if device not in (Device.CPU, Device.NPY) or (address := bridge().address_of(tensor)) is None:
        return bridge().to_numpy(tensor)
    if device == Device.CPU:
        bridge().synchronize(device)  # up to 0.13, a thread of tinygrad's may still be computing it
    return array_at(address, shape, dtype, owner=tensor)
