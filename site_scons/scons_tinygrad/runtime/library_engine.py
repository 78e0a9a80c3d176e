"""Runs a library through its public functions."""

import ctypes
import functools
import math
import tempfile
import uuid
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..formats.artifact import Device
from ..formats.manifest import SIZES, Manifest
from ..formats.ports import Placed, placed_variants
from ..library.names import Entry, of_library
from ..verify.cases import Inside
from . import layer_memory, locking, static_library
from .engine import Engine

_CHECK_FAILED = 2
_POINTER = ctypes.c_void_p


def _opened(path: Path) -> ctypes.CDLL:
    """Under a name of its own. The system would take a rebuilt file for the one that it has loaded under that name."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, uuid.uuid4().hex)
        if path.suffix == ".a":
            static_library.link(path, link)
        else:
            link.symlink_to(path.absolute())
        try:
            return ctypes.CDLL(str(link))
        except OSError as error:
            cause = str(error).replace(f"{link}: ", "")
            raise Error(f"{path}: this machine cannot open it ({cause}). Build it for this machine.") from None


class Library:
    """An open instance of a library's model, with an engine for each of its variants."""

    def __init__(
        self, path: Path, whole: Manifest, threads: int, weights: Path | None = None, *, is_tested: bool = True
    ) -> None:
        """`weights` is its file of weights, if it has one. One for OpenCL tests itself as it opens, if `is_tested`."""
        (self.names, _), self._file, self._whole, self.lock = (
            of_library(whole),
            _opened(path),
            whole,
            locking.own_lock(),
        )
        self._title = f"{whole.file.name[-100:]}: "  # with which its messages start, as the Model's do
        self._error = self._function("error", ctypes.c_char_p)
        if weights or not is_tested:
            opening = self._function(
                "open_with" if is_tested else "open_untested", _POINTER, ctypes.c_char_p, ctypes.c_int
            )
            self._model = opening(weights and bytes(weights), threads)
        else:
            self._model = self._function("open", _POINTER, ctypes.c_int)(threads)
        self.check(not self._model)
        weakref.finalize(self, self.method("close", None)).atexit = False

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((f"{self.names.prefix}_{name}", self._file))

    def method(self, name: str, result: Any, *arguments: Any) -> Any:
        """Returns a function of the library with the instance as its first argument."""
        return functools.partial(self._function(name, result, _POINTER, *arguments), self._model)

    def check(self, status: int) -> None:
        if status:
            raise Error(self._error().decode(errors="replace").removeprefix(self._title))

    def self_test(self) -> None:
        with self.lock:
            self.check(self.method("self_test", ctypes.c_int)())

    def engines(self) -> "list[LibraryEngine]":
        variants = placed_variants(self._whole)
        return [
            LibraryEngine(self, entry, variants[number]) for entry in self.names.entries for number in entry.variants
        ]


class LibraryEngine(Engine):
    def __init__(self, library: Library, entry: Entry, variant: Placed) -> None:
        self._manifest, number, self._ports, self._first_launch = variant
        self._library, self._check, self.lock = library, library.check, library.lock
        self.driver = None if self._manifest.target.device == Device.CPU else self._manifest.target.device
        self._run = library.method(entry.function, ctypes.c_int, _POINTER, _POINTER)
        self._exchange = library.method("exchange", ctypes.c_int, ctypes.c_int, _POINTER)
        self._specs = {spec.name: spec for spec in self._manifest.outputs}
        self._input_specs = {spec.name: spec for spec in self._manifest.inputs}
        self._in_place = self._manifest.variant.in_place
        self._feeds, place = self._manifest.interface.without_empty().feeds, entry.variants.index(number)
        self._inputs, self._outputs = (
            {spec.name: np.zeros(spec.shape, spec.dtype) for spec in (member.specs[place] for member in side)}
            for side in (entry.inputs, entry.outputs)
        )
        inputs, outputs = ([array.ctypes.data for array in side.values()] for side in (self._inputs, self._outputs))
        inputs += [side.spans[place][0] for side in entry.sides]
        self._structs = [(ctypes.c_uint64 * len(fields))(*fields) for fields in (inputs, outputs)]

    def inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        if not self._manifest.layers:
            return Inside({})
        try:
            launch = self._library.method("launch_alone", ctypes.c_int, ctypes.c_long)
        except AttributeError:  # version 0.1.0 built it
            return Inside({})
        operand = self._library.method("operand_bytes", ctypes.c_int, *[ctypes.c_long] * 4, _POINTER)
        given = {name: inputs[name] for name in self._ports.inputs}
        # A whole step tells the library where the inputs are. It also moves the state on, so that is put again.
        self.step(given, stops_at_checks=False)
        self._put(given)
        return Inside(layer_memory.read_by_launch(self._manifest, self._first_launch, launch, operand, self._check))

    def state_at_risk(self, name: str, given: Any) -> np.ndarray:
        return self.whole_state(name)

    def whole_state(self, name: str) -> np.ndarray:
        array = np.empty(self._input_specs[name].shape, self._input_specs[name].dtype)
        members = [array.ctypes.data if member.spec.name == name else None for member in self._library.names.state]
        get_state = self._library.method("get_state", ctypes.c_int, _POINTER)
        self._check(get_state((_POINTER * len(members))(*members)))
        return array

    def put(self, name: str, value: Any) -> None:
        if name == SIZES:
            self._structs[0][-len(value) :] = value.tolist()
        elif name in self._inputs:
            self._inputs[name][...] = value
        else:
            ordered = np.ascontiguousarray(value)
            self._check(self._exchange(self._ports.state[name], ordered.ctypes.data))

    def put_part(self, name: str, value: Any) -> None:
        if name in self._inputs:
            self._inputs[name].reshape(-1)[: value.size] = value.reshape(-1)
        else:
            self.put(
                name,
                np.pad(value, [(0, room - size) for room, size in zip(self._input_specs[name].shape, value.shape)]),
            )

    def get_parts(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        return {name: self._part(name, shape) for name, shape in shapes.items()}

    def _part(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name in self._outputs:
            return self._outputs[name].reshape(-1)[: math.prod(shape)].reshape(shape).copy()
        return self.get(name)[tuple(map(slice, shape))].copy()

    def _put(self, inputs: Mapping[str, np.ndarray]) -> None:
        for name, array in inputs.items():
            (self.put_part if self._input_specs[name].varying else self.put)(name, array)

    def step(self, inputs: Mapping[str, Any], *, stops_at_checks: bool) -> None:
        self._put(inputs)
        status = self._run(*self._structs)
        if status == _CHECK_FAILED and not stops_at_checks:
            for name, array in {name: self.get(output) for name, output in self._feeds.items()}.items():
                self.put(name, array)
        else:
            self._check(status)

    def step_from_c(self) -> Callable[[], None]:
        def step() -> None:
            if (status := self._run(*self._structs)) not in (0, _CHECK_FAILED):
                self._check(status)

        return step

    def reset(self) -> None:
        self._library.method("reset", None)()

    def get(self, name: str) -> np.ndarray:
        if name in self._outputs:
            return self._outputs[name].copy()
        for state in (state for state, output in self._feeds.items() if output == name and name in self._in_place):
            return self.whole_state(state)
        port, spec = self._ports.outputs[name], self._specs[name]
        array = np.empty(spec.shape, spec.dtype)
        self._check(self._exchange(port, array.ctypes.data))
        return array

    def prepare_tensors(self) -> None:
        raise Error("a library knows nothing of tinygrad, so it gives no Tensors. Call the model itself.")
