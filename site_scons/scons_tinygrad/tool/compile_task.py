"""The task that compiles one artifact: its recipe, and whether it is current."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ..errors import Error
from ..formats.artifact import Kind
from ..formats.files import read_state
from ..host import toolchain
from ..profiles import Profile
from ..request import Request, Setup
from . import recipe
from .project import Project
from .recipe import Recipe
from .settings import Settings
from .task import BuildTask, Built, Record

TINYGRAD_FILES = "tinygrad.json"  # their hashes, to name the one that causes the next build


class CompileTask(BuildTask):
    verb = "compile"
    record_name = "compile.json"

    def __init__(
        self,
        project: Project,
        env: Any,
        request: Request,
        profile: Profile | None,
        settings: Settings,
        final: Path,
        *,
        is_split: bool,
    ) -> None:
        """`final` is where users find the artifact. One that is then split is first published in the task's folder."""
        folder = project.folder / project.relative(final).lstrip("/")
        super().__init__(project, env, folder / final.name if is_split else final, folder)
        self.request, self.profile, self.settings, self.final = request, profile, settings, final
        self.has_manifest = profile is not None and not profile.compile_only
        self.label = project.relative(final) + (f" [{profile.name}]" if profile else "")
        self.verb = "compile" if profile else "describe"
        self.command_string = f"TINYGRAD_{request.kind.upper()}COMSTR"
        self.uses_gpu = profile is not None and profile.exclusive and not profile.cross
        self.wants_tuning = bool(settings.tune and self.has_manifest and request.kind in (Kind.MODEL, Kind.WARP))
        self.wants_dump = bool(settings.dump and profile)
        self._recipe: Recipe | None = None
        self.name, self.skips_without_link = request.name, False

    def tinygrad_folder(self) -> Path | None:
        """A Program needs none, but the program that loads it may want Tensors."""
        if isinstance(self.recipe.setup, Setup):
            return self.recipe.setup.tinygrad_folder
        with contextlib.suppress(Error):
            if self.profile and self.request.kind is not Kind.LIBRARY:
                return toolchain.find_tinygrad(self.settings.root, self.project.top)
        return None

    @property
    def recipe(self) -> Recipe:
        self._recipe = self._recipe or recipe.make(
            self.project, self.request, self.profile, self.settings, is_for_tuning=self.wants_tuning
        )
        return self._recipe

    def forget(self) -> None:
        super().forget()
        self._recipe = None

    def local_facts(self) -> dict[str, Any]:
        """Facts of this checkout, which are added to the manifest as it is published."""
        paths, top = {}, self.project.top
        for entry, onnx in self.request.models.items():
            is_inside = onnx.is_relative_to(top) and self.final.is_relative_to(top)
            paths[entry] = os.path.relpath(onnx, self.final.parent) if is_inside else onnx.name
        return {"profile": self.profile and self.profile.name, "source paths": paths}

    def recipe_parts(self) -> dict[str, Any]:
        return self.recipe.parts | (self.local_facts() if self.has_manifest else {})

    def explain(self, record: Record) -> str:
        return recipe.difference(
            record["recipe"], self.recipe_parts(), read_state(self.folder / TINYGRAD_FILES), self.recipe.tinygrad_files
        )

    def reason(self) -> str | None:
        if self.wants_tuning:
            return f"tune={self.settings.tune}"
        return "TINYGRAD_DUMP is set" if self.wants_dump else super().reason()

    def build(self, reason: str) -> Built:
        from .compilation import Compilation  # which a build with nothing to do has no time to import

        return Compilation(self).run(reason)

    def forget_recipe(self) -> None:
        self._recipe = None
