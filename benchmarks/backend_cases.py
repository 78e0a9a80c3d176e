"""Runs the onnx package's backend node cases through the worker, and counts the right, the refused and the wrong.

Usage: python -m benchmarks.backend_cases [--profile NAME] [--no-optimize] [PATTERN]

Each case goes through the phases of a real build (compile, then verify against onnxruntime), then `load`, and is
compared with the case's own expected outputs. Only SCons is left out. Inputs that an operator takes as settings, such
as Reshape's shape, become constants, as exporters write them. It exits non-zero if any case is wrong.
"""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import scons_tinygrad
from scons_tinygrad import profiles
from scons_tinygrad.host import cores
from scons_tinygrad.job import EVENT_PREFIX, Job, Request
from scons_tinygrad.tool import process, recipe, settings
from scons_tinygrad.tool.project import Project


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
    finally:
        os._exit(1)


def succeeds(function, log):
    return os.waitpid(forked(function, log), 0)[1] == 0


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def write_case(case, folder):
    """Returns the inputs that are left, and the expected outputs."""
    from scons_tinygrad.adapter import operators

    graph, (given, expected) = case.model.graph, case.data_sets[0]
    inputs = {value.name: data for value, data in zip(graph.input, given)}
    for node in graph.node:
        for index in operators.constant_inputs(node.op_type):
            if index < len(node.input) and node.input[index] in inputs and len(inputs) > 1:
                graph.initializer.append(
                    onnx.numpy_helper.from_array(as_array(inputs.pop(node.input[index])), node.input[index])
                )
    onnx.save(case.model, folder / "m.onnx")
    return inputs, dict(zip((value.name for value in graph.output), expected))


def compare(case, artifact, inputs, expected):
    model = scons_tinygrad.load(artifact)
    try:
        actual = model({name: np.asarray(as_array(data), model.inputs[name].dtype) for name, data in inputs.items()})
    except scons_tinygrad.Error as error:
        print(f"{EVENT_PREFIX}{json.dumps({'error': str(error)})}", flush=True)
        raise
    declared = (value.type.tensor_type.elem_type for value in (*case.model.graph.input, *case.model.graph.output))
    tolerance = 1e-2 if onnx.TensorProto.FLOAT16 in declared else 1e-4
    for name, wanted in ((name, as_array(data)) for name, data in expected.items()):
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
    from scons_tinygrad.worker import phases

    log, (inputs, expected) = folder / "log", write_case(case, folder)
    request = dataclasses.replace(template.request, onnx=folder / "m.onnx")
    job = dataclasses.replace(template, request=request, output=folder / "m.pkl")
    built = all(succeeds(lambda phase=phase: phases.run(phase, job), log) for phase in phases.of(job))
    right = built and succeeds(lambda: compare(case, job.output, inputs, expected), log)
    errors = re.findall(f'{EVENT_PREFIX}({{"error".*)', log.read_text())
    verdict = "right" if right else "refused" if errors else "wrong"
    detail = json.loads(errors[0])["error"] if errors else "" if right else log.read_text().splitlines()[-1]
    if right:
        detail = json.loads(Path(f"{job.output}.json").read_text())["verification"]["reference"] or "nothing"
    (folder / "result").write_text(json.dumps([verdict, detail]))


def template_job(scratch, options):
    profile = dataclasses.replace(profiles.resolve(options.profile, {}), optimize=not options.no_optimize)
    environment = type("Environment", (dict,), {"Dir": lambda *_: argparse.Namespace(abspath=str(scratch))})()
    request, project = Request("model", "m.pkl"), Project(scratch, writes=False, cleans=False, silent=True)
    made = recipe.make(project, request, profile, settings.read(environment))
    return Job(request, made.shared_key, None, scratch / "m.pkl", scratch, made.setup)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--no-optimize", action="store_true")
    options, counts, references, running = parser.parse_args(), Counter(), Counter(), {}
    with warnings.catch_warnings(action="ignore"):
        cases = importlib.import_module("onnx.backend.test.case.node").collect_testcases()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        template = template_job(scratch, options)
        os.environ.update(process.environment(template))
        for module in ("compile", "reference", "verify", "model"):
            importlib.import_module(f"scons_tinygrad.worker.{module}")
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

        for case in (case for case in cases if re.search(options.pattern, case.name)):
            folder = scratch / case.name
            folder.mkdir(exist_ok=True)
            running[forked(lambda case=case, folder=folder: run_case(case, template, folder), folder / "log")] = folder
            if len(running) >= cores.count():
                collect()
        while running:
            collect()
    print(f"onnx {onnx.__version__}: {counts['right']} right, {counts['refused']} refused, {counts['wrong']} wrong")
    print(f"The right ones were checked against {', '.join(f'{name} ({count})' for name, count in references.items())}")
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
