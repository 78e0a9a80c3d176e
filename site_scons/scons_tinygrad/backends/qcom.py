"""tinygrad's kernels for an Adreno. Tuning also times ours, through OpenCL, and records which are faster."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import events
from ..errors import Error
from ..program import Program
from ..runtime.binding import Instance
from ..runtime.program_jit import ProgramJit
from ..runtime.tensor_bridge import bridge
from . import opencl, timing
from .base import Optimised
from .gpu.tile_search import WORTHWHILE
from .tinygrad import backend as tinygrads

_WARMING_CALLS, _TIMED_CALLS = 3, 15


class Backend(tinygrads.Backend):
    def plan(self, variants: Sequence[Optimised]) -> Program:
        if any(entry.get("optimize") for entry in self.session.tuning.values()):
            name = self.job.request.name
            events.send(note=f"{name} has changed since it was tuned, so it gets tinygrad's kernels. Tune it again.")
        return super().plan(variants)

    def tune(self, variants: Sequence[Optimised]) -> None:
        self.tuned_launches(variants)
        name, model_id = self.job.request.name, self.job.tools.model_id
        theirs: dict[str, Any] = {kernel: {} for kernel in self.session.lowering.originals}
        try:
            tiles, our_seconds = self._tuned_and_timed(variants)
        except Error as error:
            events.send(note=f"{name} keeps tinygrad's kernels, since ours cannot be timed: {error}")
            return
        their_seconds = self._seconds_of_tinygrads(variants)
        wins = our_seconds < WORTHWHILE * their_seconds
        kernels = theirs | tiles | {model_id: {"optimize": wins}}
        events.send(tuning={"target": self.session.tuning_target, "kernels": kernels})
        events.send(
            note=f"{name}: a call takes {our_seconds * 1e3:.3f} ms with our kernels and {their_seconds * 1e3:.3f} ms "
            f"with tinygrad's, so the record says to use {'ours' if wins else 'those'}."
        )

    def _tuned_and_timed(self, variants: Sequence[Optimised]) -> tuple[dict[str, Any], float]:
        """The calls are a daemon's, with Tensors, which ours must copy through the host's memory."""
        backend, record, forms = opencl.Backend(self.job), self.session.tuning, [own.form for own in variants]
        tiles = backend.best_tiles(variants, record)
        program = backend.planned_with(variants, record | {name: entry for name, entry in tiles.items() if entry})
        file = timing.with_zeros_for_weights(self.job, program, backend.compile(program), forms)
        instance, total = Instance(file, 1, Error), 0.0
        for number, (variant, form) in enumerate(zip(file.header["variants"], forms)):
            jit = ProgramJit(instance, number, variant, bridge(), contextlib.nullcontext(), file.device)
            inputs = bridge().zeros(form["inputs"])
            inputs |= {"output_buffers": bridge().zeros(form["outputs"])} if form["call"] == "fills" else {}
            total += self._seconds(_call_of(jit, inputs, by_keyword=form["by_keyword"]))
        return tiles, total

    def _seconds_of_tinygrads(self, variants: Sequence[Optimised]) -> float:
        """They are traced again, with all that the search has found."""
        self.traced = []
        self._traced_variants(variants)
        calls = (
            _call_of(traced.jit, traced.arguments, by_keyword=own.form["by_keyword"])
            for traced, own in zip(self.traced, variants)
        )
        return sum(map(self._seconds, calls))

    def _seconds(self, call: Callable[[], object]) -> float:
        spans = []
        for _ in range(_WARMING_CALLS + _TIMED_CALLS):
            start = time.perf_counter()
            call()
            bridge().synchronize(self.session.device)
            spans.append(time.perf_counter() - start)
        return statistics.median(spans[_WARMING_CALLS:])


def _call_of(jit: Any, inputs: dict[str, Any], *, by_keyword: bool) -> Callable[[], object]:
    return partial(jit, **inputs) if by_keyword else partial(jit, *inputs.values())
