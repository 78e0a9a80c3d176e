"""Reading an ONNX file, its input shapes and its properties. Nothing in a model is executed."""

import base64
import io
import pickle
import pickletools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ...errors import Error, choices, first_line
from ...formats.model_file import ModelFile
from ...formats.onnx_text import as_text
from ..ir.dtypes import BFLOAT, FLOAT
from ..ir.graph import MAX_ELEMENTS, Value

MAX_SLICES_BYTES = 1 << 20


def parse(file: ModelFile) -> onnx.ModelProto:
    try:
        return file.parsed_by(onnx.load_model_from_string)
    except DecodeError:
        raise Error("truncated, or not an ONNX model. Export or download the model again.") from None


def array_of(tensor: onnx.TensorProto, file: ModelFile) -> np.ndarray:
    try:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        data = file.external(tensor, dtype.itemsize)
        if dtype.isbuiltin != 1:  # onnx knows how its own types are packed
            whole = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data)
            return onnx.numpy_helper.to_array(whole)
        return np.frombuffer(data, dtype).reshape(tensor.dims)
    except (ValueError, TypeError, KeyError):
        raise Error(
            f"the data of tensor {tensor.name!r} is truncated or damaged. Export or download it again."
        ) from None


def attribute_value(attribute: onnx.AttributeProto, file: ModelFile) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value, file)
    if isinstance(value, list):
        return tuple(as_text(item) if isinstance(item, bytes) else item for item in value)
    return as_text(value) if isinstance(value, bytes) else value


def real_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def input_values(
    model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]], cut_away: Collection[str] = ()
) -> dict[str, Value]:
    """The shape of an input that was cut away may still bind the dimensions of others."""
    inputs = {value.name: value.type.tensor_type for value in model.graph.input if value.name in cut_away}
    inputs |= {value.name: value.type.tensor_type for value in real_inputs(model)}
    for name in shapes.keys() - inputs.keys():
        raise Error(f"shapes names {name!r}, which is not an input. {choices(name, inputs)}")
    bound: dict[str, int] = {}
    for name, shape in shapes.items():
        declared = inputs[name].shape.dim
        fits = len(declared) == len(shape) and all(
            size == dim.dim_value for dim, size in zip(declared, shape) if dim.dim_value > 0
        )
        if inputs[name].HasField("shape") and not fits:
            raise Error(
                f"shapes gives {name!r} as {shape}, and the model declares {_declared(inputs[name])}. Make them agree."
            )
        for dim, size in zip(declared, shape):
            if dim.dim_param.isidentifier() and bound.setdefault(dim.dim_param, size) != size:
                raise Error(
                    f"shapes gives dimension {dim.dim_param!r} as both {bound[dim.dim_param]} and {size}. Use one."
                )
    values = {}
    for name, declaration in inputs.items():
        if name in cut_away:
            continue
        if not declaration.elem_type:
            raise Error(f"input {name!r} is a sequence, a map or optional. Export the model with tensor inputs.")
        shape = shapes[name] if name in shapes else _bound_shape(name, declaration, bound)
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(declaration.elem_type))
        values[name] = Value(shape, FLOAT if dtype == BFLOAT else dtype)
        if values[name].size > MAX_ELEMENTS:
            raise Error(f"input {name!r} has shape {shape}, and the limit is {MAX_ELEMENTS} elements. Check its shape.")
    return values


def _declared(declaration: Any) -> tuple[int | str, ...]:
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in declaration.shape.dim
    )


def _bound_shape(name: str, declaration: Any, bound: dict[str, int]) -> tuple[int, ...]:
    if not declaration.HasField("shape"):
        raise Error(f"input {name!r} declares no shape. Give it with shapes={{{name!r}: (...)}}.")
    declared = _declared(declaration)
    if declared and isinstance(declared[0], str) and declared[0] != "?":
        bound.setdefault(declared[0], 1)
    sizes = [
        bound.get(size, 1 if axis == 0 else size) if isinstance(size, str) else size
        for axis, size in enumerate(declared)
    ]
    if unbound := [repr(size) for size in sizes if isinstance(size, str)]:
        raise Error(
            f"input {name!r} has the symbolic dimension {' and '.join(unbound)}. "
            f"Bind it with shapes={{{name!r}: {tuple(sizes)}}}."
        )
    return tuple(int(size) for size in sizes)


def properties_of(model: onnx.ModelProto) -> dict[str, str]:
    """protobuf gives bytes for text that is not UTF-8."""

    def text(value: str | bytes) -> str:
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {text(entry.key): text(entry.value) for entry in model.metadata_props}


class _SlicesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in (("builtins", "slice"), ("__builtin__", "slice")):
            raise ValueError(f"it names {module}.{name}")
        return slice


def output_slices(model: onnx.ModelProto) -> dict[str, slice]:
    text = properties_of(model).get("output_slices")
    if not text:
        return {}
    try:
        if len(text) > MAX_SLICES_BYTES:
            raise ValueError("it is over 1 MiB")
        data = base64.b64decode(text)
        # A few bytes can otherwise ask for a memo table of gigabytes.
        if any("PUT" in code.name and int(argument or 0) > len(data) for code, argument, _ in pickletools.genops(data)):
            raise ValueError("it is damaged")
        slices = _SlicesOnly(io.BytesIO(data)).load()
        for name, part in slices.items():
            if (
                not isinstance(name, str)
                or not {type(part.start), type(part.stop), type(part.step)} <= {int, type(None)}
                or part.step == 0
            ):
                raise ValueError(f"{name!r} is not a slice of integers")
    except Exception as error:
        raise Error(
            f"its output_slices property is not a pickled dict of slices ({first_line(error)}). Export it again."
        ) from None
    return dict(slices)
