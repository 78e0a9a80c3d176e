"""Writes a compiled Program as the kind of artifact that its job asks for. Each kind's module is imported on demand."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from .. import events
from ..backends import tools
from ..formats.artifact import Device, Kind
from ..formats.manifest import Manifest, Piece
from ..host import cpu
from ..job import Job
from ..openpilot import contracts, roles
from ..openpilot.containers import Container
from ..program import Program
from ..program.call_form import CallForm
from ..program.file import Kernels, RuntimeCode, all_but_the_weights


class Packager:
    """It is made before the kernels are compiled, so that a pickle's runtime can be compiled beside them."""

    def __init__(self, job: Job, forms: Sequence[CallForm], properties: dict[str, str]) -> None:
        self._job, self._forms, self._properties, self._role = job, forms, properties, roles.named(job.request.role)
        self._runtimes: Future[dict[str, RuntimeCode]] | None = None
        if job.request.kind in (Kind.MODEL, Kind.WARP) and not (job.tinygrad_setup or job.tools.profile.compile_only):
            self._runtimes = ThreadPoolExecutor(1).submit(tools.runtimes_for, job, job.tools.device, self._machines())

    def write(self, manifest: Manifest, program: Program, code: Any, twin: Any) -> tuple[Manifest, Any]:
        """`code` and `twin` are from the back end. Returns the manifest, and the twin as the verify phase takes it."""
        job, container = self._job, self._role.container if self._role else Container.PICKLE
        if job.request.kind is Kind.THNEED:
            from ..package import thneed

            thneed.write(job.output, program)
            twin = twin and b"".join([self._file_of(program, twin, self._forms), *program.weight_runs()])
            return replace(manifest, file=Piece.of(job.output)), twin
        if job.request.kind is Kind.LIBRARY:
            from ..package import library

            return library.write_sources(job, manifest, program, code, twin), None
        if self._runtimes:
            from ..package import program_pickle

            start = all_but_the_weights(program, code, self._runtimes.result(), self._forms)
            events.send(progress="writing the artifact")  # the runtime's compile has reported since
            place = program_pickle.write(job.output, start, program, self._described, container)
            manifest, twin = replace(manifest, program=place), twin and self._file_of(program, twin)
        else:
            from ..package import jit_pickle

            labels = (own.variant.label for own in manifest.variants)
            jit_pickle.write(job, dict(zip(labels, zip(code, self._forms))), self._described, container)
        # It is hashed while it is verified.
        return replace(manifest, file=Piece(job.output.name, job.output.stat().st_size, "")), twin

    def _machines(self) -> list[str]:
        """One generation of GPU may sit beside either kind of CPU."""
        profile = self._job.tools.profile
        if not profile.cross:
            return [cpu.machine()]
        return [profile.arch.partition(",")[0]] if profile.device == Device.CPU else ["arm64", "x86_64"]

    def _file_of(self, program: Program, twin: Kernels, forms: Sequence[CallForm] = ()) -> bytes:
        runtimes = tools.runtimes_for(self._job, twin.device, [cpu.machine()], emulates=twin.emulates)
        return all_but_the_weights(program, twin, runtimes, forms)

    def _described(self, jit: Any) -> Any:
        """Returns what the pickle holds: the JIT, or for September's daemons a dict that also describes it."""
        inputs, outputs = self._forms[0]["inputs"], self._forms[0]["outputs"]
        if not (self._role and self._role.is_described):
            return jit
        if not self._role.inputs:  # a warp
            specs = {name: (shape, np.dtype(dtype).str, device) for name, (shape, dtype, device) in inputs.items()}
            return {contracts.RUN_KEY: jit, "metadata": {}, "input_specs": specs}
        input_shapes, output_shapes = ({name: own[0] for name, own in side.items()} for side in (inputs, outputs))
        return {
            contracts.RUN_KEY: jit,
            "metadata": {"metadata": self._properties, "input_shapes": input_shapes, "output_shapes": output_shapes},
            "input_specs": inputs,
            "output_specs": outputs,
        }
