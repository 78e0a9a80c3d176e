"""Reads what a job compiles, a model or a warp, into a Graph with its interface."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .. import events
from ..errors import Error, NodesRefused
from ..formats.artifact import Device, Kind
from ..formats.manifest import CHECKS, GENERATOR, LENGTHS, Interface
from ..formats.model_file import ModelFile
from ..formats.onnx_order import opset_of
from ..formats.precision import Halves, Precision, halves_on
from ..job import Job
from ..openpilot import roles
from . import variants
from .board import Board, Topic

if TYPE_CHECKING:
    from ..compiler.frontend.opened import OpenedModel
    from ..compiler.ir.graph import Graph

MAX_METADATA_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Description:
    interface: Interface
    slices: dict[str, slice] = field(default_factory=dict)
    properties: dict[str, str] = field(default_factory=dict)
    halves: frozenset[str] = frozenset()  # the inputs and outputs that the interface widens
    in_bfloat16: frozenset[str] = frozenset()  # the ONNX nodes that the model declares so


def open_model(job: Job, file: ModelFile | None = None) -> OpenedModel:
    from ..compiler.frontend.opened import OpenedModel

    return OpenedModel(file or job.model, job.request.cut)


@contextlib.contextmanager
def suggesting_cuts(job: Job, file: ModelFile | None = None) -> Iterator[None]:
    try:
        yield
    except NodesRefused as refusal:
        outputs = open_model(job, file).outputs_before(refusal.nodes)
        raise Error(f"{refusal} Or cut it off with outputs={outputs}." if outputs else str(refusal)) from None


def read_variants(jobs: Sequence[Job], board: Board) -> tuple[list[Graph], list[Description]]:
    """The reference is told their interfaces."""
    graphs, models = [], []
    for job in jobs:
        with variants.blamed(job), suggesting_cuts(job):
            variants.report(job, "reading the model")
            graph, model = read(job)
            job.request.tolerances([spec.name for spec in model.interface.outputs])  # refuses a wrong name early
        graphs.append(graph)
        models.append(model)
    variants.check_state(interfaces := [model.interface for model in models])
    board.post(Topic.INTERFACES, interfaces)
    return graphs, models


def read(job: Job, file: ModelFile | None = None) -> tuple[Graph, Description]:
    from ..compiler import interface
    from ..compiler.frontend.ranges import Ranges
    from ..compiler.ir.dtypes import HALF

    request, device = job.request, job.tools.profile.device
    if request.warp:
        from ..compiler.frontend import warps

        return warps.graph_of(request.warp), Description(request.warp.interface(device))
    model, is_thneed, role = open_model(job, file), request.kind is Kind.THNEED, roles.named(request.role)
    if role:
        role.check_opset(opset_of(model.proto))
    _check_range_of_bfloat16(job, model)
    state = None if request.state is None else [*request.state, *request.variant.reads]
    ranges = Ranges(request.variant, request.state or {}) if request.variant.dimensions else None
    slices, imported = model.slices(), model.imported(model.inputs() if is_thneed or role else state, ranges)
    if (is_thneed or role) and GENERATOR in imported.graph.inputs:
        raise Error(
            "it has random operators, which openpilot cannot seed. Export it with its random numbers as an input."
        )
    host = Device.NPY if request.kind is Kind.MODEL else device
    found = interface.of_model(imported, request.state, device, host, request.variant)
    if (is_thneed or role) and found.checks_only_indices:  # openpilot's runners read no checks
        imported = imported.failing_with_nans(found.state)
        found = interface.of_model(imported, request.state, device, host)
    if is_thneed and found != found.without_empty():
        raise Error("one of its inputs or outputs is empty, which a thneed cannot say. Export the model without it.")
    if is_thneed and imported.graph.outputs.keys() & {LENGTHS, CHECKS}:
        remedy = imported.how_to_fix_sizes() or "Cut that off with outputs=[...]."
        raise Error(f"one of its sizes depends on the data, which a thneed cannot say. {remedy}")
    ends = imported.graph.inputs | imported.graph.outputs
    halves = frozenset(name for name, value in ends.items() if value.dtype == HALF)
    found = role.placed(found, slices, device) if role else found
    return imported.graph, Description(found, slices, model.properties, halves, imported.in_bfloat16)


def _check_range_of_bfloat16(job: Job, model: OpenedModel) -> None:
    always_narrows = Halves.IN_PRODUCTS in halves_on(job.tools.profile.device, job.tools.flags)
    if always_narrows and job.request.precision != Precision.FP16 and model.has_bfloat16():
        raise Error(
            "it has bfloat16, and this profile's images hold halves, which overflow at 65,504. Derive a profile with "
            '"images": False, or accept that with precision="fp16".'
        )


def kept_properties(job: Job, properties: dict[str, str]) -> dict[str, str]:
    """Every load reads the manifest whole, so the longest properties may have to stay out of it."""
    kept = dict(properties)
    while sum(len(key) + len(text) for key, text in kept.items()) > MAX_METADATA_CHARACTERS:
        longest = max(kept, key=lambda key: len(key) + len(kept[key]))
        events.send(note=f"{job.request.name}: the property {longest[:80]!r} is too long for its metadata.")
        del kept[longest]
    return kept
