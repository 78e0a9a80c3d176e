"""The compile phase: from the source to the artifact, and a manifest that is not yet verified."""

import functools
import gc
import json
import shutil
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends import choice, tools
from ..compiler import dumping
from ..formats.artifact import Device, Kind
from ..formats.manifest import Manifest, Piece
from ..host import cpu
from ..job import Job
from ..openpilot import contracts, roles
from ..openpilot.containers import Container
from ..program import Program
from ..program.call_form import CallForm, call_form
from ..program.file import Kernels, all_but_the_weights
from . import recording, source
from .board import Board, Topic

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
    code = backend.compile(program)
    twin = None if job.tools.profile.compile_only else backend.emulate(program)
    stats = recording.stats_of(program, backend.caches, is_ours=backend.writes_its_own_kernels)
    recording.check_budget(job, stats)
    target = replace(backend.target(), platform=job.tools.profile.platform if request.kind is Kind.LIBRARY else "")
    if job.tools.profile.compile_only:
        name = job.tools.flags.get("DEV", f"{target.device}::{target.arch}")
        job.output.write_text(json.dumps({"format": REPORT_FORMAT, "target": name, **stats}, indent=1) + "\n")
        return
    manifest = recording.manifest_of(job, model, program, target, stats)
    described = functools.partial(_described, form, role, model.properties)
    container = role.container if role else Container.PICKLE
    if not isinstance(code, Kernels):
        if request.kind is Kind.THNEED:
            from ..package import thneed

            thneed.write(job.output, program)
        else:
            from ..package import jit_pickle

            del program  # the JIT has its own copy of the weights
            jit_pickle.write(job, code, form, described, container)
    elif request.kind is Kind.LIBRARY:
        from ..package import library

        library.write_sources(job.library_folder, manifest, program, code, twin)
        job.output.touch()
    else:
        from ..package import program_pickle

        start = all_but_the_weights(program, code, tools.runtimes_for(job, code, _machines_of(job, manifest)), form)
        place = program_pickle.write(job.output, start, program.weights(), described, container)
        manifest, twin = replace(manifest, program=place), twin and _twin_file(job, program, twin)
    board.post(Topic.TWIN, twin)
    board.post(Topic.CALL_FORM, form)
    # The others are hashed while they are verified.
    size = job.output.stat().st_size
    piece = Piece.of(job.output) if request.kind is Kind.THNEED else Piece(job.output.name, size, "")
    replace(manifest, file=piece).write(job.output)


def _machines_of(job: Job, manifest: Manifest) -> list[str]:
    """One generation of GPU may sit beside either kind of CPU."""
    if manifest.target.device == Device.CPU:
        return [manifest.target.arch.partition(",")[0]]
    return ["arm64", "x86_64"] if job.tools.profile.cross else [cpu.machine()]


def _twin_file(job: Job, program: Program, twin: Kernels) -> bytes:
    return all_but_the_weights(program, twin, tools.runtimes_for(job, twin, [cpu.machine()]))


def _described(form: CallForm, role: roles.Role | None, properties: dict[str, str], jit: Any) -> Any:
    """Returns what the pickle holds: the JIT, or for September's daemons a dict that also describes it."""
    if not (role and role.is_described):
        return jit
    if not role.inputs:
        inputs = {name: (shape, np.dtype(dtype).str, device) for name, (shape, dtype, device) in form["inputs"].items()}
        return {contracts.RUN_KEY: jit, "metadata": {}, "input_specs": inputs}
    input_shapes, output_shapes = (
        {name: own[0] for name, own in side.items()} for side in (form["inputs"], form["outputs"])
    )
    return {
        contracts.RUN_KEY: jit,
        "metadata": {"metadata": properties, "input_shapes": input_shapes, "output_shapes": output_shapes},
        "input_specs": form["inputs"],
        "output_specs": form["outputs"],
    }
