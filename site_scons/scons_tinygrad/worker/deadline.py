"""The deadline phase: loads a finished artifact as the robot will, and times its calls."""

from .. import events
from ..formats import manifest as manifests
from ..job import Job
from ..runtime import loader, timing
from .board import Board


def run(job: Job, board: Board) -> None:
    deadline = job.request.deadline
    assert deadline is not None
    for model, manifest in zip(loader.load(job.output)._variants(), manifests.read(job.output).variants):
        p99 = timing.check_deadline(model, manifest, deadline)
        title = " ".join(filter(None, [job.request.name, manifest.variant.label]))
        events.send(note=f"{title}: p99 is {p99:.3g} ms, within its deadline of {deadline}.")
