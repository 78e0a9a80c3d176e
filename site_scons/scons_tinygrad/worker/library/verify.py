"""Calls the library in a process that never saw the compile."""

from dataclasses import replace

from ... import events
from ...formats import manifest as manifests
from ...formats.artifact import weights_path
from ...formats.manifest import Piece
from ...host import cores
from ...job import Job
from ...package import library_vectors
from ...runtime import loader
from ...runtime.library_engine import Library
from ...runtime.variants import model_for
from .. import checking
from ..board import Board
from . import link


def run(job: Job, board: Board) -> None:
    manifest = manifests.read(job.output)
    with cores.borrow(job.lock_folder, cores.count()) as spare:
        # On two threads at least, so that the sharing of tasks is always checked.
        threads = min(max(spare + 1, 2), loader.MAX_THREADS)
        weights = weights_path(job.output) if manifest.weights else None
        library = Library(link.runnable_of(job), manifest, threads, weights, is_tested=False)
        models = [model_for(job.request.name, *own)._padded() for own in zip(manifest.variants, library.engines())]
        on_target = not link.has_twin(job)
        cases, have_changed = checking.verify(job, board, manifest, models, [None] * len(models), on_target=on_target)
        if have_changed:
            link.with_vectors(job, cases)
            replace(manifests.read(job.output), file=Piece.of(job.output)).write(job.output)
        if any(map(library_vectors.cases_among, cases)):
            events.send(progress="verify, the self-test")
            (Library(link.runnable_of(job), manifest, threads, weights) if have_changed else library).self_test()
