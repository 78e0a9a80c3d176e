"""Runs the model in onnxruntime with some layers replaced, which takes a moment where a build would take minutes."""

import copy
from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from ..errors import Error
from ..formats.images import Image
from ..formats.onnx_order import opset_of
from ..verify.image_reference import pictures_of
from ..verify.reference import editing, engines, plain
from ..verify.reference.sharpen import sharpen
from ..verify.reference.skeleton import Skeleton
from ..verify.samples import Arrays
from . import rewriting
from .frames import Call
from .rewriting import Replacement

_SMALL_ELEMENTS = 8  # shapes stay in the graph. Larger constants are fed, so that no session copies them


class StandIn:
    def __init__(self, skeleton: Skeleton, images: Mapping[str, Image]) -> None:
        self._weights, self._images = skeleton.weights, images
        self.model = model = copy.deepcopy(skeleton.model)
        self.varying = editing.varying_tensors(model.graph, skeleton.inputs)
        declared = (*model.graph.input, *model.graph.value_info, *model.graph.output)
        self.types = {value.name: value.type.tensor_type.elem_type for value in declared}
        sharpen(model.graph, skeleton.inputs, opset_of(model), skeleton.capacities)
        plain.finish(model, skeleton.weights)
        self._inputs = model.graph.input[: len(skeleton.inputs)]

    def opened(
        self, replacements: Mapping[str, Replacement], tensors: Sequence[str] = (), shapes: Sequence[str] = ()
    ) -> Call:
        """Returns a function that gives the model's outputs, these `tensors`, and the `shapes` of those."""
        model = copy.deepcopy(self.model)
        graph, fed = model.graph, dict(self._weights)
        for name, array in rewriting.rewritten(model, replacements, is_widened=True).items():
            if array.size <= _SMALL_ELEMENTS:
                graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            else:
                fed[name], kind = array, helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        graph.node.extend(helper.make_node("Shape", [name], [shape_name(name)]) for name in dict.fromkeys(shapes))
        outputs = {value.name for value in graph.output}
        added = dict.fromkeys(name for name in (*tensors, *map(shape_name, shapes)) if name not in outputs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
        try:
            session = engines.open_session(engines.ONNXRUNTIME, model)
        except engines.Unavailable as cause:
            raise Error(
                f"{cause}, so its error cannot be measured. Leave out `precision`, `weights` and `max_error`."
            ) from None

        def call(_variant: int, inputs: Arrays) -> Arrays:
            return session(fed | plain.feed_for(self._inputs, inputs, pictures_of(self._images, inputs)))

        return call

    def floats_before(self, output: str) -> list[str]:
        """Returns the nearest float tensors that an integer output is decided from."""
        makers = {name: node for node in self.model.graph.node for name in node.output}
        found, waiting, seen = [], [output], set()
        while waiting:
            if (name := waiting.pop()) in self.varying and name in makers and name not in seen:
                seen.add(name)
                if self.types.get(name) in editing.FLOATS:
                    found.append(name)
                else:
                    waiting += makers[name].input
        return found


def shape_name(tensor: str) -> str:
    return f"scons-tinygrad/shape of {tensor}"
