"""Calls the library in a process that never saw the compile."""

from dataclasses import replace

from ...formats import manifest as manifests
from ...formats.manifest import Piece
from ...host import cores
from ...job import Job
from ...package import library_vectors
from ...runtime import loader
from ...runtime.library_engine import LibraryEngine
from ...runtime.model import Model
from .. import checking
from ..board import Board
from . import link


def run(job: Job, board: Board) -> None:
    manifest = manifests.read(job.output)
    with cores.borrow(job.lock_folder, cores.count()) as spare:
        # On two threads at least, so that the sharing of tasks is always checked.
        threads = min(max(spare + 1, 2), loader.MAX_THREADS)
        engine = LibraryEngine(link.runnable_of(job), manifest, threads)
        model = Model._of(job.request.name, manifest, engine)._padded()
        cases, have_changed = checking.verify(job, board, manifest, model, on_target=not link.has_twin(job))
        if have_changed:
            link.with_vectors(job, cases)
            replace(manifests.read(job.output), file=Piece.of(job.output)).write(job.output)
        if library_vectors.cases_among(cases):
            (LibraryEngine(link.runnable_of(job), manifest, threads) if have_changed else engine).self_test()
