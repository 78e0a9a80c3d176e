"""Runs a TinyJit as its callers would, with only the names that tinygrad documents, and so with any tinygrad.

Inputs, outputs and state all pass through the host's memory.
"""

import itertools
import pickle
from typing import IO, Any

import numpy as np

from ..formats.manifest import Manifest
from ..openpilot.roles import Call
from ..program.call_form import CallForm, call_form
from . import locking
from .engine import QueueEngine
from .tensor_bridge import bridge

_loads = itertools.count(1)


class RenumberingUnpickler(pickle._Unpickler):
    """tinygrad takes two buffers with one number for the same memory, so each load moves its `numbers` elsewhere."""

    def __init__(self, numbers: range, file: IO[bytes], **options: Any) -> None:
        super().__init__(file, **options)
        self._numbers, self._distance = numbers, next(_loads) << 61

    def _load_integer(self: Any) -> None:
        self.load_long1()
        if self.stack[-1] in self._numbers:
            self.stack[-1] += self._distance

    dispatch = pickle._Unpickler.dispatch | {pickle.LONG1[0]: _load_integer}


def results_of(jit: Any) -> list[Any]:
    """Returns the Tensors of every output that the kernels write, where a call may return fewer. Our pickles say."""
    extras = getattr(jit, "extras", {})
    if "results" in extras:
        return extras["results"]
    returned = jit.captured.ret
    shown = returned.values() if isinstance(returned, dict) else returned if isinstance(returned, tuple) else [returned]
    return [*shown, *extras.get("withheld", ())]


def innermost(jit: Any) -> Any:
    """Returns the JIT whose kernels this one runs between copies, or itself."""
    return getattr(jit, "extras", {}).get("inner", jit)


class PlainEngine(QueueEngine):
    def __init__(self, jit: Any, manifest: Manifest) -> None:
        self.lock, self.driver = locking.TINYGRAD, manifest.target.device
        self._jit, self.interface = innermost(jit), manifest.interface.without_empty()
        usual = call_form(self.interface, by_keyword=manifest.is_called_by_keyword)
        self._form: CallForm = getattr(self._jit, "extras", {}).get("call_form", usual)
        self._results = dict(zip(self._form["outputs"], results_of(self._jit)))
        self._values: dict[str, np.ndarray] = {}
        is_filling = self._form["call"] == Call.FILLS
        self._buffers = {"output_buffers": bridge().zeros(self._form["outputs"])} if is_filling else {}

    def state_at_risk(self, name: str, given: Any) -> np.ndarray:
        return self._values[name]

    def put(self, name: str, value: Any) -> None:
        self._values[name] = np.array(value, self._form["inputs"][name][1])

    def enqueue(self) -> None:
        given = {name: bridge().from_numpy(self._values[name], form[2]) for name, form in self._form["inputs"].items()}
        if self._form["by_keyword"]:
            self._jit(**given, **self._buffers)
        else:
            self._jit(*given.values())

    def feed(self, input_name: str, output_name: str) -> None:
        self.put(input_name, self.get(output_name))

    def get(self, name: str) -> np.ndarray:
        return bridge().to_numpy(self._results[name])

    def tensor(self, name: str, part: tuple[slice, ...] = ()) -> Any:
        """It is a copy, since tinygrad documents no way to keep a JIT from writing to a Tensor that it is given."""
        return bridge().from_numpy(self.get(name)[part], self._results[name].device)
