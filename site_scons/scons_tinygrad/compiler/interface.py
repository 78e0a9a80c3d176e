"""A model's inputs, outputs and state as its callers see them."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import Error, choices
from ..formats.artifact import Device, Variant
from ..formats.images import Fit, matrix_name
from ..formats.manifest import GENERATOR, NEXT_GENERATOR, Interface, TensorSpec
from .frontend.imported import Imported, usual_state
from .ir import dtypes
from .ir.dtypes import FLOAT, HALF
from .ir.graph import Graph, Value


def of_model(
    imported: Imported,
    named_state: Mapping[str, str] | None,
    device: str,
    host: str = Device.NPY,
    variant: Variant | None = None,
) -> Interface:
    """As in openpilot, images are on the device and the other inputs on the `host`. State stays on the device too."""
    graph = imported.graph
    for side, values in (("inputs", graph.inputs), ("outputs", graph.outputs)):
        if not any(value.size for value in values.values()):
            raise Error(f"the model has no {side}{' that hold anything' * bool(values)}. Export it again.")
    state, variant = _state_pairs(graph, named_state), variant or Variant()
    if GENERATOR in graph.inputs:
        state, variant = state | {GENERATOR: NEXT_GENERATOR}, replace(variant, hidden=(*variant.hidden, NEXT_GENERATOR))
    for name in imported.lengths.keys() & {*state.values(), *variant.writes.values()}:
        remedy = imported.how_to_fix_sizes() or "Name the others with state={...}."
        raise Error(f"output {name!r} cannot be state: its length depends on the data. {remedy}")
    matrices = {matrix_name(name) for name, image in imported.images.items() if image.fit == Fit.WARP}
    on_device = {name for name in graph.inputs if "img" in name} - matrices | {*state, *variant.reads, *imported.images}
    inputs = tuple(
        replace(
            _spec(name, value, device if name in on_device else host, imported.index_limits.get(name)),
            image=imported.images.get(name),
        )
        for name, value in graph.inputs.items()
    )
    outputs = tuple(
        replace(_spec(name, value, device), lengths=imported.lengths.get(name, ()))
        for name, value in graph.outputs.items()
    )
    return Interface(inputs, outputs, state, imported.checks, variant)


def _state_pairs(graph: Graph, named: Mapping[str, str] | None) -> dict[str, str]:
    pairs = usual_state(graph.inputs, graph.outputs) if named is None else dict(named)
    for source, result in pairs.items():
        if source not in graph.inputs:
            raise Error(f"state names {source!r}, which is not an input. {choices(source, graph.inputs)}")
        if result not in graph.outputs:
            raise Error(f"state names {result!r}, which is not an output. {choices(result, graph.outputs)}")
        taken, given = _spec(source, graph.inputs[source], ""), _spec(result, graph.outputs[result], "")
        if (taken.shape, taken.dtype) != (given.shape, given.dtype):
            raise Error(
                f"output {result!r} ({given.dtype} {given.shape}) cannot feed input {source!r} ({taken.dtype} "
                f"{taken.shape}). Export the model with both alike, or name the true pairs with state={{...}}."
            )
    return pairs


def _spec(name: str, value: Value, device: str, index_limit: int | None = None) -> TensorSpec:
    if value.dtype not in dtypes.ALL:
        raise Error(f"{name!r} has the unsupported type {value.dtype}. {dtypes.remedy_for(value.dtype)}")
    return TensorSpec(name, value.shape, (FLOAT if value.dtype == HALF else value.dtype).name, device, index_limit)
