"""Gets one artifact from the local cache, the remote cache or a worker, in that order, and publishes it."""

import contextlib
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ..cache import counters
from ..cache import local as local_cache
from ..errors import Error
from ..formats import manifest as manifests
from ..formats import pinned, publish, tuning, verdict
from ..formats.events import Measurements, WorkerEvent
from ..formats.files import read_state, sha256_file, sha256_json, write_json
from ..formats.manifest import Kind, Manifest
from ..host import toolchain
from ..job import Evidence, Job, KeptPlan, Request, Setup
from ..profiles import Profile
from . import admission, process, recipe
from .action import check_interrupt
from .project import Project
from .recipe import Recipe
from .settings import Settings
from .task import BuildEvent, BuildTask, Built, Origin, Record, Skipped

_TINYGRAD_FILES = "tinygrad.json"  # their hashes, to name the one that causes the next build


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
        self.uses_gpu = profile is not None and (
            (profile.exclusive and not profile.cross) or request.kind is Kind.THNEED
        )
        self._wants_tuning = bool(settings.tune and self.has_manifest and request.kind in (Kind.MODEL, Kind.WARP))
        self._wants_dump = bool(settings.dump and profile)
        self._recipe: Recipe | None = None
        self._evidence = folder / "failure"
        self.name, self.skips_without_link = request.name, False
        self._link_is_down = self._must_hash_all = False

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
        self._recipe = self._recipe or recipe.make(self.project, self.request, self.profile, self.settings)
        return self._recipe

    def forget(self) -> None:
        super().forget()
        self._recipe = None

    def _local_facts(self) -> dict[str, Any]:
        """Facts of this checkout, which are added to the manifest as it is published."""
        onnx = self.request.onnx
        inside = (
            onnx is not None and onnx.is_relative_to(self.project.top) and self.final.is_relative_to(self.project.top)
        )
        path = onnx and (os.path.relpath(onnx, self.final.parent) if inside else onnx.name)
        return {"profile": self.profile and self.profile.name, "source path": path}

    def recipe_parts(self) -> dict[str, Any]:
        return self.recipe.parts | (self._local_facts() if self.has_manifest else {})

    def explain(self, record: Record) -> str:
        return recipe.difference(
            record["recipe"], self.recipe_parts(), read_state(self.folder / _TINYGRAD_FILES), self.recipe.tinygrad_files
        )

    def reason(self) -> str | None:
        if self._wants_tuning:
            return f"tune={self.settings.tune}"
        return "TINYGRAD_DUMP is set" if self._wants_dump else super().reason()

    def build(self, reason: str) -> Built:
        try:
            return self._build(reason)
        except Error:
            if self._must_hash_all:
                self.project.folder.mkdir(parents=True, exist_ok=True)
                self.project.hashes_all.touch()
                self.project.tools.clear()
                self._recipe, self._must_hash_all = None, False
                return self.build("tinygrad imports more of its files than was expected")
            if not (self._link_is_down and self.skips_without_link):
                raise
        self.project.say_once(f"{self.label} is skipped: the USB GPU's link is down.")
        for stale in (self.artifact, manifests.path_of(self.artifact)):
            stale.unlink(missing_ok=True)  # a daemon would load it unchecked
        raise Skipped

    def _build(self, reason: str) -> Built:
        shutil.rmtree(self._evidence, ignore_errors=True)
        with self.scratch() as scratch:
            output = scratch / "out" / self.final.name
            output.parent.mkdir()
            files = {"artifact": output} | ({"manifest": manifests.path_of(output)} if self.has_manifest else {})
            if self._wants_tuning:
                self._tune(output, reason)
            fetched = None if self._wants_dump else self._fetch(files, reason)
            self.event["origin"] = fetched or self._compile(output, reason)
            manifest = manifests.read(output) if self.has_manifest else None
            verification = manifest.verification if manifest else None
            for warning in verdict.warnings(verification) if verification else ():
                self.project.say_once(f"warning: {self.label}: {warning}", topic=f"{self.label} {warning}")
            self._share(files, is_checked=not (verification and verdict.why_unchecked(verification)))
            published = self._publish(output, manifest)
        write_json(self.folder / _TINYGRAD_FILES, self.recipe.tinygrad_files)
        return Built(published)

    def _cache_folder(self) -> Path | None:
        cache = self.env.get_CacheDir()
        return Path(self.project.top, cache.path, "tinygrad") if cache.is_enabled() else None

    def _remote(self) -> Any:
        from . import remote_cache

        return remote_cache.of(self.project, self.settings)

    def _fetch(self, files: dict[str, Path], reason: str) -> Origin | None:
        if folder := self._cache_folder():
            try:
                found = local_cache.fetch(folder, self.recipe.local_key, files)
            except ValueError as damage:
                self.project.say_once(f"{self.label}: not taken from CacheDir, because {damage}.")
                found = False
            counters.add(self.settings.cache, **{"local_hits" if found else "local_misses": 1})
            if found:
                self.announce("fetch", f"{reason} (from CacheDir)")
                return "local"
        if self.settings.remote:
            found = self._remote().fetch(self.recipe.shared_key, files, self.label) and self._is_ours(files["artifact"])
            counters.add(self.settings.cache, **{"remote_hits" if found else "remote_misses": 1})
            if found:
                self.announce("fetch", f"{reason} (from the remote cache)")
                return "remote"
        return None

    def _is_ours(self, output: Path) -> bool:
        """A server can answer with a whole, valid entry of another key."""
        try:
            manifest = manifests.read(output) if self.has_manifest else None
        except Error:
            return False
        return manifest is None or (manifest.key, manifest.file.sha256) == (self.recipe.shared_key, sha256_file(output))

    def _share(self, files: dict[str, Path], *, is_checked: bool) -> None:
        """A cross-build's remote key leaves out the libraries, so an unchecked entry would reach everyone."""
        origin, folder = self.event["origin"], self._cache_folder()
        to_local = folder is not None and origin != "local" and not self.env.get_CacheDir().is_readonly()
        to_remote = self.settings.remote and self.settings.remote_write and origin != "remote" and is_checked
        digests = {role: sha256_file(path) for role, path in files.items()} if to_local or to_remote else {}
        if folder and to_local:
            local_cache.store(folder, self.recipe.local_key, files, digests)
            self.project.cache_limits[folder] = self.settings.cache_bytes
        if to_remote and self._remote().store(
            self.recipe.shared_key, files, digests, self.label, replace=origin == "compiled"
        ):
            counters.add(self.settings.cache, remote_uploads=1)

    def _compile(self, output: Path, reason: str) -> Origin:
        events = self._work(output, self.verb, reason)
        if touched := self.project.touched_code():
            raise pinned.changed(touched)
        if self.request.onnx:
            is_shared = self._cache_folder() is not None or self.settings.remote_write
            self.project.digests.forget(self.request.onnx, even_of_this_run=is_shared)
        # A file saved during the compile would leave new content under the old key, in every cache.
        if recipe.make(self.project, self.request, self.profile, self.settings, fresh=True).parts != self.recipe.parts:
            raise Error("its sources changed during the compile. Run scons again.")
        sent = dict(events)
        self.event.update(cast(BuildEvent, {key: sent[key] for key in Measurements.__annotations__ if key in sent}))
        hits, misses = events.get("kernel_hits", 0), events.get("kernel_misses", 0)
        counters.add(self.settings.cache, kernel_hits=hits, kernel_misses=misses)
        if self.profile and self.profile.compile_only:
            stats = events["stats"]
            self.project.say(
                f"  {self.label}: {stats['kernels']} kernels, {stats['image_reads']} image reads, "
                f"{stats['memory_bytes']} bytes of memory"
            )
        return "compiled"

    def _tune(self, output: Path, reason: str) -> None:
        if self.profile and self.profile.cross:
            raise Error(
                f"tuning times kernels on the real device, and {self.profile.name} has none. Tune there, "
                "and commit the record."
            )
        self._work(output, "tune", reason, self.settings.tune)
        self._recipe, self._wants_tuning = None, False

    def _work(self, output: Path, verb: str, reason: str, beam: int = 0) -> WorkerEvent:
        settings, setup = self.settings, self.recipe.setup
        kept_plan = KeptPlan(self.folder / "reference", sha256_json(self.recipe.parts | {"tinygrad": None}))
        job = Job(
            self.request,
            self.recipe.shared_key,
            self.recipe.source,
            output,
            settings.lock_folder,
            setup and replace(setup, beam=beam),
            {key: digest for key in ("inputs", "known_good") if (digest := self.recipe.parts["arguments"][key])},
            self.recipe.source_bytes,
            Evidence(self._evidence, self.project.relative(self._evidence)),
            self.project.has_report,
            kept_plan if isinstance(setup, Setup) else None,
            self.recipe.pins,
            dump_folder=settings.dump and settings.dump / f"{self.project.relative(self.final).lstrip('/')}.dump",
        )
        if setup:
            toolchain.require(setup.profile, settings.clang, uses_tinygrad=isinstance(setup, Setup))
        if settings.cache:
            self.project.cache_limits[settings.cache] = settings.cache_bytes
        with contextlib.ExitStack() as stack:
            held = []
            # The GPU comes first, so that a job that waits for it keeps no core from the CPU jobs.
            if self.uses_gpu:
                held.append(stack.enter_context(admission.gpu(settings.lock_folder)))
                self.event["gpu_locked"] = time.time()
                stack.callback(lambda: self.event.update({"gpu_unlocked": time.time()}))
            stack.enter_context(
                admission.memory.reserved(admission.memory_needed(self.recipe.source_bytes), settings.memory_bytes)
            )
            stack.enter_context(admission.core(settings.lock_folder))
            check_interrupt()
            self.event["admitted"] = time.time()
            stack.callback(lambda: self.event.update({"released": time.time()}))
            self.announce(verb, reason)
            return process.run(self.project, job, self.folder / "log.txt", held, self._on_event)

    def _on_event(self, event: WorkerEvent) -> None:
        self._link_is_down |= event.get("link_is_down", False)
        self._must_hash_all |= event.get("hash_all", False)
        if "note" in event:
            self.project.say_once(event["note"])
        if found := event.get("tuning"):
            tuning.merge(self.settings.tuning, self.request.name, found["target"], found["kernels"])

    def _publish(self, output: Path, manifest: Manifest | None) -> list[Path]:
        self.artifact.parent.mkdir(parents=True, exist_ok=True)
        with publish.publishing(self.artifact) as folder:
            if manifest:
                facts = self._local_facts()
                source = manifest.source and replace(manifest.source, path=facts["source path"])
                replace(manifest, profile=facts["profile"], source=source).write(folder / output.name)
            shutil.move(output, folder)
            published = [self.artifact.with_name(path.name) for path in sorted(folder.iterdir())]
        if manifest:
            self.project.digests.note(self.artifact, manifest.file.sha256)
        return published
