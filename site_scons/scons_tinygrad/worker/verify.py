"""The verify phase: load the artifact in a process that never saw the trace, and put it through the plan's cases."""

import functools
import pickle
from typing import Any

from ..adapter import wrapping
from ..formats import manifest as manifests
from ..formats.manifest import Kind, Manifest
from ..host import cores
from ..job import Job
from ..runtime import costs, layers, loader, stored, thneed_engine
from ..runtime.jit_engine import JitEngine
from ..runtime.model import Model
from ..verify.cases import Inside
from ..verify.samples import Arrays
from . import calling, checking, events, handover
from .session import Session

SLOWEST_KERNELS = 8


def run(job: Job) -> None:
    manifest, twins = manifests.read(job.output), job.scratch / handover.TWINS_FILE
    session = Session(job, pickle.loads(twins.read_bytes()) if twins.exists() else None)
    model, jit = _load(job, manifest)
    model = model._padded()

    def look_inside(inputs: Arrays) -> Inside:
        return layers.inside(wrapping.inner_of(jit), manifest, inputs) if jit else Inside({})

    directly = functools.partial(calling.called, jit, job.request, *handover.await_interface(job)) if jit else None
    if session.emulates:
        handover.await_plan(job)  # until then the reference has more use for the cores
    with cores.borrow(job.lock_folder, cores.count() if session.emulates else 0) as spare:
        session.emulating_cores += spare
        checking.verify(job, manifest, model, look_inside, directly, on_target=not session.profile.cross)
    _report(job, manifests.read(job.output), model, timed=not session.profile.cross)


def _load(job: Job, manifest: Manifest) -> tuple[Model, Any]:
    if job.request.kind is Kind.THNEED:
        return thneed_engine.load(job.output), None
    with job.output.open("rb") as file:
        jit = stored.jit_in(file, manifest)
    inner = wrapping.inner_of(jit)
    engine = JitEngine(inner, manifest) if job.setup.profile.cross else loader.engine_for(inner, manifest, 1)
    return loader.model_of(job.request.name, manifest, engine), jit


def _report(job: Job, manifest: Manifest, model: Model, *, timed: bool) -> None:
    """For `scons report`. Times vary, so they stay out of the manifest."""
    if timed:
        peaks = costs.peaks_for(manifest) if job.is_reported else costs.Peaks()
        # Other jobs run beside this one, so for a report the faster of two runs counts.
        kernels = costs.of_a_step(model._engine, manifest, peaks, 1 + job.is_reported, min)
        events.send(slowest_kernels=sorted(kernels, key=lambda kernel: -kernel["ms"])[:SLOWEST_KERNELS])
    if job.request.warp:
        from . import warp_picture

        events.send(pictures=warp_picture.before_and_after(job.request.warp, model))
