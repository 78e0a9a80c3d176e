"""Saves the quantised model, with its larger weights in a file beside it. They are copied one at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto, helper

from ..formats.model_file import ModelFile
from ..formats.onnx_order import needed_in_order, reads
from ..verify.reference import editing
from . import rewriting
from .rewriting import Replacement

_SMALL_BYTES, _ALIGNMENT = 4096, 64
_IR_WITHOUT_WEIGHTS_AS_INPUTS = 4


def save(
    model: onnx.ModelProto, source: ModelFile, replacements: Mapping[str, Replacement], kept: Sequence[str], path: Path
) -> None:
    """It changes `model`. The tensors in `kept` stay, even if none of the model's own outputs needs them."""
    constants = rewriting.rewritten(model, replacements, is_widened=False)
    _drop_what_is_unread(model.graph, kept)
    model.ir_version = max(model.ir_version, _IR_WITHOUT_WEIGHTS_AS_INPUTS)
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".data").open("wb") as file:
        for graph in editing.all_graphs(model.graph):
            for tensor in (*graph.initializer, *(item.t for node in graph.node for item in node.attribute)):
                if tensor.data_location == TensorProto.EXTERNAL:
                    itemsize = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
                    _store(tensor, source.external(tensor, itemsize), file)
        for name, array in constants.items():
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            _store(model.graph.initializer.add(name=name, data_type=kind, dims=array.shape), array.tobytes(), file)
    path.write_bytes(model.SerializeToString(deterministic=True))


def _drop_what_is_unread(graph: onnx.GraphProto, kept: Sequence[str]) -> None:
    wanted = [*kept, *(value.name for value in graph.output)]
    nodes = needed_in_order(graph.node, wanted)
    unread = {tensor.name for tensor in graph.initializer} - {*wanted, *(name for own in nodes for name in reads(own))}
    graph.ClearField("node")
    graph.node.extend(nodes)
    for items in (graph.initializer, graph.input):
        for place in reversed([place for place, item in enumerate(items) if item.name in unread]):
            del items[place]


def _store(tensor: TensorProto, data: bytes, file: BinaryIO) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    if len(data) <= _SMALL_BYTES:
        tensor.raw_data = data
        return
    file.write(bytes(-file.tell() % _ALIGNMENT))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": Path(file.name).name, "offset": file.tell(), "length": len(data)}.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(data)
