"""What ONNX itself says of an operator: its attributes' defaults, its definition in others, and its value."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...formats import onnx_random
from ...formats.onnx_order import branches
from .. import ops
from ..ir.dtypes import Unsupported

RANDOM = (*onnx_random.OPERATORS, "Dropout")
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def opsets_of(owner: Any) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


@functools.cache
def _schema(domain: str, name: str, opset: int) -> Any:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


@functools.cache
def default_attributes(domain: str, name: str, opset: int) -> tuple[onnx.AttributeProto, ...]:
    schema = _schema(domain, name, opset)
    defaults = (item.default_value for item in schema.attributes.values()) if schema else ()
    return tuple(default for default in defaults if default.type)


def has_body(domain: str, name: str, opset: int) -> bool:
    schema = None if domain or name in (*RANDOM, *_CONTROL_FLOW) else _schema(domain, name, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _with_attributes(node: onnx.NodeProto, given: Mapping[str, Any], inputs: Sequence[str]) -> onnx.NodeProto:
    """Those that a function's node takes from its caller are filled in."""
    whole = helper.make_node(node.op_type, inputs, node.output, domain=domain_of(node))
    for item in (item for item in node.attribute if item.name in given):
        value = given[item.name]
        plain = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        whole.attribute.append(helper.make_attribute(item.name, plain, attr_type=item.type))
    return whole


def body_of(
    node: onnx.NodeProto, given: Mapping[str, Any], types: Sequence[tuple[Sequence[int], np.dtype] | None], opset: int
) -> onnx.FunctionProto:
    schema = _schema("", node.op_type, opset)
    if not schema.has_context_dependent_function:
        return schema.function_body
    protos = [
        helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(found[1]), found[0])
        if found
        else onnx.TypeProto()
        for found in types
    ]
    whole, serialized = _with_attributes(node, given, node.input), [proto.SerializeToString() for proto in protos]
    body = onnx.FunctionProto.FromString(schema.get_context_dependent_function(whole.SerializeToString(), serialized))
    if not body.node:
        raise Unsupported("has settings for which ONNX gives no definition")
    return body


def can_be_evaluated(node: onnx.NodeProto) -> bool:
    is_fixed = node.op_type not in (*RANDOM, *_CONTROL_FLOW, "Constant") and "Sequence" not in node.op_type
    return is_fixed and onnx.defs.has(node.op_type, domain_of(node))


def evaluated(
    node: onnx.NodeProto, arrays: Sequence[np.ndarray | None], given: Mapping[str, Any], opsets: Mapping[str, int]
) -> list[np.ndarray]:
    """For a node on constants that has no definition of ours, or whose types we do not compute in."""
    from onnx.reference import ReferenceEvaluator

    names = ["" if array is None else f"input {place}" for place, array in enumerate(arrays)]
    evaluator = ReferenceEvaluator(_with_attributes(node, given, names), opsets=dict(opsets))
    with np.errstate(all="ignore"):
        results = iter(
            evaluator.run(list(filter(None, node.output)), {name: array for name, array in zip(names, arrays) if name})
        )
    return [next(results) if name else np.zeros(()) for name in node.output]  # type: ignore[misc]


def unsupported_nodes(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Those of the model's nodes, in order, that would have to run. One that sees only constants needs no kernel."""
    opsets, local = opsets_of(model), {(function.domain, function.name) for function in model.functions}
    known, missing = {"", *(tensor.name for tensor in model.graph.initializer)}, []

    def visit(node: onnx.NodeProto) -> None:
        for branch in branches(node):
            known.update(tensor.name for tensor in branch.initializer)
            for inner in branch.node:
                visit(inner)
        domain, name = domain_of(node), node.op_type
        identity = domain, name, opsets.get(domain, onnx.defs.onnx_opset_version())
        if name in ("Constant", "Shape", "Size") or (can_be_evaluated(node) and known.issuperset(node.input)):
            known.update(node.output)
        elif not (name in _CONTROL_FLOW or (node.domain, name) in local or ops.find(*identity) or has_body(*identity)):
            missing.append(node)

    for node in (*nodes, *(node for function in model.functions for node in function.node)):
        visit(node)
    return missing
