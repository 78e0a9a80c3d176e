"""The back end for AMD's GPUs: our GPU kernels where tuning found them faster than tinygrad's, in a TinyJit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import events
from ..compiler.ir.graph import Graph
from ..formats.artifact import Device, Extras
from ..formats.files import sha256_json
from ..job import Job
from ..program import Buffer, Launch, Program, Role
from . import tools
from .base import Optimised
from .gpu import compile_variants, tile_search
from .gpu.compilers import Compilers, emulations
from .gpu.gpu import Gpu
from .tinygrad import backend as tinygrads
from .tinygrad.tracing import Traced, arguments_for, returned

# The GPUs that our kernels are for, in pairs of compute units. A pair does about the work of a multiprocessor.
SIZES = {
    "gfx1100": 48,
    "gfx1101": 30,
    "gfx1102": 16,
    "gfx1103": 6,
    "gfx1150": 8,
    "gfx1151": 20,
    "gfx1200": 16,
    "gfx1201": 32,
}


class Backend(tinygrads.Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._host_clang = tools.host_clang(job)
        self.caches.append(self._host_clang.workshop.cache)
        self._has_our_kernels = self.session.arch in SIZES and job.setup.extras is Extras.ALL

    def plan(self, variants: Sequence[Optimised]) -> Program:
        is_asked = self.job.tools.profile.optimize is True
        graphs, interfaces, forms = zip(*variants)
        self.writes_its_own_kernels = self._has_our_kernels and (is_asked or self._has_won(graphs))
        if not self.writes_its_own_kernels:
            return super().plan(variants)
        program, shared = compile_variants(graphs, interfaces, self._gpu(self.session.tuning)), dict[Buffer, Any]()
        used = (launch.tuning_id for launch in program.every_launch)
        tile_search.note_unused(self.job, self.session.tuning, {"tile"}, used)
        self.traced = [self._assembled(own, form["by_keyword"], shared) for own, form in zip(program.variants, forms)]
        return program

    def tune(self, variants: Sequence[Optimised]) -> None:
        """It starts with tinygrad's kernels, which ours then have to beat."""
        rivals, record = self.tuned_launches(variants), self.session.tuning
        graphs, interfaces, forms = zip(*variants)
        if not self._has_our_kernels:
            return

        def timer(program: Program, chosen: Sequence[Launch]) -> list[float]:
            return _seconds(
                self._assembled(
                    replace(program, launches=tuple(chosen), others=()), forms[0]["by_keyword"], {}
                ).launches()
            )

        tiles = tile_search.best_tiles(variants, self._gpu(record), record, self.job.setup.beam, timer)
        tuned = self._gpu(record | {name: entry for name, entry in tiles.items() if entry})
        program = compile_variants(graphs, interfaces, tuned)
        ours, theirs = sum(sum(timer(own, own.launches)) for own in program.variants), sum(_seconds(rivals))
        wins = ours < tile_search.WORTHWHILE * theirs
        kernels: dict[str, Any] = {name: {} for name in self.session.lowering.originals}
        kernels |= tiles | {_id_of(graphs): {"optimize": wins}}
        events.send(tuning={"target": self.session.tuning_target, "kernels": kernels})
        events.send(
            note=f"{self.job.request.name}: our kernels take {ours * 1e3:.3f} ms and tinygrad's {theirs * 1e3:.3f} ms, "
            f"so the record says to use {'ours' if wins else 'those'}."
        )

    def _gpu(self, record: Mapping[str, Any]) -> Gpu:
        """The size is not asked of the device, so that a cross-build ships the kernels that were timed."""
        arch = self.session.arch
        size = self.job.tools.profile.multiprocessors or SIZES[arch]
        return Gpu(int(arch.removeprefix("gfx")[:2]), size, tile_search.as_tuned(record), is_amd=True)

    def _has_won(self, graphs: Sequence[Graph]) -> bool:
        winners = {name for name, entry in self.session.tuning.items() if entry.get("optimize")}
        if winners and _id_of(graphs) not in winners:
            name = self.job.request.name
            events.send(note=f"{name} has changed since it was tuned, so it gets tinygrad's kernels. Tune it again.")
            return False
        return bool(winners)

    def _assembled(self, program: Program, by_keyword: bool, shared: dict[Buffer, Any]) -> Traced:
        """`shared` keeps the Tensors of the weights and the scratch memory, for the variants that follow."""
        from ..adapter import assembled_jit, tensors

        gpu, device, interface = self._gpu({}), str(Device.AMD), program.interface.without_empty()
        code = Compilers(self.job.tools.clang, gpu, self._host_clang.workshop).for_amd(
            self.session.arch, program.sources
        )
        if self.session.twins is not None:
            self.session.twins |= {
                code[source]: twin for source, twin in emulations(code, gpu, self._host_clang).items()
            }
        arguments, copies = arguments_for(interface.inputs, by_keyword=by_keyword), []
        held = {program.inputs[name]: tensor for name, tensor in arguments.items()}
        for spec in (spec for spec in interface.inputs if spec.device != device):
            held[program.inputs[spec.name]] = target = tensors.empty(spec.shape, spec.dtype, device)
            copies.append((target, arguments[spec.name]))
        results = {spec.name: tensors.empty(spec.shape, spec.dtype, device) for spec in interface.outputs}
        held |= {program.outputs[name]: tensor for name, tensor in results.items()}
        for buffer in (buffer for buffer in program.buffers if buffer not in held and buffer not in shared):
            shared[buffer] = tensors.empty((buffer.size,), np.uint8, device)
            if buffer.role is Role.CONSTANT:
                tensors.write(tensors.buffer_of(shared[buffer]), np.asarray(buffer.contents()))
        held |= shared
        calls = [
            assembled_jit.call_of(launch, code[launch.source or ""], [held[place.buffer] for place in launch.operands])
            for launch in program.launches
        ]
        steps, result = [calls[number] for number in program.run_order], returned(results, by_keyword=by_keyword)
        return Traced(assembled_jit.assembled(arguments, copies, steps, result, by_keyword=by_keyword), arguments)


def _id_of(graphs: Sequence[Graph]) -> str:
    """Returns the whole model's name in the tuning record. New weights keep it."""
    steps = [
        [type(value.producer and value.producer.primitive).__name__, value.shape, value.dtype.name]
        for graph in graphs
        for value in graph.computed()
    ]
    return f"model_{sha256_json(steps)[:16]}"


def _seconds(launches: Sequence[Any]) -> list[float]:
    return [launch.least_seconds() for launch in launches if launch.program is not None]
