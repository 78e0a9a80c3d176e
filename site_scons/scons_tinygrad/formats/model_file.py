"""An ONNX model's graph, and its weights one by one, so that nobody holds the file or a parsed copy of it whole."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import onnx_file, onnx_sparse, onnx_text, pinned, protobuf
from .onnx_file import EXTERNAL_DATA_FIELD, GRAPH_FIELD, INITIALIZER_FIELD
from .pinned import ITSELF

_SMALLEST_LEFT = 16 << 10
_TYPE_FIELD, _RAW_DATA_FIELD, _LOCATION_FIELD = 2, 9, 14
_EXTERNAL = 1
_PER_BYTE = {21: 2, 22: 2, 23: 2, 25: 4, 26: 4}  # the types of four bits and of two
_PLAIN_TYPES = {
    bytes([number]) for number in (*range(1, 8), *range(9, 14), *range(16, 23))
}  # no strings, and no complex


class ModelFile:
    """Gives only bytes that have the hashes in `pins`, by location, however the files change while a job runs."""

    def __init__(self, path: Path, pins: Mapping[str, pinned.Pin] | None = None) -> None:
        self.path, self._pins = path, pins
        self._sources: dict[str, pinned.Files] = {}

    def read(self) -> bytes:
        """The model, with its larger weights marked as external data."""
        own = self._source(ITSELF)
        try:
            return self._with(
                slice(0, own.size), GRAPH_FIELD, lambda graph: self._with(graph, INITIALIZER_FIELD, self._without_data)
            )
        except ValueError:
            return own[0 : own.size]  # for the parser to refuse

    def parsed_by(self, parse: Callable[[bytes], Any]) -> Any:
        """Returns the model, in which every name is text and every tensor dense."""
        model = parse(self.read())
        onnx_sparse.make_dense(model, self.external)
        onnx_text.decode_names(model)
        return model

    def external(self, tensor: Any, itemsize: int) -> bytes:
        """The data of one of onnx's TensorProtos, which need not say its length."""
        place = {entry.key: entry.value for entry in tensor.external_data}
        whole = -(-math.prod(tensor.dims) * itemsize // _PER_BYTE.get(tensor.data_type, 1))
        start, length = int(place.get("offset", 0)), int(place.get("length", 0)) or whole
        if min(start, length) < 0:
            raise ValueError("it lies before its file")
        return self._source(place["location"])[start : start + length]

    def _source(self, location: str) -> pinned.Files:
        if location not in self._sources:
            path = self.path if location == ITSELF else onnx_file.external_path(self.path, location)
            pin = self._pins[location] if self._pins else None
            self._sources[location] = pinned.Files(path, onnx_file.pieces(path), pin)
        return self._sources[location]

    def _with(self, message: slice, number: int, shorten: Callable[[slice], bytes]) -> bytes:
        """The message, with each of its large fields of that number shortened."""
        own, parts, start = self._source(ITSELF), list[bytes](), message.start
        for field in protobuf.fields(own, message):
            if field.number == number and field.value.stop - field.value.start >= _SMALLEST_LEFT:
                parts += own[start : field.whole.start], protobuf.encoded(number, shorten(field.value))
                start = field.whole.stop
        return b"".join([*parts, own[start : message.stop]])

    def _without_data(self, tensor: slice) -> bytes:
        own = self._source(ITSELF)
        fields = list(protobuf.fields(own, tensor))
        last = {field.number: field.value for field in fields}
        is_plain = _TYPE_FIELD in last and own[last[_TYPE_FIELD]] in _PLAIN_TYPES
        if not is_plain or _RAW_DATA_FIELD not in last or EXTERNAL_DATA_FIELD in last:
            return own[tensor]
        data = last[_RAW_DATA_FIELD]
        place = {"location": ITSELF, "offset": str(data.start), "length": str(data.stop - data.start)}
        entries = (
            protobuf.encoded(1, key.encode()) + protobuf.encoded(2, text.encode()) for key, text in place.items()
        )
        return b"".join(
            [
                *(own[field.whole] for field in fields if field.number != _RAW_DATA_FIELD),
                *(protobuf.encoded(EXTERNAL_DATA_FIELD, entry) for entry in entries),
                protobuf.encoded(_LOCATION_FIELD, _EXTERNAL),
            ]
        )
