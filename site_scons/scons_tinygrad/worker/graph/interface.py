"""A model's inputs, outputs and state as its callers see them."""

from collections.abc import Mapping

import numpy as np

from ...errors import Error, choices
from ...formats.manifest import TensorSpec
from .ir import Graph

_PLAIN_TYPES = {"bool", "float32", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_KEEPS_VALUES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Cast")


def state_pairs(graph: Graph, named: Mapping[str, str] | None) -> dict[str, str]:
    pairs = (
        {name: f"next_{name}" for name in graph.inputs if f"next_{name}" in graph.outputs}
        if named is None
        else dict(named)
    )
    for source, result in pairs.items():
        if source not in graph.inputs:
            raise Error(f"state names {source!r}, which is not an input. {choices(source, graph.inputs)}")
        if result not in graph.outputs:
            raise Error(f"state names {result!r}, which is not an output. {choices(result, graph.outputs)}")
        taken, given = _spec(graph, source, source, ""), _spec(graph, result, graph.outputs[result], "")
        if (taken.shape, taken.dtype) != (given.shape, given.dtype):
            raise Error(
                f"output {result!r} ({given.dtype} {given.shape}) cannot feed input {source!r} ({taken.dtype} "
                f"{taken.shape}). Name the true pairs with state={{...}}, or none with state={{}}."
            )
    return pairs


def specs(graph: Graph, device: str, state: Mapping[str, str]) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """As in openpilot, images are on the device and the rest on NPY. State stays on the device too."""
    limits = _index_limits(graph)
    inputs = tuple(
        _spec(graph, name, name, device if "img" in name or name in state else "NPY", limits.get(name))
        for name in graph.inputs
    )
    return inputs, tuple(_spec(graph, name, tensor, device) for name, tensor in graph.outputs.items())


def _spec(graph: Graph, name: str, tensor: str, device: str, index_limit: int | None = None) -> TensorSpec:
    found = graph.types[tensor]
    dtype = "float32" if found.dtype in (np.float16, np.float64) else found.dtype.name
    if dtype not in _PLAIN_TYPES:
        raise Error(
            f"{name!r} has the unsupported type {dtype}. Export the model with floats, integers or booleans there."
        )
    if not found.size:
        raise Error(f"{name!r} is empty, with shape {found.shape}. Export the model without it.")
    return TensorSpec(name, found.shape, dtype, device, index_limit, "float64" if found.dtype == np.float64 else None)


def _index_limits(graph: Graph) -> dict[str, int]:
    """tinygrad answers an index out of range with zeros, so the loader checks the inputs that are used as indices."""
    origin = {name: name for name in graph.inputs if graph.types[name].dtype.kind in "iu"}
    limits: dict[str, int] = {}
    for node in graph.nodes:
        if node.op in _KEEPS_VALUES and node.inputs[0] in origin:
            origin[node.output] = origin[node.inputs[0]]
        elif node.op in ("Gather", "GatherElements") and node.inputs[1] in origin:
            rows = graph.shape(node.inputs[0])[node.attributes.get("axis", 0)]
            limits[origin[node.inputs[1]]] = min(rows, limits.get(origin[node.inputs[1]], rows))
    return limits
