"""The tinygrad back end as a job sees it."""

import gc
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ... import events
from ...formats.artifact import Device, Extras
from ...formats.manifest import Interface, Target, buffer_numbers
from ...host import cores
from ...job import Job
from ...program import Program
from ...program.call_form import CallForm, call_form
from ..base import Optimised
from ..gpu.tile_search import note_unused
from . import tracing, writer_for
from .documented import Tensor
from .session import Session
from .writer import Writer


class Backend:
    writes_its_own_kernels = False

    def __init__(self, job: Job) -> None:
        self.job, self.session = job, Session(job)
        self.caches = [self.session.cache]
        self.traced: list[tracing.Traced] = []  # by variant

    def target(self) -> Target:
        return self.session.target()

    def plan(self, variants: Sequence[Optimised]) -> Program:
        """Without tinygrad's internals, nothing can be seen of the kernels, and the Program has none."""
        program = self._traced_variants(variants)
        if self.job.setup.extras is Extras.ALL:
            note_unused(self.job, self.session.tuning, {"opts", "workgroup"}, self.session.lowering.originals)
        return program

    def _traced_variants(self, variants: Sequence[Optimised]) -> Program:
        device, setup = self.session.device, self.job.setup
        if setup.extras is not Extras.ALL or setup.container_writer:
            _number_buffers_from(buffer_numbers(self.job.key).start)
        programs, stores_halves = [], device != Device.CL or setup.profile.images
        uploaded: dict[int, Any] | None = {} if len(variants) > 1 else None
        for graph, interface, form in variants:
            writer = writer_for(graph, device, setup.extras, stores_halves=stores_halves, uploaded=uploaded)
            programs.append(self._traced_program(writer, interface, form))
        return replace(programs[0], others=tuple(programs[1:]))

    def _traced_program(self, writer: Writer, interface: Interface, form: CallForm) -> Program:
        device, setup = self.session.device, self.job.setup
        if setup.extras is not Extras.ALL:
            self.traced.append(traced := tracing.trace_plainly(writer.results, form, device, writer.flags))
            if any(dtype == "float16" for _, dtype, _ in form["inputs"].values()):
                # September's daemon rounds such state at each step, and `load` and the reference do not.
                usual = call_form(interface, by_keyword=True)
                traced.jit.extras["inner"] = tracing.trace_plainly(writer.results, usual, device, writer.flags).jit
            return Program(interface, {}, {}, ())
        from . import reading

        traced = tracing.trace_quickly(writer.results, interface, device, writer.flags, by_keyword=form["by_keyword"])
        self.traced.append(traced)
        return reading.program_of(traced, interface, self.session.lowering.id_of, writer.readers_of_weights())

    def compile(self, program: Program) -> list[tracing.Traced]:
        """Tracing has compiled the kernels."""
        return self.traced

    def emulate(self, program: Program) -> dict[Any, Any] | None:
        return self.session.twins

    def tune(self, variants: Sequence[Optimised]) -> None:
        self.tuned_launches(variants)

    def tuned_launches(self, variants: Sequence[Optimised]) -> list[Any]:
        """Each result is sent as it is found, so that an interrupted search can go on later."""
        from ...adapter import search

        self._traced_variants(variants)
        lowering, fastest = self.session.lowering, {}
        launches = [launch for traced in self.traced for launch in traced.launches()]
        kernels: dict[str, Any] = {name: {} for name in lowering.originals}
        # An AMD GPU's record is for our kernels too.
        kept: dict[str, Any] = {
            name: {} for name, entry in self.session.tuning.items() if entry.keys() & {"tile", "optimize"}
        }
        with cores.borrow(self.job.lock_folder, cores.count()) as spare:
            found = search.best_options(lowering, launches, self.job.setup.beam, spare + 1)
            for done, (name, entry, launch) in enumerate(found):
                kernels[name], fastest[name] = entry, launch
                events.progress(done + 1, len(kernels))
                events.send(tuning={"target": self.session.tuning_target, "kernels": kernels | kept})
        lowering.apply(kernels)
        return [fastest.get(lowering.id_of(item.program) or "", item) for item in launches if item.program is not None]


def _number_buffers_from(first: int) -> None:
    """tinygrad takes two buffers with one number for the same memory, and numbers them from 0 in every process.

    Its counter is found by its type, whatever it is called. `load` runs the test vectors in case there is none.
    """
    for holder in {type(part) for part in gc.get_referents(Tensor.empty(1))}:
        for name in [name for name, value in vars(holder).items() if isinstance(value, itertools.count)]:
            setattr(holder, name, itertools.count(first))
