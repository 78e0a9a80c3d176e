"""Builds with as much of tinygrad's internals as works with the job's tinygrad, down to none.

Each level must first pass a probe, which builds and verifies a tiny warp in processes of its own.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

from .. import events
from ..cache.kernels import KernelCache
from ..formats import frames, warp
from ..formats.artifact import Extras, Kind
from ..job import Job
from ..request import Request
from .phases import Outcome, Status, run_all

NEWEST_THAT_WORKS = "0.14.0, or a commit up to a9069c177 of 22 August 2026"
_LOST = {
    Extras.ARITHMETIC: "the kernel cache, tuning and counts of kernels",
    Extras.NONE: "the kernel cache, tuning, counts of kernels and our mends to its arithmetic",
}


def run_with_what_works(job: Job) -> Outcome:
    setup = job.setup
    needs_internals = setup.profile.cross or setup.beam
    for extras in [Extras.ALL] if needs_internals else Extras:
        attempt = replace(job, toolset=replace(setup, extras=extras))
        probed = Outcome(Status.DONE) if extras is Extras.NONE else _probe(attempt)
        if probed.status in (Status.REFUSED, Status.UNFORESEEN):
            print(f"The probe of the extras '{extras}' failed: {probed.message}", flush=True)
            outcome = probed
            continue
        outcome = run_all(attempt) if probed.status is Status.DONE else probed
        if outcome.status is Status.DONE and extras is not Extras.ALL:
            events.send(note=f"{setup.tinygrad} does not work with {_LOST[extras]}; building without.")
        if outcome.status is not Status.UNFORESEEN or setup.profile.cross:
            return outcome
    if setup.beam:
        events.send(note=f"{setup.tinygrad} does not work with tuning; building without.")
        return Outcome(Status.DONE)
    if setup.profile.cross:
        cause = outcome.message.removesuffix(" Try another tinygrad or profile.")
        return Outcome(
            Status.REFUSED,
            f"profile {setup.profile.name} does not work with {setup.tinygrad}: {cause} "
            f"The newest tinygrad that works is {NEWEST_THAT_WORKS}, and the oldest is of 2 July. "
            "Use one of those, or a native profile.",
        )
    return outcome


def _probe(job: Job) -> Outcome:
    """Only a success is remembered, since a library that the extras need may be installed later."""
    setup = job.setup
    cache = KernelCache(setup.kernel_cache, setup.kernel_salt)
    key = f"probe {setup.extras} {setup.backend} {setup.profile.optimize} {setup.profile.compile_only}"
    if cache.get(key):
        return Outcome(Status.DONE)
    request = Request(Kind.WARP, "probe", warp=warp.Warp(frames.frame_of((4, 4), "packed"), 2, 2))
    output, tools = Path(tempfile.mkdtemp(dir=job.scratch), "probe.pkl"), replace(setup, beam=0, container_writer=None)
    with events.muted():
        outcome = run_all(Job(request, job.key, {}, output, job.lock_folder, tools))
    if outcome.status is Status.DONE:
        cache.put(key, b"passed")
    return outcome
