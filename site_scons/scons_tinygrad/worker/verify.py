"""The verify phase: load the artifact in a process that never saw the compile, and put it through the plan's cases."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import events
from ..errors import Error
from ..formats import manifest as manifests
from ..formats.artifact import Device, Extras, Kind
from ..formats.manifest import Manifest
from ..host import cores
from ..job import Job
from ..runtime import costs, loader, mapping, program_engine
from ..runtime.binding import Instance, ProgramFile, aligned_bytes
from ..runtime.engine import Engine
from ..runtime.model import Model
from ..runtime.program_jit import ProgramJit
from ..runtime.variants import model_for
from . import calling, checking
from .board import Board, Topic

SLOWEST_KERNELS = 8
_Opened = tuple[list[Model], list[checking.Call | None]]


def run(job: Job, board: Board) -> None:
    manifest, twin, is_cross = manifests.read(job.output), board.wait_for(Topic.TWIN), job.tools.profile.cross
    emulates_a_gpu = is_cross and manifest.stats["c_kernels"] and manifest.target.device != Device.CPU
    if emulates_a_gpu:
        board.wait_for(Topic.PLANS)  # until then the reference has more use for the cores
    with cores.borrow(job.lock_folder, cores.count() if emulates_a_gpu else 0) as spare:
        opened = _thneed if job.request.kind is Kind.THNEED else _program if manifest.program else _jit
        models, direct_calls = opened(job, board, manifest, twin, spare + 1)
        checking.verify(job, board, manifest, models, direct_calls, on_target=not is_cross)
    _report(job, manifests.read(job.output), models[0], timed=not is_cross)


def _padded(job: Job, whole: Manifest, engines: Sequence[Engine]) -> list[Model]:
    return [model_for(job.request.name, own, engine)._padded() for own, engine in zip(whole.variants, engines)]


def _program(job: Job, board: Board, manifest: Manifest, twin: bytes | None, threads: int) -> _Opened:
    file, _ = mapping.program_in([job.output], manifest.pieces, manifest)
    engines = (
        program_engine.engines_for(Instance(file, threads, Error, ProgramFile(np.frombuffer(twin, np.uint8))), manifest)
        if twin
        else loader.program_engines(file, manifest, threads)
    )
    models, instance, direct_calls = _padded(job, manifest, engines), engines[0].instance, list[checking.Call | None]()
    tensors = calling.ArraysAsTensors(instance)
    for number, (model, variant) in enumerate(zip(models, file.header["variants"])):
        jit = ProgramJit(instance, number, variant, tensors, contextlib.nullcontext(), file.device)
        call = functools.partial(calling.called, jit, variant["call_form"], model, tensors)
        direct_calls.append(None if variant["has_ranges"] else call)
    return models, direct_calls


def _thneed(job: Job, board: Board, manifest: Manifest, twin: bytes | None, threads: int) -> _Opened:
    """A cross-build's twin is a whole Program, with the same launches and weights as the thneed."""
    if twin is None:
        from ..runtime import thneed_engine

        return [thneed_engine.load(job.output, manifest)._padded()], [None]
    (memory := aligned_bytes(len(twin))).data[:] = twin
    return _padded(
        job, manifest, program_engine.engines_for(Instance(ProgramFile(memory), threads, Error), manifest)
    ), [None]


def _jit(job: Job, board: Board, manifest: Manifest, twins: Any, threads: int) -> _Opened:
    from ..backends.tinygrad.session import Session
    from ..runtime import jit_loader

    Session(job, twins).emulating_cores = threads
    jits, forms = jit_loader.jits_in([job.output], manifest), board.wait_for(Topic.CALL_FORMS)
    models = _padded(job, manifest, jit_loader.engines_for(jits, manifest))
    tensors = calling.BufferTensors() if manifest.extras is Extras.ALL else calling.PlainTensors()
    # A TinyJit takes no keyword "self".
    return models, [
        None if "self" in form["inputs"] else functools.partial(calling.called, jit, form, model, tensors)
        for jit, form, model in zip(jits, forms, models)
    ]


def _report(job: Job, manifest: Manifest, model: Model, *, timed: bool) -> None:
    """This is for `scons report`. Times vary, so they stay out of the manifest."""
    if timed:
        events.send(progress="timing the kernels")
        peaks = costs.peaks_for(manifest) if job.is_reported else costs.Peaks()
        # Other jobs run beside this one, so for a report the faster of two runs counts.
        kernels = costs.of_a_step(model._engine, manifest, peaks, 1 + job.is_reported, min)
        events.send(slowest_kernels=sorted(kernels, key=lambda kernel: -kernel["ms"])[:SLOWEST_KERNELS])
    if job.request.warp:
        from . import warp_picture

        events.send(pictures=warp_picture.before_and_after(job.request.warp, model))
