"""Runs a shared library through its public functions."""

import ctypes
import functools
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..formats.artifact import Device
from ..formats.manifest import Manifest
from ..library.names import Names, ports_of
from ..verify.cases import Inside
from . import layer_memory, locking
from .engine import Engine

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
        self.lock, self.driver = locking.own_lock(), None if manifest.target.device == Device.CPU else Device.CUDA
        self._title = f"{manifest.file.name[-100:]}: "  # with which its messages start, as the Model's do
        self._error = self._function("error", ctypes.c_char_p)
        self._run = self._function("run", ctypes.c_int, _POINTER, _POINTER, _POINTER)
        self._exchange = self._function("exchange", ctypes.c_int, _POINTER, ctypes.c_int, _POINTER)
        self._model = self._function("open", _POINTER, ctypes.c_int)(threads)
        self._check(not self._model)
        weakref.finalize(self, self._function("close", None, _POINTER), self._model).atexit = False
        self._input_ports, self._output_ports = ports_of(manifest.interface)
        self._specs = {spec.name: spec for spec in manifest.outputs}
        self._manifest, self._state = manifest, manifest.interface.without_empty().state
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
            raise Error(self._error().decode(errors="replace").removeprefix(self._title))

    def self_test(self) -> None:
        with self.lock:
            self._check(self._function("self_test", ctypes.c_int, _POINTER)(self._model))

    def inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        if not self._manifest.layers or not hasattr(self._library, f"{self._names.prefix}_launch_alone"):
            return Inside({})
        launch = self._function("launch_alone", ctypes.c_int, _POINTER, ctypes.c_long)
        operand = self._function("operand_bytes", ctypes.c_int, _POINTER, *[ctypes.c_long] * 4, _POINTER)
        given = {name: inputs[name] for name in self._input_ports}
        # A whole step tells the library where the inputs are. It also moves the state on, so that is put again.
        self.step(given, stops_at_checks=False)
        self._put(given)
        launch, operand = (functools.partial(function, self._model) for function in (launch, operand))
        return Inside(layer_memory.read_by_launch(self._manifest, launch, operand, self._check))

    def state_at_risk(self, name: str, given: Any) -> np.ndarray:
        array = np.empty_like(given, order="C")
        members = [array.ctypes.data if member.spec.name == name else None for member in self._names.state]
        get_state = self._function("get_state", ctypes.c_int, _POINTER, _POINTER)
        self._check(get_state(self._model, (_POINTER * len(members))(*members)))
        return array

    def put(self, name: str, value: Any) -> None:
        if name in self._inputs:
            self._inputs[name][...] = value
        else:
            ordered = np.ascontiguousarray(value)
            self._check(self._exchange(self._model, self._input_ports[name], ordered.ctypes.data))

    def _put(self, inputs: Mapping[str, np.ndarray]) -> None:
        for name, array in inputs.items():
            self.put(name, array)

    def step(self, inputs: Mapping[str, Any], *, stops_at_checks: bool) -> None:
        self._put(inputs)
        status = self._run(self._model, *self._structs)
        if status == _CHECK_FAILED and not stops_at_checks:
            self._put({name: self.get(output) for name, output in self._state.items()})
        else:
            self._check(status)

    def reset(self) -> None:
        self._function("reset", None, _POINTER)(self._model)

    def get(self, name: str) -> np.ndarray:
        if name in self._outputs:
            return self._outputs[name].copy()
        port, spec = self._output_ports[name], self._specs[name]
        array = np.empty(spec.shape, spec.dtype)
        self._check(self._exchange(self._model, port, array.ctypes.data))
        return array

    def prepare_tensors(self) -> None:
        raise Error("a library knows nothing of tinygrad, so it gives no Tensors. Call the model itself.")
