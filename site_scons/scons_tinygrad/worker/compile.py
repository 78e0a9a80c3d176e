"""The compile phase: from the source to the artifact, and a manifest that is not yet verified."""

import gc
import json
import shutil
from dataclasses import replace

from .. import events
from ..backends import choice
from ..backends.base import Optimised
from ..compiler import dumping, pipeline
from ..formats.artifact import Kind
from ..formats.manifest import Manifest
from ..job import Job
from ..openpilot import roles
from ..program.call_form import call_form
from . import promise, recording, source, variants
from .board import Board, Topic
from .packaging import Packager

REPORT_FORMAT = 1


def run(job: Job, board: Board) -> None:
    request, backend, role = job.request, choice.opened(job), roles.named(job.request.role)
    if job.dump_folder:
        shutil.rmtree(job.dump_folder, ignore_errors=True)
        dumping.start(job.dump_folder)
    jobs = variants.of(job)
    graphs, models = source.read_variants(jobs, board)
    forms = [
        call_form(
            own.interface, by_keyword=request.by_keyword, role=role, halves=own.halves, warp_device=request.warp_device
        )
        for own in models
    ]
    events.send(progress="planning the kernels")
    with source.suggesting_cuts(jobs[0]):
        optimised = [
            Optimised(
                pipeline.optimised(graphs.pop(0), job.halves, promise.kept_from_halves(own, board), model.in_bfloat16),
                model.interface,
                form,
            )
            for own, model, form in zip(jobs, models, forms)
        ]
        if job.tools.beam:
            backend.tune(optimised)
            return
        program = backend.plan(optimised)
    dumping.kernels(program)
    board.post(Topic.USES_WINOGRAD, any(launch.name.startswith("winograd") for launch in program.every_launch))
    del optimised  # the program has its own copy of most weights
    gc.collect()
    packager = Packager(job, forms, models[0].properties)
    code = backend.compile(program)
    twin = None if job.tools.profile.compile_only else backend.emulate(program)
    stats = recording.stats_of(program, backend.caches, is_ours=backend.writes_its_own_kernels)
    for own, own_stats in zip(jobs, stats):
        with variants.blamed(own):
            recording.check_budget(own, own_stats)
    target = replace(backend.target(), platform=job.tools.profile.platform if request.kind is Kind.LIBRARY else "")
    if job.tools.profile.compile_only:
        name = job.tools.flags.get("DEV", f"{target.device}::{target.arch}")
        job.output.write_text(json.dumps({"format": REPORT_FORMAT, "target": name, **stats[0]}, indent=1) + "\n")
        return
    events.send(progress="writing the artifact")
    recorded = [recording.manifest_of(*own, target) for own in zip(jobs, models, program.variants, stats)]
    manifest, twin = packager.write(Manifest.joined(recorded), program, code, twin)
    manifest.write(job.output)
    board.post(Topic.TWIN, twin)
    board.post(Topic.CALL_FORMS, forms)
