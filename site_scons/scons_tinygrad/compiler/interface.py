"""A model's inputs, outputs and state as its callers see them."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import Error, choices
from ..formats.artifact import Device, Variant
from ..formats.images import Fit, matrix_name
from ..formats.manifest import GENERATOR, NEXT_GENERATOR, Interface, TensorSpec, counter_of
from .frontend.imported import Imported, usual_state
from .ir import dtypes
from .ir.dtypes import FLOAT, HALF
from .ir.graph import Graph, Value
from .ir.primitives import Append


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
    variant = variant or Variant()
    if named_state and variant.entry:
        # A decoder that is exported with and without its past in one file gives empty outputs for what it leaves alone.
        kept = {
            name: own for name, own in named_state.items() if graph.inputs[name].size > graph.outputs[own].size == 0
        }
        named_state = {name: output for name, output in named_state.items() if name not in kept}
        variant = replace(variant, reads={**variant.reads, **kept})
    state = _state_pairs(graph, named_state)
    if GENERATOR in graph.inputs:
        state, variant = state | {GENERATOR: NEXT_GENERATOR}, replace(variant, hidden=(*variant.hidden, NEXT_GENERATOR))
    state, variant = _with_counters(graph, state, replace(variant, dimensions=imported.dimensions))
    varying = _varying_inputs(variant)
    for name, output in {**state, **variant.writes}.items():
        _check_lengths_of_state(imported, output, name, varying.get(name, ()))
    variant = replace(variant, in_place=_in_place(graph, state, variant.writes))
    matrices = {matrix_name(name) for name, image in imported.images.items() if image.fit == Fit.WARP}
    on_device = {name for name in graph.inputs if "img" in name} - matrices | {*state, *variant.reads, *imported.images}
    inputs = tuple(
        replace(
            _spec(name, value, device if name in on_device else host, imported.index_limits.get(name)),
            image=imported.images.get(name),
            varying=varying.get(name, ()),
        )
        for name, value in graph.inputs.items()
    )
    outputs = tuple(
        replace(
            _spec(name, value, device), lengths=imported.lengths.get(name, ()), varying=imported.varying.get(name, ())
        )
        for name, value in graph.outputs.items()
    )
    return Interface(inputs, outputs, state, imported.checks, variant)


def _in_place(graph: Graph, state: Mapping[str, str], writes: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the outputs that append to the state that they feed. One that feeds two needs its own memory."""
    feeding = [*state.values(), *writes.values()]
    appended = {name: graph.outputs[own] for name, own in state.items() if feeding.count(own) == 1}
    return tuple(
        state[name] for name, x in appended.items() if x.made_by(Append) and x.operands[0] is graph.inputs[name]
    )


def _varying_inputs(variant: Variant) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for dimension in (own for own in variant.dimensions if own.grows or own.low < own.high):
        for name, axis in dimension.sides:
            found[name] = tuple(sorted((*found.get(name, ()), axis)))
    return found


def _with_counters(graph: Graph, state: dict[str, str], variant: Variant) -> tuple[dict[str, str], Variant]:
    """The size of state that grows is state too."""
    state, reads, writes, hidden = dict(state), dict(variant.reads), dict(variant.writes), list(variant.hidden)
    for name, output in (counter_of(dimension.name) for dimension in variant.growing):
        is_read, is_written = name in graph.inputs, output in graph.outputs
        (state if is_read and is_written else reads if is_read else writes)[name] = output
        hidden += [output] * is_written
    return state, replace(variant, reads=reads, writes=writes, hidden=tuple(hidden))


def _check_lengths_of_state(imported: Imported, output: str, name: str, growing: tuple[int, ...]) -> None:
    axes = [axis for axis, place in enumerate(imported.lengths.get(output, ())) if place is not None]
    if not set(axes) <= set(imported.varying.get(output, ())):
        remedy = imported.how_to_fix_sizes() or "Name the others with state={...}."
        raise Error(f"output {output!r} cannot be state: its length depends on the data. {remedy}")
    for axis in set(axes) - set(growing):
        raise Error(
            f"output {output!r} varies along axis {axis}, and state {name!r} does not. "
            "Give that side of the state a range in `shapes`."
        )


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
                f"{taken.shape}). If the state grows, give that side a range in `shapes`. Otherwise export the "
                "model with both alike, or name the true pairs with state={...}."
            )
    return pairs


def _spec(name: str, value: Value, device: str, index_limit: int | None = None) -> TensorSpec:
    if value.dtype not in dtypes.ALL:
        raise Error(f"{name!r} has the unsupported type {value.dtype}. {dtypes.remedy_for(value.dtype)}")
    return TensorSpec(name, value.shape, (FLOAT if value.dtype == HALF else value.dtype).name, device, index_limit)
