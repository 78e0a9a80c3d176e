"""Turns an ONNX model into a Graph, inferring each shape and folding each constant as it goes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ...errors import Error, first_line
from ...formats.onnx_file import ModelFile
from . import functions, rewrites, source
from .ir import LATEST, Graph, Node, Type

_SHAPE_DATA_ELEMENTS = 1024
# Runtimes drop a last window that starts in the padding, and so does shape inference from this opset on.
_POOLING_MENDED = 22
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
_NUMPY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Equal": np.equal, "Where": np.where}
# tinygrad has these, but gets grouped heads, caps and masked rows wrong, and rounds small losses to zero.
_BY_DEFINITION = ("Attention", "SoftmaxCrossEntropyLoss")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def load(model: onnx.ModelProto, file: ModelFile, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    if model.functions:
        import onnx.inliner

        model = onnx.inliner.inline_local_functions(model)
    importer = Importer(
        {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import},
        file,
    )
    graph = importer.graph
    graph.types |= source.input_types(model, shapes)
    graph.inputs = list(graph.types)
    results = importer.add_graph(model.graph)
    graph.outputs = dict(zip((value.name for value in model.graph.output), results))
    if not graph.outputs:
        raise Error("the model has no outputs. Export it again.")
    graph.drop_unused()
    return graph


def unsupported_operators(model: onnx.ModelProto) -> list[str]:
    """Those that would have to run. An operator that sees only constants is folded, so it needs no kernel."""
    from ...adapter import operators

    versions = {entry.domain: entry.version for entry in model.opset_import}
    ours = {*rewrites.REWRITES, "If", "Constant", "Shape", "Size", *(function.name for function in model.functions)}
    constant, missing = {""}, set()
    for graph in (*source.subgraphs(model.graph), *model.functions):
        constant |= {tensor.name for tensor in getattr(graph, "initializer", ())}
        for node in graph.node:
            identity = node.op_type, node.domain, versions.get(node.domain, LATEST)
            foldable = onnx.defs.has(node.op_type, node.domain) and node.op_type not in {*_RANDOM, "Loop", "Scan", "If"}
            if foldable and (node.op_type in ("Shape", "Size") or constant.issuperset(node.input)):
                constant.update(node.output)
            elif node.op_type in _RANDOM or not (
                node.op_type in ours or operators.find(*identity) or functions.is_defined(*identity)
            ):
                missing.add(f"{node.domain}.{node.op_type}".lstrip("."))
    return sorted(missing)


class Importer:
    def __init__(self, versions: Mapping[str, int], file: ModelFile) -> None:
        self.graph, self.versions, self.file = Graph(), versions, file
        self.aliases: dict[str, str] = {}

    def add_graph(self, proto: onnx.GraphProto) -> list[str]:
        for tensor in proto.initializer:
            self.graph.constant(source.array_of(tensor, self.file), tensor.name)
        self._add_nodes(proto.node)
        return [self._resolve(value.name) for value in proto.output]

    def _add_nodes(self, items: Sequence[onnx.NodeProto]) -> None:
        for item in items:
            domain = "" if item.domain == "ai.onnx" else item.domain
            attributes = {attribute.name: self._value_of(attribute) for attribute in item.attribute}
            inputs = [self._resolve(name) for name in item.input]
            node = Node(item.op_type, inputs, list(item.output), attributes, self.versions.get(domain, 1), domain)
            try:
                self._add(node, item)
            except Error:
                raise
            except Exception as error:
                shapes = ", ".join(str(self.graph.shape(name)) for name in inputs if name)
                raise Error(
                    f"{node} fails on inputs {shapes}: {first_line(error)}. Check `shapes`, or export the model again."
                ) from error

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        node = Node(op, list(inputs), [self.graph.fresh_name()], attributes)
        self.keep(node)
        return node.output

    def integers(self, *values: int) -> str:
        return self.graph.constant(np.array(values, np.int64))

    def reshape(self, name: str, *shape: int) -> str:
        return self.emit("Reshape", name, self.integers(*shape))

    def keep(self, node: Node, proto: onnx.NodeProto | None = None) -> None:
        """Add a node as it is, or its value if that is known now."""
        graph = self.graph
        proto = proto or onnx.helper.make_node(node.op, node.inputs, node.outputs, **node.attributes)
        proto.input[:] = node.inputs
        types = self._infer(node, proto)
        if all(name in graph.constants for name in node.inputs if name):
            if self._only_widens(node, types):
                graph.constants[node.output], graph.types[node.output] = (
                    graph.constants[node.inputs[0]],
                    types[node.output],
                )
                return
            for name, value in zip(filter(None, node.outputs), self._fold(node, proto, types)):
                graph.constant(np.asarray(value, types[name].dtype if name in types else None), name)
            return
        if len(types) < len(list(filter(None, node.outputs))):
            from .. import tensor_graph

            types = tensor_graph.output_types(graph, node)
        graph.types |= types
        graph.nodes.append(node)

    def _only_widens(self, node: Node, types: dict[str, Type]) -> bool:
        """Large half-precision weights that are cast to float32 stay halves, which whoever reads them converts."""
        if node.op != "Cast" or types[node.output].dtype != np.float32:
            return False
        weights = self.graph.constants[node.inputs[0]]
        return weights.dtype == np.float16 and weights.size > _SHAPE_DATA_ELEMENTS

    def _resolve(self, name: str) -> str:
        name = self.aliases.get(name, name)
        if name and name not in self.graph.types:
            raise Error(
                f"tensor {name!r} is used before anything produces it. Export the model again, with its nodes sorted."
            )
        return name

    def _value_of(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return source.array_of(value, self.file)
        if isinstance(value, list):
            return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
        return value.decode() if isinstance(value, bytes) else value

    def _add(self, node: Node, proto: onnx.NodeProto) -> None:
        results: Sequence[str] | None = None
        if node.op == "If":
            if node.inputs[0] not in self.graph.constants:
                raise Error(f"{node} branches on the model's inputs, and a JIT records one path. Export it with Where.")
            results = self.add_graph(
                node.attributes["then_branch" if self.graph.constants[node.inputs[0]].item() else "else_branch"]
            )
        elif not node.domain and node.op in rewrites.REWRITES:
            results = rewrites.REWRITES[node.op](self, node)
        elif self._goes_by_definition(node):
            results = self._expanded(node, proto)
        if results is None:
            self.keep(node, proto)
        else:
            self.aliases |= {name: result for name, result in zip(node.outputs, results) if name}

    def _expanded(self, node: Node, proto: onnx.NodeProto) -> list[str]:
        """In float32: a definition rounds its own constants to the type of its operands."""
        halves = [name for name in node.inputs if name and self.graph.types[name].dtype == np.float16]
        inputs = [
            self.emit("Cast", name, to=onnx.TensorProto.FLOAT) if name in halves else name for name in node.inputs
        ]
        proto.input[:] = node.inputs
        declared, prefix = self._infer(node, proto) if halves else {}, f"{self.graph.fresh_name()}{node.op}/"
        proto.input[:], proto.output[:] = inputs, [name and f"{prefix}result/{name}" for name in node.outputs]
        types = [self._type_proto(name) if name else onnx.TypeProto() for name in inputs]
        self._add_nodes(functions.expand(proto, node.version, types, prefix))
        is_half = {name: found.dtype == np.float16 for name, found in declared.items()}
        return [
            self.emit("Cast", result, to=onnx.TensorProto.FLOAT16)
            if name and is_half.get(name, bool(halves))
            else result
            for name, result in zip(node.outputs, map(self._resolve, proto.output))
        ]

    def _goes_by_definition(self, node: Node) -> bool:
        if not functions.is_defined(node.op, node.domain, node.version):
            return False
        from ...adapter import operators

        return node.op in _BY_DEFINITION or not operators.find(node.op, node.domain, node.version)

    def _type_proto(self, name: str) -> onnx.TypeProto:
        found = self.graph.types[name]
        return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(found.dtype), found.shape)

    def _infer(self, node: Node, proto: onnx.NodeProto) -> dict[str, Type]:
        """The types that onnx can work out in full."""
        if not onnx.defs.has(node.op, node.domain):
            return {}
        graph, names = self.graph, [name for name in node.inputs if name]
        types = {name: self._type_proto(name) for name in names}
        small = [name for name in names if name in graph.constants and graph.types[name].size <= _SHAPE_DATA_ELEMENTS]
        data = {name: onnx.numpy_helper.from_array(graph.constants[name]) for name in small}
        version = max(node.version, _POOLING_MENDED) if node.attributes.get("ceil_mode") else node.version
        schema = onnx.defs.get_schema(node.op, version, node.domain)
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        found = {}
        for name, result in onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets).items():
            tensor = result.tensor_type
            if (
                name
                and tensor.elem_type
                and tensor.HasField("shape")
                and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
            ):
                dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
                found[name] = Type(tuple(dim.dim_value for dim in tensor.shape.dim), dtype)
                if found[name].size > source.MAX_ELEMENTS or min(found[name].shape, default=0) < 0:
                    raise ValueError(f"its shape would be {found[name].shape}")
        return found

    def _fold(self, node: Node, proto: onnx.NodeProto, types: dict[str, Type]) -> Sequence[Any]:
        """The usual shape arithmetic is done here, because onnx's evaluator takes half a second to import."""
        values = [
            self.graph.constants[name].astype(self.graph.types[name].dtype, copy=False) for name in node.inputs if name
        ]
        if node.op in _RESHAPES and node.output in types:
            return [values[0].reshape(types[node.output].shape)]
        if node.op in _NUMPY and node.version >= 7:
            return [_NUMPY[node.op](*values)]  # type: ignore[operator]
        if node.op == "Transpose":
            return [values[0].transpose(node.attributes.get("perm"))]
        if node.op == "Concat":
            return [np.concatenate(values, node.attributes["axis"])]
        if node.op == "Gather":
            return [values[0].take(values[1], node.attributes.get("axis", 0))]
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(proto, opsets={"": node.version, node.domain: node.version})
        with np.errstate(all="ignore"):
            return evaluator.run(list(filter(None, node.outputs)), dict(zip(filter(None, node.inputs), values)))  # type: ignore[return-value]
