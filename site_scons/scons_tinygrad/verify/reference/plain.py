"""A model as an engine runs it for its exact results, with none of the noise or the probes of a Reference."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...formats.images import Image
from ...formats.manifest import TensorSpec
from ...formats.onnx_order import branches, opset_of
from .. import padding
from ..image_reference import Picture, pictures_of
from ..samples import Arrays
from . import centring, depthwise, editing, endless_loops, engines, long_sums, nans
from .sharpen import sharpen
from .skeleton import Skeleton


def outputs_of(skeleton: Skeleton, engine: str, inputs: Arrays, specs: Sequence[TensorSpec] = ()) -> Arrays:
    """Runs the model once. Given `specs`, it pads the outputs as a pickle does."""
    return comparable(opened(skeleton, engine, skeleton.images)(inputs), specs)


def opened(skeleton: Skeleton, engine: str, images: Mapping[str, Image]) -> engines.Session:
    """Returns a function that takes the inputs as an artifact does."""
    model = sharpened(skeleton, engine)
    finish(model, skeleton.weights)
    session, declared = engines.open_session(engine, model), model.graph.input[: len(skeleton.inputs)]
    return lambda inputs: session(skeleton.weights | feed_for(declared, inputs, pictures_of(images, inputs)))


def sharpened(skeleton: Skeleton, engine: str) -> onnx.ModelProto:
    """Returns a rewritten copy, which still declares the model's own types, as the noise is planned from those."""
    model = copy.deepcopy(skeleton.model)
    if engine == engines.ONNXRUNTIME:
        varying = editing.varying_tensors(model.graph, skeleton.inputs)
        depthwise.mark(model.graph, varying)
        long_sums.mark(model.graph, varying)
    widened = sharpen(model.graph, skeleton.inputs, opset_of(model), skeleton.capacities)
    nans.mark(model.graph, widened)
    return model


def finish(model: onnx.ModelProto, weights: Arrays) -> None:
    """Applies the rewrites that must get no noise of their own, and so come after any noise has been added."""
    nans.keep_in_extremes(model.graph)
    _forget_declared_types(model.graph, weights)
    centring.centre_first(model.graph)
    long_sums.add_in_doubles(model.graph, opset_of(model))
    depthwise.put_in_blocks(model)
    endless_loops.bound(model.graph)


def feed_for(
    declared: Iterable[onnx.ValueInfoProto], inputs: Mapping[str, np.ndarray], pictures: Mapping[str, Picture]
) -> Arrays:
    given = {**inputs, **{name: picture.as_input() for name, picture in pictures.items()}}
    return {
        value.name: np.asarray(given[value.name], helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
        for value in declared
    }


def comparable(outputs: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    """Pads the outputs, widens their halves, and leaves out the empty ones, which hold nothing to check."""
    return {
        name: array.astype(np.float32) if array.dtype == np.float16 else array
        for name, array in padding.padded(outputs, specs).items()
        if array.size
    }


def _forget_declared_types(top: onnx.GraphProto, weights: Arrays) -> None:
    """They are those from before the widening.

    A Scan's results keep their ranks, which onnxruntime needs, and cannot infer once noise of any shape is an input.
    """
    bodies = (body for node in editing.all_nodes(top) if node.op_type == "Scan" for body in branches(node))
    ranked = {value.name for body in bodies for value in body.output if value.type.tensor_type.HasField("shape")}
    for graph in editing.all_graphs(top):
        graph.ClearField("value_info")
        for value in graph.output:
            for side in value.type.tensor_type.shape.dim:
                side.Clear()
            if value.name not in ranked:
                value.ClearField("type")
        for value in (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type in editing.HALVES and value.name not in weights:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
