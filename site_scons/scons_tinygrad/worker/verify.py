"""The verify phase: load the artifact in a process that never saw the compile, and put it through the plan's cases."""

import functools
from typing import Any

import numpy as np

from .. import events
from ..errors import Error
from ..formats import manifest as manifests
from ..formats.artifact import Device, Extras, Kind
from ..formats.manifest import Manifest
from ..host import cores
from ..job import Job
from ..runtime import costs, loader, mapping
from ..runtime.binding import Instance, ProgramFile
from ..runtime.engine import Engine
from ..runtime.model import Model
from ..runtime.program_engine import CpuEngine, ProgramEngine
from ..runtime.program_jit import ProgramJit
from . import calling, checking
from .board import Board, Topic

SLOWEST_KERNELS = 8


def run(job: Job, board: Board) -> None:
    manifest, twin, is_cross = manifests.read(job.output), board.wait_for(Topic.TWIN), job.tools.profile.cross
    emulates_a_gpu = is_cross and manifest.stats["c_kernels"] and manifest.target.device != Device.CPU
    if emulates_a_gpu:
        board.wait_for(Topic.PLAN)  # until then the reference has more use for the cores
    with cores.borrow(job.lock_folder, cores.count() if emulates_a_gpu else 0) as spare:
        model, directly = (_program if manifest.program else _jit)(job, board, manifest, twin, spare + 1)
        checking.verify(job, board, manifest, model, directly, on_target=not is_cross)
    _report(job, manifests.read(job.output), model, timed=not is_cross)


def _program(job: Job, board: Board, manifest: Manifest, twin: bytes | None, threads: int) -> tuple[Model, Any]:
    file, _ = mapping.program_in([job.output], manifest.pieces, manifest)
    engine: Engine = (
        CpuEngine(Instance(file, threads, Error, ProgramFile(np.frombuffer(twin, np.uint8))), manifest)
        if twin
        else loader.program_engine(file, manifest, threads)
    )
    assert isinstance(engine, ProgramEngine)
    model, form = Model._of(job.request.name, manifest, engine)._padded(), file.header["call_form"]
    tensors = calling.ArraysAsTensors(engine.instance)
    return model, functools.partial(calling.called, ProgramJit(engine.instance, form, tensors), form, model, tensors)


def _jit(job: Job, board: Board, manifest: Manifest, twins: Any, threads: int) -> tuple[Model, Any]:
    from ..backends.tinygrad.session import Session
    from ..runtime import jit_loader, thneed_engine

    Session(job, twins).emulating_cores = threads
    if job.request.kind is Kind.THNEED:
        return thneed_engine.load(job.output)._padded(), None
    jit, form = jit_loader.jit_in([job.output], manifest), board.wait_for(Topic.CALL_FORM)
    model = Model._of(job.request.name, manifest, jit_loader.engine_for(jit, manifest))._padded()
    tensors = calling.BufferTensors() if manifest.extras is Extras.ALL else calling.PlainTensors()
    # A TinyJit takes no keyword "self".
    return model, None if "self" in form["inputs"] else functools.partial(calling.called, jit, form, model, tensors)


def _report(job: Job, manifest: Manifest, model: Model, *, timed: bool) -> None:
    """This is for `scons report`. Times vary, so they stay out of the manifest."""
    if timed:
        peaks = costs.peaks_for(manifest) if job.is_reported else costs.Peaks()
        # Other jobs run beside this one, so for a report the faster of two runs counts.
        kernels = costs.of_a_step(model._engine, manifest, peaks, 1 + job.is_reported, min)
        events.send(slowest_kernels=sorted(kernels, key=lambda kernel: -kernel["ms"])[:SLOWEST_KERNELS])
    if job.request.warp:
        from . import warp_picture

        events.send(pictures=warp_picture.before_and_after(job.request.warp, model))
