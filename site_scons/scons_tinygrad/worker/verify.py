"""The verify phase: load the artifact in a process that never saw the trace, and compare it with a reference."""

import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..adapter import capture, pickling, tensors
from ..artifact import manifest as manifests
from ..artifact.manifest import Manifest
from ..errors import Error
from ..job import Job
from ..runtime import compare, loader, recorded, samples, thneed_engine, vectors
from ..runtime.jit_engine import JitEngine
from ..runtime.model import Model
from ..runtime.onnx_reference import OnnxReference, Unavailable
from ..runtime.recorded import Arrays
from . import events, warp_reference
from .compile import TWINS_FILE
from .session import Session

SEEDS = (1, 2)
SLOWEST_KERNELS = 8
_WAYS_OUT = (
    "The last good artifact is kept. Try another tinygrad or profile or, if that is only rounding, raise `tolerance`."
)


def run(job: Job) -> None:
    request, manifest = job.request, manifests.read(job.output)
    rule = compare.Rule(
        "pixels" if request.warp else "scale" if request.tolerance is None else "given",
        manifest.verification["tolerance"],
    )
    twins = job.scratch / TWINS_FILE
    session = Session(job, pickle.loads(twins.read_bytes()) if twins.exists() else None)
    known_good = (
        recorded.read_known_good(request.known_good, manifest.inputs, manifest.outputs) if request.known_good else []
    )
    real = recorded.read_inputs(request.inputs, manifest.inputs, manifest.state) if request.inputs else []
    seeded = [samples.for_artifact(manifest, seed) for seed in SEEDS]
    name, expected = _expectations(job, session, [*seeded, *real], has_known_good=bool(known_good))
    usable = [outputs is not None and _has_no_nan(outputs) for outputs in expected[: len(SEEDS)]]
    # Seeded inputs can lie outside a model's domain, and engines treat NaN each in their own way.
    cases = [
        (inputs, outputs, rule, name)
        for index, (inputs, outputs) in enumerate(zip([*seeded, *real], expected))
        if outputs is not None and (index >= len(SEEDS) or usable[index])
    ]
    cases += [
        (inputs, outputs, compare.Rule("element", request.known_good_tolerance), "the known-good outputs")
        for inputs, outputs in known_good
    ]
    if not cases:
        raise Error(
            f"{name} gives NaN on seeded inputs, so nothing can be checked. Give real ones with inputs='FILE.npz'."
        )

    model, jit = _load(job, manifest)
    errors: dict[str, float] = {}
    for index, (inputs, outputs, case_rule, source) in enumerate(cases):
        try:
            # The first sample goes the way openpilot calls a pickle, and the others through the loader.
            directly = index == 0 and len(cases) > 1 and jit is not None
            actual = _called_directly(jit, manifest, inputs) if directly else model(inputs)
            found = compare.check(actual, outputs, case_rule, model.slices)
        except Error as error:
            remedy = (
                _WAYS_OUT
                if case_rule is rule
                else "If the model has changed, update them with `scons-tinygrad known-good`."
            )
            raise Error(f"verification against {source} failed: {error}. {remedy}") from None
        errors = {output: max(errors.get(output, 0), float(f"{error:.2g}")) for output, error in found.items()}

    stored = [
        vectors.record(seed, outputs or model(inputs), rule)
        for seed, inputs, outputs, is_usable in zip(SEEDS, seeded, expected, usable)
        if is_usable or name == "known-good outputs"
    ]
    verification = {
        "reference": name,
        "rule": rule.kind,
        "tolerance": rule.tolerance,
        "errors": errors,
        "samples": len(cases),
        "known_good": bool(known_good),
        "checked_on_host": session.profile.cross,
        "checked_on_target": not session.profile.cross,
    }
    replace(manifest, verification=verification, vectors=tuple(stored)).write(job.output)
    _report(job, model, timed=not session.profile.cross)


def _has_no_nan(outputs: Arrays) -> bool:
    """Infinities are left to the comparison: a mask may hold them on purpose."""
    return not any(array.dtype.kind == "f" and np.isnan(array).any() for array in outputs.values())


def _expectations(
    job: Job, session: Session, inputs: list[Arrays], *, has_known_good: bool
) -> tuple[str, list[Arrays | None]]:
    request = job.request
    if request.warp:
        return "numpy", [warp_reference.run(request.warp, sample) for sample in inputs]
    assert request.onnx is not None
    try:
        return "onnxruntime", _attempts(OnnxReference(request.onnx), inputs)
    except Unavailable as cause:
        name = "known-good outputs" if has_known_good else "the un-jitted graph"
        events.send(note=f"{request.onnx.name}: {cause}, so it is checked against {name}.")
    if has_known_good:
        return name, [None] * len(inputs)
    from . import model

    graph, interface = model.read(request, session.device)
    runner = model.tensor_graph(graph, session)
    return name, [model.run_unjitted(runner, interface, sample) for sample in inputs]


def _attempts(reference: Callable[[Arrays], Arrays], inputs: list[Arrays]) -> list[Arrays | None]:
    """A seeded sample may be refused, as long as another sample is taken."""
    results: list[Arrays | None] = []
    for index, sample in enumerate(inputs):
        try:
            results.append(reference(sample))
        except Unavailable:
            if index >= len(SEEDS) or (index == len(inputs) - 1 and not any(results)):
                raise
            results.append(None)
    return results


def _load(job: Job, manifest: Manifest) -> tuple[Model, Any]:
    if job.request.kind == "thneed":
        return thneed_engine.load(job.output), None
    with job.output.open("rb") as file:
        jit = pickling.load(file)
    engine = JitEngine(jit, manifest) if job.how.profile.cross else loader.engine_for(jit, manifest, 1)
    return loader.model_of(job.request.name, manifest, engine), jit


def _called_directly(jit: Any, manifest: Manifest, inputs: Arrays) -> Arrays:
    results = [tensors.buffer_of(tensor) for tensor in capture.results(jit)]
    values = {spec.name: tensors.from_numpy(inputs[spec.name], spec.device) for spec in manifest.inputs}
    if manifest.warp:
        jit(*values.values())
    elif "self" in values:
        capture.enqueue(jit, [values[name] for name in sorted(values)])
    else:
        jit(**values)
    return {spec.name: tensors.read(buffer, spec.shape, spec.dtype) for spec, buffer in zip(manifest.outputs, results)}


def _report(job: Job, model: Model, *, timed: bool) -> None:
    """For `scons report`. Times vary, so they stay out of the manifest."""
    if timed:
        # Other jobs run beside this one, so the faster of two runs counts.
        runs = zip(model._engine.kernel_times(), model._engine.kernel_times())
        times = sorted(
            (min(pair, key=lambda kernel: kernel.seconds) for pair in runs), key=lambda kernel: -kernel.seconds
        )
        events.send(
            step_seconds=sum(kernel.seconds for kernel in times),
            slowest=[[kernel.name, kernel.seconds] for kernel in times[:SLOWEST_KERNELS]],
        )
    if job.request.warp:
        from . import warp_picture

        events.send(pictures=warp_picture.before_and_after(job.request.warp, model))
