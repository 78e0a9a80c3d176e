"""A failed job again, without the fast path that is to blame."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ..formats import frames, warp
from ..formats.manifest import Kind
from ..job import Job, Request, Setup, Toolset
from . import events


def after_failure(job: Job, run: Callable[[Job], int]) -> Job | None:
    """The same job with less asked of tinygrad, if a tiny job shows that to be the remedy. `run` gives a status."""
    plainer = list(_plainer(job.setup)) if job.tinygrad_setup and not job.setup.beam else []
    with events.muted():
        if not plainer or not run(_tiny(job, job.setup)):
            return None
        setup, lost = next(((setup, lost) for setup, lost in plainer if not run(_tiny(job, setup))), (None, ""))
    if setup is None:
        return None
    events.send(error="", note=f"{setup.tinygrad} does not work with {lost}; building without.")
    return _afresh(job, setup)


def without_winograd(job: Job) -> Job:
    direct = replace(job.tools, profile=replace(job.tools.profile, winograd=False))
    return _afresh(replace(job, failed_with_winograd=True), direct)


def _afresh(job: Job, tools: Toolset) -> Job:
    from . import handover  # which needs numpy, as a job that only describes a model does not

    job.output.unlink(missing_ok=True)
    handover.clear(job)
    return replace(job, toolset=tools)


def _plainer(setup: Setup) -> Iterator[tuple[Setup, str]]:
    """Each with what it gives up, the least first. A cross-build is checked through our lowering, so it keeps that."""
    ours, lowering = "our kernels", "the kernel cache and tuning"
    plain = replace(setup, profile=replace(setup.profile, optimize=False))
    if not setup.profile.cross:
        yield replace(setup, lowers=False), lowering
    if plain != setup:
        yield plain, ours
        if not setup.profile.cross:
            yield replace(plain, lowers=False), f"{ours}, {lowering}"


def _tiny(job: Job, setup: Setup) -> Job:
    request = Request(Kind.WARP, "trial", warp=warp.Warp(frames.frame_of((4, 4), "packed"), 2, 2))
    return Job(request, job.key, None, Path(tempfile.mkdtemp(dir=job.scratch), "trial.pkl"), job.lock_folder, setup)
