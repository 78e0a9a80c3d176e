"""The files of July's openpilot that no single compile gives."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ..formats import manifest as manifests
from ..formats.manifest import Manifest, Piece
from ..openpilot import containers, contracts
from .compile_task import CompileTask
from .split_task import SplitTask


class JoinTask(SplitTask):
    """Puts a model, its metadata and each camera's warp into one file, and cuts that into parts."""

    verb = "join"

    def __init__(
        self, model: CompileTask, metadata: CompileTask, warps: Mapping[str, CompileTask], chunk_bytes: int, style: str
    ) -> None:
        super().__init__(model, chunk_bytes, style)
        self._metadata, self._warps = metadata, warps
        self.made_from += [metadata, *warps.values()]

    @contextlib.contextmanager
    def whole_file(self) -> Iterator[tuple[Path, Manifest]]:
        members: dict[object, Path] = {contracts.POLICY_KEY: self.whole.artifact}
        members |= {contracts.camera_key(camera): task.artifact for camera, task in self._warps.items()}
        with self.scratch() as scratch:
            joined = scratch / self.artifact.name
            moves = containers.join(joined, (contracts.METADATA_KEY, self._metadata.artifact), members)
            model, *others = (_moved(manifests.read(path), moves[key]) for key, path in members.items())
            warps = {camera: manifest.document() for camera, manifest in zip(self._warps, others)}
            yield joined, replace(model, file=Piece.of(joined), warps=warps)


def _moved(manifest: Manifest, distance: int) -> Manifest:
    return replace(manifest, program=manifest.program and (manifest.program[0] + distance, manifest.program[1]))
