"""Runs a shared library through its public functions."""

import ctypes
import functools
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import Error
from ...formats.manifest import Device, Manifest
from ...library.names import Names, ports_of
from .. import layer_memory, turns
from ..engine import Engine, KernelTime

_CHECK_FAILED = 2
_POINTER = ctypes.c_void_p


def _opened(path: Path) -> ctypes.CDLL:
    """Under a name of its own. The system would take a rebuilt file for the one that it has loaded under that name."""
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, uuid.uuid4().hex)).symlink_to(path.absolute())
        try:
            return ctypes.CDLL(str(link))
        except OSError as error:
            cause = str(error).replace(f"{link}: ", "")
            raise Error(f"{path}: this machine cannot open it ({cause}). Build it for this machine.") from None


class LibraryEngine(Engine):
    def __init__(self, path: Path, manifest: Manifest, threads: int) -> None:
        self._names, self._library = Names(manifest.name, manifest.interface), _opened(path)
        self.turn, self.driver = turns.own_lock(), None if manifest.target.device == Device.CPU else Device.CUDA
        self._error = self._function("error", ctypes.c_char_p)
        self._run = self._function("run", ctypes.c_int, _POINTER, _POINTER, _POINTER)
        self._exchange = self._function("exchange", ctypes.c_int, _POINTER, ctypes.c_int, _POINTER)
        self._model = self._function("open", _POINTER, ctypes.c_int)(threads)
        self._check(not self._model)
        weakref.finalize(self, self._function("close", None, _POINTER), self._model).atexit = False
        self._input_ports, self._output_ports = ports_of(manifest.interface)
        self._specs, self._is_carried = {spec.name: spec for spec in manifest.outputs}, True
        self._inputs, self._outputs = (
            {member.spec.name: np.zeros(member.spec.shape, member.spec.dtype) for member in side}
            for side in (self._names.inputs, self._names.outputs)
        )
        self._structs = [
            (_POINTER * len(side))(*(array.ctypes.data for array in side.values()))
            for side in (self._inputs, self._outputs)
        ]

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((f"{self._names.prefix}_{name}", self._library))

    def _check(self, status: int) -> None:
        if status:
            raise Error(self._error().decode(errors="replace"))

    def self_test(self) -> None:
        with self.turn:
            self._check(self._function("self_test", ctypes.c_int, _POINTER)(self._model))

    def tensors_inside(self, manifest: Manifest, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The ONNX model's tensors that a step stores. It leaves `inputs` as the state."""
        if not manifest.layers:
            return {}
        launch = self._function("launch", ctypes.c_int, _POINTER, ctypes.c_long)
        operand = self._function("operand", ctypes.c_int, _POINTER, *[ctypes.c_long] * 4, _POINTER)

        def read(kernel: int, place: int, first: int, size: int) -> np.ndarray:
            memory = np.empty(size, np.uint8)
            self._check(operand(self._model, kernel, place, first, size, memory.ctypes.data))
            return memory

        def launched() -> Iterator[tuple[int, layer_memory.Memory]]:
            for kernel, is_last in layer_memory.runs_of(manifest):
                self._check(launch(self._model, kernel))
                if is_last:
                    yield kernel, functools.partial(read, kernel)

        # A whole step tells the library where the inputs are. It also moves the state on, so that is put again.
        for name in self._input_ports:
            self.put(name, inputs[name])
        self.enqueue()
        for name in self._input_ports:
            self.put(name, inputs[name])
        return layer_memory.tensors_in(manifest, launched())

    def put(self, name: str, array: np.ndarray, *, keep: bool = False) -> None:
        if name in self._inputs:
            self._inputs[name][...] = array
        else:
            array = np.ascontiguousarray(array)
            self._check(self._exchange(self._model, self._input_ports[name], array.ctypes.data))

    def bind(self, name: str, tensor: Any) -> None:
        raise Error(f"input {name!r} is a Tensor, and a library knows nothing of tinygrad. Give a numpy array.")

    def enqueue(self) -> None:
        """The Model reads the checks for itself."""
        status = self._run(self._model, *self._structs)
        self._is_carried = not status
        self._check(status not in (0, _CHECK_FAILED))

    def wait(self) -> None:
        """A run has ended when `enqueue` returns."""

    def get(self, name: str) -> np.ndarray:
        if name in self._outputs:
            return self._outputs[name].copy()
        port, spec = self._output_ports[name], self._specs[name]
        array = np.empty(spec.shape, spec.dtype)
        self._check(self._exchange(self._model, port, array.ctypes.data))
        return array

    def tensor(self, name: str) -> Any:
        raise Error("a library knows nothing of tinygrad, so it gives no Tensors. Call the model itself.")

    def feed(self, input_name: str, output_name: str) -> None:
        if not self._is_carried:
            self.put(input_name, self.get(output_name))

    def kernel_times(self) -> list[KernelTime]:
        return []
