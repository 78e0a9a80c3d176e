"""An ONNX file, parsed and cut as the build file asks."""

from collections.abc import Collection

import onnx

from ...errors import Error, NodesRefused
from ...formats import onnx_cut, onnx_random
from ...formats.model_file import ModelFile
from ...formats.onnx_order import name_of, needed_in_order
from ..ir.graph import Value
from . import onnx_source, small_casts
from .imported import Imported
from .ranges import Ranges


class OpenedModel:
    def __init__(self, file: ModelFile, cut: onnx_cut.Cut) -> None:
        self._file, self._cut = file, cut
        self.proto = onnx_source.parse(file)
        self.properties = onnx_source.properties_of(self.proto)
        sliced = self._output_names()[:1]
        arrays = {name: own for name, own in cut.constants.items() if isinstance(own, list)}
        # An array binds the named dimensions that other inputs share with it.
        self._shapes = {name: onnx_cut.flattened(own)[0] for name, own in arrays.items()} | cut.shapes
        self._cut_away = cut.apply(self.proto.graph)
        self._has_slices = sliced == self._output_names()[:1]

    def _output_names(self) -> list[str]:
        return [value.name for value in self.proto.graph.output]

    def slices(self) -> dict[str, slice]:
        """They describe the first of the model's own outputs."""
        return onnx_source.output_slices(self.proto) if self._has_slices else {}

    def inputs(self) -> dict[str, Value]:
        return onnx_source.input_values(self.proto, self._shapes, self._cut_away)

    def has_bfloat16(self) -> bool:
        return onnx.TensorProto.BFLOAT16 in small_casts.types_in(self.proto)

    def imported(self, unchecked: Collection[str] | None = None, ranges: Ranges | None = None) -> Imported:
        from . import onnx_model, onnx_schemas

        onnx_random.add_generator(self.proto)
        if self._cut_away and not self.inputs():
            if self._cut_away <= self._cut.constants.keys():
                raise Error("constants fixes all its inputs, which leaves nothing to compute. Leave one of them out.")
            raise Error(f"outputs={list(self._cut.outputs)} depends on none of its inputs. Name a tensor that does.")
        nodes = needed_in_order(self.proto.graph.node, self._output_names())
        if missing := onnx_schemas.unsupported_nodes(self.proto, nodes):
            names = sorted({f"{onnx_schemas.domain_of(node)}.{node.op_type}".lstrip(".") for node in missing})
            raise NodesRefused(
                f"unsupported operators: {', '.join(names)}, first in node {name_of(missing[0])!r}. "
                "Export the model without them.",
                map(name_of, missing),
            )
        cut = self._cut
        return onnx_model.load(
            self.proto, self._file, self._shapes, self._cut_away, cut.capacity, cut.images, unchecked, ranges
        )

    def outputs_before(self, refused: Collection[str]) -> list[str]:
        return onnx_cut.outputs_before(self.proto.graph, refused)
