"""Cuts a full pickle into parts."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..formats import parts, publish
from ..formats.artifact import manifest_path
from .compile_task import CompileTask
from .task import BuildTask, Built, Record

if TYPE_CHECKING:
    from ..formats.manifest import Manifest


class SplitTask(BuildTask):
    verb = "split"
    record_name = "split.json"
    command_string = "TINYGRAD_SPLITCOMSTR"

    def __init__(self, whole: CompileTask, chunk_bytes: int, style: str) -> None:
        super().__init__(whole.project, whole.env, whole.final, whole.folder)
        self.whole, self.chunk_bytes, self.style = whole, chunk_bytes, style
        self.made_from, self.name = [whole], whole.name

    def recipe_parts(self) -> dict[str, Any]:
        records = filter(None, (task.record() for task in self.made_from))
        files = {name: digest for record in records for name, digest in record["files"].items()}
        return {"pickle": files, "chunk_bytes": self.chunk_bytes, "chunk_style": self.style}

    def explain(self, record: Record) -> str:
        old, new = record["recipe"], self.recipe_parts()
        changes = (
            f"{key} {old.get(key)} -> {new[key]}" for key in ("chunk_bytes", "chunk_style") if old.get(key) != new[key]
        )
        return ", ".join(changes) or "new pickle"

    @contextlib.contextmanager
    def whole_file(self) -> Iterator[tuple[Path, Manifest]]:
        from ..formats import manifest as manifests

        yield self.whole.artifact, manifests.read(self.whole.artifact)

    def build(self, reason: str) -> Built:
        self.announce(self.verb, reason)
        self.artifact.parent.mkdir(parents=True, exist_ok=True)
        with self.whole_file() as (path, manifest), self.showing_progress("splitting"):
            chunks = parts.split(path, manifest, self.artifact, self.chunk_bytes, self.style).chunks
        for chunk in chunks:
            self.project.digests.note(self.artifact.with_name(chunk.name), chunk.sha256)
        return Built([manifest_path(self.artifact), *publish.split_files(self.artifact)])
