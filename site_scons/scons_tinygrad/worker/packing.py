"""Writes a traced JIT to the job's file, in the form that its callers expect."""

import dataclasses
import pickle
from typing import Any

import numpy as np

from ..adapter import capture, devices, machine_code, pickling, wrapping
from ..backends.tinygrad.tracing import Traced, arguments_for
from ..formats.manifest import Device, Interface, TensorSpec
from ..job import Job
from ..openpilot import containers, contracts, roles
from ..openpilot.containers import Container
from ..openpilot.roles import Call, Role
from ..runtime import native
from . import calling, handover
from .session import Session
from .source import Description


def write(job: Job, session: Session, traced: Traced, model: Description) -> None:
    if session.device == Device.QCOM and session.profile.cross:
        text = native.source_of("cache_flush.c")
        code = dataclasses.replace(session.host_clang, arch="arm64,generic").compile_all([text])[text]
        devices.attach_cache_flush(traced.jit, machine_code.program("cache_flush", code))
    if model.interface.checks_only_indices:
        capture.withhold_last_result(traced.jit)
    content, role = traced.jit, roles.named(job.request.role)
    outside = calling.as_given(model.interface, job.request, model.halves)
    if role and role.call is not Call.RETURNS:
        content = _wrapped(traced, outside, role)
    if role and role.is_described:
        content = {contracts.RUN_KEY: content, **_description(outside, model.properties, is_warp=not role.inputs)}
    if session.checks_on_host:
        (job.scratch / handover.TWINS_FILE).write_bytes(pickle.dumps(session.twins))
    _dump(job, content, role.container if role else Container.PICKLE, session.device)


def _wrapped(traced: Traced, outside: Interface, role: Role) -> Any:
    given = arguments_for(outside, by_keyword=True)
    results = dict(zip((spec.name for spec in outside.outputs), capture.results(traced.jit)))
    if role.call is Call.UPDATES:
        moves = [(given[name], results[output]) for name, output in outside.state.items()]
        return wrapping.wrapped(traced.jit, traced.arguments, given, [], moves, (results[outside.outputs[0].name],))
    buffers = list(calling.zeros(outside.outputs).values())
    return wrapping.wrapped(traced.jit, traced.arguments, given, buffers, list(zip(buffers, results.values())), None)


def _description(outside: Interface, properties: dict[str, str], *, is_warp: bool) -> dict[str, Any]:
    def described(specs: tuple[TensorSpec, ...]) -> dict[str, Any]:
        return {
            spec.name: (spec.shape, np.dtype(spec.dtype).str if is_warp else spec.dtype, str(spec.device))
            for spec in specs
        }

    if is_warp:
        return {"metadata": {}, "input_specs": described(outside.inputs)}
    input_shapes, output_shapes = (
        {spec.name: spec.shape for spec in side} for side in (outside.inputs, outside.outputs)
    )
    return {
        "metadata": {"metadata": properties, "input_shapes": input_shapes, "output_shapes": output_shapes},
        "input_specs": described(outside.inputs),
        "output_specs": described(outside.outputs),
    }


def _dump(job: Job, content: Any, container: Container, device: str) -> None:
    # Each artifact numbers its buffers from a place of its own, far from any that a process counts up to.
    first_number, opens_cpu = (int(job.key[:9], 16) + 1 << 24) + (1 << 60), device in devices.NEEDS_CPU
    if container is Container.PICKLE:
        with job.output.open("wb") as file:
            pickling.Pickler(file, first_number).write_whole(content, opens_cpu=opens_cpu)
        return
    with containers.writing(job.output) as writer:
        pickler = (
            pickling.ArenaPickler(writer.opcodes, first_number, device, writer.add_to_arena)
            if container is Container.ARENA
            else pickling.OutOfBandPickler(writer.opcodes, first_number, writer.add_buffer)
        )
        pickler.write_whole(content, opens_cpu=opens_cpu)
