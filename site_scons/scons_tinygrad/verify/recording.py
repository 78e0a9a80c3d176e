"""A user's `inputs`: an .npz file, or a folder of those or of pictures. One file is in memory at a time."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..errors import Error
from ..formats import frame_folder, pinned
from ..formats import sizes as sizing
from ..formats.files import sha256_file
from ..formats.manifest import Interface
from ..formats.parts import refuse_lfs_pointer
from . import picture_files, recorded
from .samples import Arrays

Item = TypeVar("Item")

_READING = threading.Lock()


class Contents(NamedTuple):
    variant: int  # the first of the interfaces that the file fits
    samples: list[Arrays]
    missing: frozenset[str]  # the state that the file leaves out, and that its samples have as after a reset


class Place(NamedTuple):
    file: Path
    number: int  # of the sample in that file


class Unfit(Error):
    """A file is sound, but is not for these inputs."""


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Returns up to `most` of the items, at even distances."""
    count = min(len(items), most)
    return [items[number * len(items) // count] for number in range(count)]


class Recording:
    def __init__(self, path: Path, interfaces: Sequence[Interface], sha256: str | None = None) -> None:
        """The interfaces are those of one entry at each of its sizes. `sha256` is what the build's key holds."""
        self.path, self._interfaces = path, interfaces
        self._hashes: dict[Path, str | None] = {path: sha256}
        if path.is_dir():
            hashes = {name: sha256_file(path / name) if sha256 else "" for name in frame_folder.names_in(path)}
            if sha256 and frame_folder.digest_of(hashes) != sha256:
                raise pinned.changed(path)
            self._hashes = {path / name: own or None for name, own in hashes.items()}
        self._last: dict[Path, Contents] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_last": {}}

    @property
    def files(self) -> list[Path]:
        return list(self._hashes)

    def samples(self) -> Iterator[Arrays]:
        for file in self.files:
            yield from self.read(file).samples

    def sample_at(self, place: Place) -> Arrays:
        return self.read(place.file).samples[place.number]

    def for_checking(self, most: int) -> list[Arrays]:
        """Returns all the samples of a file, or up to `most` of a folder's."""
        return self.some_samples(most) if self.path.is_dir() else list(self.samples())

    def some_samples(self, most: int) -> list[Arrays]:
        """Returns samples from all over it. Where sizes vary, files that are for other sizes are passed over."""
        found, refusals, variant = list[Arrays](), list[Unfit](), self._interfaces[0].variant
        chosen = spread(self.files, most)
        for tried, file in enumerate(dict.fromkeys([*chosen, *self.files])):
            if found and tried >= len(chosen):
                break
            try:
                samples = spread(self.read(file).samples, most // len(chosen))
                found += ({name: array.copy() for name, array in sample.items()} for sample in samples)
            except Unfit as refusal:
                if not (variant.sizes or variant.dimensions):
                    raise
                refusals = refusals or [refusal]
        if not found:
            raise refusals[0]
        return found

    def read(self, file: Path) -> Contents:
        with _READING:
            if file not in self._last:
                self._last.clear()
                self._last[file] = self._contents(file)
            return self._last[file]

    def _contents(self, file: Path) -> Contents:
        is_picture = file != self.path and frame_folder.is_picture(file.name)
        arrays = self._picture(file) if is_picture else recorded.arrays_of_inputs(file, self._hashes[file])
        refusals = []
        for variant, interface in enumerate(self._interfaces):
            try:
                samples = recorded.samples_of(file, arrays, sizing.callers_inputs(interface), interface.state_inputs)
                recorded.check_ranges(file, interface, samples)
                return Contents(variant, samples, frozenset(samples[0].keys() - arrays.keys()))
            except Error as refusal:
                refusals.append(refusal)
        raise Unfit(str(refusals[-1]))

    def _picture(self, file: Path) -> Arrays:
        interface = self._interfaces[0]
        specs = [spec for spec in sizing.callers_inputs(interface) if spec.name not in interface.state_inputs]
        if not interface.images:
            raise Error(
                f"{self.path}: it holds pictures, and no input takes a camera's frame. "
                "Describe one with `images`, or give .npz files."
            )
        if len(specs) > 1 or not (image := specs[0].image) or image.cameras > 1:
            raise Error(
                f"{self.path}: it holds pictures, and a call needs more than one picture gives: "
                f"{', '.join(spec.name for spec in specs)}. Give .npz files, with an array for each input."
            )
        refuse_lfs_pointer(file)
        data = pinned.checked(file, file.read_bytes(), self._hashes[file])
        return {specs[0].name: picture_files.frame_of(file, data, image)}
