"""Packs artifacts, the loader and the tinygrad that built them into one archive."""

from pathlib import Path
from typing import Any

from ..errors import Error
from ..formats import fingerprint
from .project import PACKAGE, Project
from .settings import Settings
from .task import BuildTask, Built, Record

_BUILD_ONLY = ("backends", "compiler", "package", "tool", "worker")


class BundleTask(BuildTask):
    verb = "bundle"
    record_name = "bundle.json"
    command_string = "TINYGRAD_BUNDLECOMSTR"

    def __init__(
        self, project: Project, env: Any, archive: Path, nodes: list[Any], extras: list[Any], settings: Settings
    ) -> None:
        super().__init__(project, env, archive, project.folder / project.relative(archive).lstrip("/"))
        tasks = [getattr(getattr(node, "attributes", None), "tinygrad_task", None) for node in nodes]
        if None in tasks:
            raise Error(
                f"{nodes[tasks.index(None)]} is not the result of one of our builders. Pass other files as `extras`."
            )
        self.members: list[Any] = list(dict.fromkeys(tasks))
        self.extras, self.signing_key = [Path(node.abspath) for node in extras], settings.signing_key

    def _files(self) -> dict[str, Path]:
        files = {self.project.relative(path).lstrip("/"): path for path in self.extras}
        trees = set()
        for task in self.members:
            folder = Path(task.name).parent
            for name in record["files"] if (record := task.record()) else ():
                if files.setdefault(str(folder / name), task.artifact.with_name(name)) != task.artifact.with_name(name):
                    raise Error(f"two artifacts would both be {folder / name}. Make one bundle for each profile.")
            if tree := task.tinygrad_folder():
                trees.add(tree)
        if len(trees) > 1:
            raise Error("its artifacts were built with different tinygrads. Make one bundle for each.")
        for tree in trees:
            files |= {
                f"tinygrad/{name}": tree / name for name in fingerprint.source_files(tree, fingerprint.EVERYTHING)
            }
            if (helpers := fingerprint.openpilot_helpers_of(tree)).is_file():
                files[str(helpers.relative_to(tree.parent))] = helpers
        ours = (
            name
            for name in fingerprint.source_files(PACKAGE, fingerprint.EVERYTHING)
            if name.partition("/")[0] not in _BUILD_ONLY
        )
        return files | {f"{PACKAGE.name}/{name}": PACKAGE / name for name in ours}

    def recipe_parts(self) -> dict[str, Any]:
        key = self.signing_key
        return {
            "files": {name: self.project.digests.of(path) for name, path in self._files().items()},
            "key": key and self.project.digests.of(key),
        }

    def explain(self, record: Record) -> str:
        return "its contents or its key changed"

    def build(self, reason: str) -> Built:
        from ..formats import bundle

        self.announce(self.verb, reason)
        files, parts = self._files(), self.recipe_parts()
        hashes = {path: parts["files"][name] for name, path in files.items()}
        with self.showing_progress("packing"):
            bundle.write(self.artifact, files, self.signing_key, hashes.__getitem__)
        return Built([self.artifact], recipe=parts)  # that of what was packed, whatever has changed since
