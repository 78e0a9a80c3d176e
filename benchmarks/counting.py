"""Puts many small models through a build's phases and `load`, and counts the right, the refused and the wrong.

Only SCons is left out, and each process is forked with its imports done.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import SCons.Node.FS

import scons_tinygrad
from scons_tinygrad import events, profiles
from scons_tinygrad.formats.artifact import Kind
from scons_tinygrad.host import cores
from scons_tinygrad.job import EVENT_PREFIX, Job
from scons_tinygrad.request import Request
from scons_tinygrad.tool import process, recipe, settings
from scons_tinygrad.tool.project import Project
from scons_tinygrad.worker import phases
from scons_tinygrad.worker.board import Board
from scons_tinygrad.worker.phases import Outcome, Status

COMPILER_MODULES = (
    "compiler.frontend.onnx_model",
    "backends.cpu.backend",
    "backends.tinygrad.backend",
    "verify.reference.model",
)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: dict
    rtol: float = 1e-3
    atol: float = 1e-5


def forked(function, log):
    """Starts a child whose output goes to the log."""
    if child := os.fork():
        return child
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    try:
        function()
        os._exit(0)
    except SystemExit as stop:
        os._exit(stop.code)
    finally:
        os._exit(1)


def status_of(function, log):
    return os.waitstatus_to_exitcode(os.waitpid(forked(function, log), 0)[1])


def builds(job):
    if job.tinygrad_setup:  # whose phases cannot share a process
        outcome = phases.run_all(job)
    else:
        board = Board()
        outcomes = (phases.run(phase, job, board) for phase in phases.of(job))
        outcome = next((outcome for outcome in outcomes if outcome.status is not Status.DONE), Outcome(Status.DONE))
    if outcome.status is Status.WINOGRAD_FAILED:
        return builds(job.without_winograd())
    if outcome.status is not Status.DONE:
        events.send(error=outcome.message)
        sys.exit(1)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def compare(case, artifact, precision):
    model = scons_tinygrad.load(artifact)
    try:
        actual = model(
            {name: np.asarray(as_array(data), model.inputs[name].dtype) for name, data in case.inputs.items()}
        )
    except scons_tinygrad.Error as error:
        print(f"{EVENT_PREFIX}{json.dumps({'error': str(error)})}", flush=True)
        raise
    declared = (value.type.tensor_type.elem_type for value in (*case.model.graph.input, *case.model.graph.output))
    has_16_bits = not {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16}.isdisjoint(declared)
    tolerance = 1e-2 if has_16_bits or precision else 1e-4
    for name, data in case.expected.items():
        wanted = as_array(data)
        wanted = wanted.astype(np.float32) if wanted.dtype.name == "bfloat16" else wanted
        scale = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0) if wanted.dtype.kind == "f" else 0
        try:
            assert actual[name].shape == wanted.shape
            np.testing.assert_allclose(
                actual[name],
                wanted.astype(actual[name].dtype),
                case.rtol * bool(scale),
                max(case.atol, tolerance * scale),
            )
        except AssertionError as error:
            print(" ".join(str(error).split())[:400], flush=True)
            raise


def run_case(case, template, folder):
    log = folder / "log"
    onnx.save(case.model, folder / "m.onnx")
    request = dataclasses.replace(template.request, onnx=folder / "m.onnx")
    job = dataclasses.replace(template, request=request, output=folder / "m.pkl")
    right = not status_of(lambda: builds(job), log) and not status_of(
        lambda: compare(case, job.output, request.precision), log
    )
    errors = re.findall(f'{EVENT_PREFIX}({{"error".*)', log.read_text())
    verdict = "right" if right else "refused" if errors else "wrong"
    detail = json.loads(errors[0])["error"] if errors else "" if right else log.read_text().splitlines()[-1]
    if right:
        checked = json.loads(Path(f"{job.output}.json").read_text())["verification"]
        detail = checked["reference"] or "nothing"
        if "failed_with_winograd" in checked:
            detail += " after failing with Winograd"
    (folder / "result").write_text(json.dumps([verdict, detail]))


def template_job(scratch, options):
    profile = dataclasses.replace(profiles.resolve(options.profile, {}), optimize=not options.no_optimize)
    environment = type("Environment", (dict,), {"fs": SCons.Node.FS.FS(str(scratch))})()
    request, project = (
        Request(Kind.MODEL, "m.pkl", precision=options.precision),
        Project(scratch, writes=False, cleans=False, silent=True, is_interactive=False),
    )
    made = recipe.make(project, request, profile, settings.read(environment))
    return Job(request, made.shared_key, {}, scratch / "m.pkl", scratch, made.setup)


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--profile", default="cpu")
    made.add_argument("--no-optimize", action="store_true")
    made.add_argument("--precision", choices=["fp16"])
    return made


def count(cases, options):
    counts, references, running = Counter(), Counter(), {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        template = template_job(scratch, options)
        os.environ.update(process.environment(template))
        for module in (*(f"worker.{phase}" for phase in phases.of(template)), *COMPILER_MODULES):
            importlib.import_module(f"scons_tinygrad.{module}")
        for module in ("onnxruntime", "onnx.reference.ops", "tinygrad.runtime.ops_cpu"):
            importlib.import_module(module)

        def collect():
            folder = running.pop(os.wait()[0])
            verdict, detail = "wrong", "the harness failed"
            with contextlib.suppress(OSError):
                verdict, detail = json.loads((folder / "result").read_text())
            counts[verdict] += 1
            if verdict == "right":
                references[detail] += 1
            else:
                print(f"{verdict}: {folder.name}: {detail[:300]}", flush=True)
            shutil.rmtree(folder)

        for case in cases:
            folder = scratch / case.name
            folder.mkdir(exist_ok=True)
            running[forked(lambda case=case, folder=folder: run_case(case, template, folder), folder / "log")] = folder
            if len(running) >= cores.count():
                collect()
        while running:
            collect()
    print(f"onnx {onnx.__version__}: {counts['right']} right, {counts['refused']} refused, {counts['wrong']} wrong")
    print(f"The right ones were checked against {', '.join(f'{name} ({count})' for name, count in references.items())}")
    return counts
