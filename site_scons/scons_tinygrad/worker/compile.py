"""The compile phase: from the source to the artifact, and a manifest that is not yet verified."""

import gc
import json
import shutil
from dataclasses import replace

from ..backends import choice
from ..compiler import dumping
from ..formats.artifact import Kind
from ..job import Job
from ..openpilot import roles
from ..program.call_form import call_form
from . import recording, source
from .board import Board, Topic
from .packaging import Packager

REPORT_FORMAT = 1


def run(job: Job, board: Board) -> None:
    request, backend, role = job.request, choice.opened(job), roles.named(job.request.role)
    if job.dump_folder:
        shutil.rmtree(job.dump_folder, ignore_errors=True)
        dumping.start(job.dump_folder)
    with source.suggesting_cuts(job):
        graph, model = source.optimised(job, board)
        form = call_form(
            model.interface,
            by_keyword=request.by_keyword,
            role=role,
            halves=model.halves,
            warp_device=request.warp_device,
        )
        if job.tools.beam:
            backend.tune(graph, model.interface, form)
            return
        program = backend.plan(graph, model.interface, form)
    dumping.kernels(program)
    board.post(Topic.USES_WINOGRAD, any(launch.name.startswith("winograd") for launch in program.launches))
    del graph  # the program has its own copy of most weights
    gc.collect()
    packager = Packager(job, form, model.properties)
    code = backend.compile(program)
    twin = None if job.tools.profile.compile_only else backend.emulate(program)
    stats = recording.stats_of(program, backend.caches, is_ours=backend.writes_its_own_kernels)
    recording.check_budget(job, stats)
    target = replace(backend.target(), platform=job.tools.profile.platform if request.kind is Kind.LIBRARY else "")
    if job.tools.profile.compile_only:
        name = job.tools.flags.get("DEV", f"{target.device}::{target.arch}")
        job.output.write_text(json.dumps({"format": REPORT_FORMAT, "target": name, **stats}, indent=1) + "\n")
        return
    manifest, twin = packager.write(recording.manifest_of(job, model, program, target, stats), program, code, twin)
    manifest.write(job.output)
    board.post(Topic.TWIN, twin)
    board.post(Topic.CALL_FORM, form)
