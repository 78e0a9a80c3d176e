"""Adds the reference's test vectors, and makes the library and a shared one that this machine can open."""

from collections.abc import Sequence
from pathlib import Path

from ...formats import manifest as manifests
from ...job import Job
from ...library import targets
from ...package import library_vectors
from ...package.library import OWN, TWIN
from ...verify.cases import Case
from ..board import Board, Topic
from .linker import Linker


def has_twin(job: Job) -> bool:
    return (job.library_folder / TWIN).exists()


def runnable_of(job: Job) -> Path:
    """A static library's one object is linked as it is."""
    return job.library_folder / "runnable.so" if has_twin(job) or job.output.suffix == ".a" else job.output


def run(job: Job, board: Board) -> None:
    with_vectors(job, [plan.cases for plan, _ in board.wait_for(Topic.PLANS)])


def with_vectors(job: Job, cases: Sequence[Sequence[Case]]) -> None:
    manifest, folder = manifests.read(job.output), job.library_folder
    interfaces = [own.interface for own in manifest.variants]
    (folder / "vectors.h").write_text(library_vectors.source_of(cases, interfaces), encoding="utf-8")
    for path in (job.output, runnable_of(job)):
        path.unlink(missing_ok=True)  # this process may have it open
    linker, own = Linker(folder, manifest.target.platform), Linker(folder, targets.this_platform())
    compiled = linker.compile(OWN)
    (linker.archive if job.output.suffix == ".a" else linker.link)(compiled, job.output)
    if runnable_of(job) != job.output:
        own.link(own.compile(TWIN) if has_twin(job) else compiled, runnable_of(job))
