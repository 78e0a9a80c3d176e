"""Makes text of the names in an ONNX model. protobuf gives bytes for one that is not UTF-8, such as one in Latin-1."""

from collections.abc import Iterator
from typing import Any

from .onnx_order import all_graphs


def as_text(text: str | bytes) -> str:
    """A stray byte becomes its escape, such as `\\xe9`, so that names which differ still do."""
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text


def decode_names(model: Any) -> None:
    for message, fields in _named(model):
        for field in fields:
            value = getattr(message, field)
            if isinstance(value, bytes):
                setattr(message, field, as_text(value))
            elif not isinstance(value, str) and any(isinstance(item, bytes) for item in value):
                value[:] = list(map(as_text, value))


def _named(model: Any) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Yields each message that has names, with the fields that hold them."""
    yield from ((entry, ("domain",)) for entry in model.opset_import)
    for function in model.functions:
        yield function, ("name", "domain", "input", "output")
        yield from ((entry, ("domain",)) for entry in function.opset_import)
    for graph in all_graphs(model):
        yield from ((node, ("name", "op_type", "domain", "input", "output")) for node in graph.node)
        yield from ((value, ("name",)) for value in graph.value_info)
        if hasattr(graph, "initializer"):  # a function has neither weights nor declared ends
            yield from ((item, ("name",)) for item in (*graph.initializer, *graph.input, *graph.output))
            yield from ((dim, ("dim_param",)) for value in graph.input for dim in value.type.tensor_type.shape.dim)
