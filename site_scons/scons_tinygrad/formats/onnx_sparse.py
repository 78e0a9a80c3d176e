"""Writes out the sparse tensors of an ONNX model in full, so that nothing later meets one."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import Error
from .onnx_order import all_graphs
from .onnx_text import as_text

ReadExternal = Callable[[Any, int], bytes]  # of a tensor and the size of its elements

_EXTERNAL, _TENSOR_ATTRIBUTE = 1, 4
_MAX_BYTES = 1 << 30
# For each of ONNX's element types, `struct`'s letter and the field that holds it if there is no raw data. Floats of 16
# bits are held as their bits.
_TYPES = {
    **{kind: (letter, "int32_data") for kind, letter in zip((2, 3, 4, 5, 6, 9, 10, 16), "BbHhi?HH")},
    1: ("f", "float_data"),
    7: ("q", "int64_data"),
    11: ("d", "double_data"),
    12: ("I", "uint64_data"),
    13: ("Q", "uint64_data"),
}


def make_dense(model: Any, read_external: ReadExternal) -> None:
    for graph in all_graphs(model):
        while getattr(graph, "sparse_initializer", None):  # a function has none
            _fill(graph.initializer.add(), graph.sparse_initializer.pop(0), read_external)
        for node in (node for node in graph.node if node.op_type == "Constant"):
            for attribute in (item for item in node.attribute if item.HasField("sparse_tensor")):
                _fill(attribute.t, attribute.sparse_tensor, read_external)
                attribute.ClearField("sparse_tensor")
                attribute.name, attribute.type = "value", _TENSOR_ATTRIBUTE


def _fill(dense: Any, sparse: Any, read_external: ReadExternal) -> None:
    name, count = as_text(sparse.values.name), math.prod(sparse.dims)
    width = struct.calcsize(_TYPES[sparse.values.data_type][0]) if sparse.values.data_type in _TYPES else 0
    if not width or count * width > _MAX_BYTES:
        raise Error(f"the sparse tensor {name!r} is over 1 GiB in full, or of a rare type. Export it as a dense one.")
    try:
        values, data = _bytes_of(sparse.values, read_external), bytearray(count * width)
        places = _flat_places(sparse, read_external) if values else []
        for place, start in zip(places, range(0, len(values), width), strict=True):
            if not 0 <= place < count:
                raise ValueError("an index is out of range")
            data[place * width : (place + 1) * width] = values[start : start + width]
    except (ValueError, KeyError, struct.error):
        raise Error(f"the sparse tensor {name!r} is damaged. Export or download the model again.") from None
    dense.name, dense.data_type, dense.raw_data = name, sparse.values.data_type, bytes(data)
    dense.dims[:] = sparse.dims


def _bytes_of(tensor: Any, read_external: ReadExternal) -> bytes:
    (letter, field), count = _TYPES[tensor.data_type], math.prod(tensor.dims)
    if tensor.data_location == _EXTERNAL:
        data = read_external(tensor, struct.calcsize(letter))
    else:
        data = tensor.raw_data or struct.pack(f"<{count}{letter}", *getattr(tensor, field))
    if len(data) != count * struct.calcsize(letter):
        raise ValueError("its data is of another size")
    return data


def _flat_places(sparse: Any, read_external: ReadExternal) -> Sequence[int]:
    """The indices are flat places already, or else a row of coordinates for each value."""
    indices = sparse.indices
    layout = f"<{math.prod(indices.dims)}{_TYPES[indices.data_type][0]}"
    numbers = struct.unpack(layout, _bytes_of(indices, read_external))
    if len(indices.dims) == 1:
        return numbers
    places = [0] * indices.dims[0]
    for axis, size in enumerate(sparse.dims):
        column = numbers[axis :: len(sparse.dims)]
        if not all(0 <= number < size for number in column):
            raise ValueError("a coordinate is out of range")
        places = [place * size + number for place, number in zip(places, column, strict=True)]
    return places
