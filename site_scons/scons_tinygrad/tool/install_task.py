"""Installs a library's manifest and any file of weights. SCons's own Install must know each file beforehand."""

from pathlib import Path
from typing import Any

from ..formats.artifact import manifest_path, weights_path
from ..formats.files import copy_hashing, replacing
from .compile_task import CompileTask
from .task import BuildTask, Built, Record


class InstallTask(BuildTask):
    verb = "install"
    record_name = "install.json"
    command_string = "INSTALLSTR"

    def __init__(self, library: CompileTask, prefix: Path) -> None:
        project, self._installed = library.project, prefix / "lib" / library.artifact.name
        manifest = manifest_path(self._installed)
        super().__init__(project, library.env, manifest, project.folder / project.relative(manifest).lstrip("/"))
        self.made_from = [library]

    def recipe_parts(self) -> dict[str, Any]:
        record = self.made_from[0].record()
        return {name: own for name, own in (record["files"] if record else {}).items() if name != self._installed.name}

    def explain(self, record: Record) -> str:
        return "the library changed"

    def build(self, reason: str) -> Built:
        self.announce(self.verb, reason)
        copies = [self.artifact.with_name(name) for name in self.recipe_parts()]
        with self.showing_progress("copying"):
            for copy in copies:
                original = self.made_from[0].artifact.with_name(copy.name)
                # A program that runs keeps the old weights, as the new ones take their place by a rename.
                with original.open("rb") as source, replacing(copy) as file:
                    _, sha256 = copy_hashing(source, file, original.stat().st_size)
                self.project.digests.note(copy, sha256)
        if weights_path(self._installed) not in copies:
            weights_path(self._installed).unlink(missing_ok=True)
        return Built(copies)
