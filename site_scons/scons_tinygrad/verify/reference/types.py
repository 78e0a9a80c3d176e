"""Declares the types that onnx's inference leaves out, as it stops at each of onnxruntime's own operators."""

import contextlib

import onnx
from onnx import NodeProto, TensorProto, helper

from ...formats.onnx_order import opset_of
from .editing import FLOATS

_FLOATS = (*FLOATS, TensorProto.BFLOAT16)
_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_QGEMM_RESULT_ZERO = 8
_WITH_RESULTS_ALIKE = ("DynamicQuantizeLSTM", "GroupQueryAttention", "MultiHeadAttention", "SkipGroupNorm")


def complete(model: onnx.ModelProto) -> None:
    graph, opset = model.graph, opset_of(model)
    if not any(node.domain for node in graph.node):
        return
    declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    kinds = {name: value.type.tensor_type.elem_type for name, value in declared.items()}
    kinds |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if all(kinds.get(name) for name in node.output if name):
            continue
        found = _of_foreign(node, kinds) if node.domain else _of_standard(node, kinds, opset)
        for name, kind in found.items():
            if name and kind and not kinds.get(name):
                kinds[name] = kind
                (declared.get(name) or graph.value_info.add(name=name)).type.tensor_type.elem_type = kind


def _of_foreign(node: NodeProto, kinds: dict[str, int]) -> dict[str, int]:
    given = [kinds.get(name, 0) for name in node.input]
    gives_bytes = node.op_type.startswith(("QLinear", "Quantize", "Nhwc")) or (
        node.op_type == "QGemm" and any(given[_QGEMM_RESULT_ZERO:])
    )
    # A result's zero point comes last.
    candidates = [kind for kind in given[::-1] if kind in _BYTES] if gives_bytes else [k for k in given if k in _FLOATS]
    alike = node.output if node.op_type in _WITH_RESULTS_ALIKE else node.output[:1]
    return dict.fromkeys(alike, candidates[0]) if candidates else {}


def _of_standard(node: NodeProto, kinds: dict[str, int], opset: int) -> dict[str, int]:
    given = {name: helper.make_tensor_type_proto(kinds.get(name, 0), None) for name in node.input if name}
    with contextlib.suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError
    ):
        results = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(node.op_type, opset), node, given)
        return {name: result.tensor_type.elem_type for name, result in results.items()}
    return {}
