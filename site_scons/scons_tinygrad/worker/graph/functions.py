"""Operators that ONNX itself defines in terms of others."""

from collections.abc import Sequence

import onnx


def is_defined(op: str, domain: str, version: int) -> bool:
    if domain or not onnx.defs.has(op, version):
        return False
    schema = onnx.defs.get_schema(op, version)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def expand(node: onnx.NodeProto, version: int, types: Sequence[onnx.TypeProto], prefix: str) -> list[onnx.NodeProto]:
    """The definition's nodes, reading and writing the node's own tensors."""
    schema, function = onnx.defs.get_schema(node.op_type, version), onnx.FunctionProto()
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        serialized = [item.SerializeToString() for item in types]
        function.ParseFromString(schema.get_context_dependent_function(node.SerializeToString(), serialized))  # type: ignore[attr-defined]
    else:
        function = schema.function_body  # type: ignore[attr-defined]
    if not function.node:
        raise ValueError("onnx has no definition for these settings")
    attributes = {name: item.default_value for name, item in schema.attributes.items() if item.default_value.type}
    attributes |= {item.name: item for item in node.attribute}
    names = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, node.input))
    names |= {formal: actual for formal, actual in zip(function.output, node.output) if actual}
    expanded = []
    for item in function.node:
        inputs, outputs = ([names.get(name, prefix + name) for name in side] for side in (item.input, item.output))
        expanded.append(onnx.helper.make_node(item.op_type, inputs, outputs, domain=item.domain))
        for attribute in item.attribute:
            if value := attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                expanded[-1].attribute.append(value)
                expanded[-1].attribute[-1].name = attribute.name
    return expanded
