"""The files that hold a pickle apart from its weights: its length as a little-endian int64, the pickle, then data."""

import contextlib
import enum
import io
import itertools
import pickle
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ..errors import Error
from ..formats.fingerprint import openpilot_helpers_of

_LENGTH = struct.Struct("<q")
_ALIGNMENT = 64  # of data that `load` maps
_EMPTY_ARENA = bytes(256)  # the daemon makes a Tensor of it, which cannot be empty
_PROTOCOL_5 = pickle.PROTO + b"\x05"


class Container(enum.Enum):
    PICKLE = enum.auto()  # an ordinary one
    OUT_OF_BAND = enum.auto()  # protocol 5's buffers follow in order of use, each after its length
    ARENA = enum.auto()  # one block follows, of which the pickle's persistent ids may name parts


def checkouts_helpers(package: Path) -> dict[str, Any]:
    import runpy

    if not (path := openpilot_helpers_of(package)).is_file():
        raise Error(f"{path} is missing, and only it reads this artifact. Use the checkout of tinygrad that built it.")
    return runpy.run_path(str(path))


@contextlib.contextmanager
def writing(path: Path, container: Container) -> Iterator[tuple[IO[bytes], Callable[[Any], None] | None]]:
    """Yields a pickler's file and its `buffer_callback`. An arena is left empty, which any reader takes."""
    with path.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as data:
        if container is Container.PICKLE:
            yield file, None
            return

        def keep(buffer: pickle.PickleBuffer) -> None:
            data.writelines([_LENGTH.pack(buffer.raw().nbytes), buffer.raw()])

        file.seek(_LENGTH.size)
        yield file, keep if container is Container.OUT_OF_BAND else None
        length = file.tell() - _LENGTH.size
        data.write(_EMPTY_ARENA * (container is Container.ARENA))
        data.seek(0)
        shutil.copyfileobj(data, file)
        file.seek(0)
        file.write(_LENGTH.pack(length))


def write_around(
    path: Path, container: Container, before: bytes, data: Iterable[Any], data_bytes: int, after: bytes
) -> int:
    """Writes opcodes that push one buffer between them, and returns its aligned place. `data` is its parts."""
    size = _LENGTH.pack(data_bytes)
    if container is Container.OUT_OF_BAND:
        opcodes = _padded(_PROTOCOL_5 + before + pickle.NEXT_BUFFER + after, 2 * _LENGTH.size + 1) + pickle.STOP
        start, end = _LENGTH.pack(len(opcodes)) + opcodes + size, b""
    else:
        is_arena = container is Container.ARENA
        start = _padded(_PROTOCOL_5 + before, _LENGTH.size * (1 + is_arena) + 1) + pickle.BYTEARRAY8 + size
        end = after + pickle.STOP
        if is_arena:
            start, end = _LENGTH.pack(len(start) + data_bytes + len(end)) + start, end + _EMPTY_ARENA
    with path.open("wb") as file:
        file.writelines(itertools.chain([start], data, [end]))
    return len(start)


def _padded(opcodes: bytes, others: int) -> bytes:
    """Adds opcodes that do nothing, so that these and so many other bytes come to a multiple of the alignment."""
    count = -(len(opcodes) + others + 3) % _ALIGNMENT
    return opcodes + pickle.SHORT_BINBYTES + bytes([count]) + bytes(count) + pickle.POP


def read_opcodes(file: IO[bytes]) -> bytes:
    return file.read(*_LENGTH.unpack(file.read(_LENGTH.size)))


def read_buffers(file: io.BufferedReader) -> Iterator[bytearray]:
    while length := file.read(_LENGTH.size):
        file.readinto(data := bytearray(*_LENGTH.unpack(length)))
        yield data


def join(path: Path, first: tuple[str, Path], members: Mapping[object, Path]) -> dict[object, int]:
    """Writes one out-of-band dict of an ordinary pickle and of several containers, none of which is unpickled.

    An ordinary pickle counts its memo's entries from zero, so it comes first. The containers' number their own.
    Returns how far each container's buffers have moved.
    """
    with contextlib.ExitStack() as stack:
        files = {key: stack.enter_context(member.open("rb")) for key, member in members.items()}
        values = {first[0]: first[1].read_bytes(), **{key: read_opcodes(file) for key, file in files.items()}}
        items = (pushing(key) + value.removesuffix(pickle.STOP) + pickle.SETITEM for key, value in values.items())
        opcodes = _padded(_PROTOCOL_5 + pickle.EMPTY_DICT + b"".join(items), 2 * _LENGTH.size + 1) + pickle.STOP
        joined, moves = stack.enter_context(path.open("wb")), {}
        joined.write(_LENGTH.pack(len(opcodes)) + opcodes)
        for key, file in files.items():
            moves[key] = joined.tell() - file.tell()
            shutil.copyfileobj(file, joined)
    return moves


def pushing(value: object) -> bytes:
    """Returns opcodes that push it, with no frame, and add nothing to the memo."""
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=3)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue().removesuffix(pickle.STOP)
