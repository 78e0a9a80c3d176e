"""Gets one artifact from the local cache, the remote cache or a worker, in that order, and publishes it."""

import contextlib
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ..cache import counters
from ..cache import local as local_cache
from ..errors import Error
from ..formats import manifest as manifests
from ..formats import pinned, publish, quantisation, tuning, verdict
from ..formats.artifact import OPTIONAL_ROLE, Kind, manifest_path, weights_path
from ..formats.events import Measurements, WorkerEvent
from ..formats.files import sha256_file, sha256_json, write_json
from ..formats.manifest import Manifest
from ..host import toolchain
from ..job import Evidence, Job, KeptPlan
from ..request import Setup
from . import admission, process, recipe
from .action import check_interrupt
from .compile_task import TINYGRAD_FILES, CompileTask
from .task import BuildEvent, Built, Origin, Skipped


class Compilation:
    def __init__(self, task: CompileTask) -> None:
        self.task, self.project, self.settings = task, task.project, task.settings
        self._evidence = task.folder / "failure"
        self._link_is_down = self._must_hash_all = False

    def run(self, reason: str) -> Built:
        try:
            return self._build(reason)
        except Error:
            if self._must_hash_all:
                self.project.folder.mkdir(parents=True, exist_ok=True)
                self.project.hashes_all.touch()
                self.project.tools.clear()
                self._must_hash_all = False
                self.task.forget_recipe()
                return self.run("tinygrad imports more of its files than was expected")
            if not (self._link_is_down and self.task.skips_without_link):
                raise
        self.project.say_once(f"{self.task.label} is skipped: the USB GPU's link is down.")
        for stale in (self.task.artifact, manifest_path(self.task.artifact)):
            stale.unlink(missing_ok=True)  # a daemon would load it unchecked
        raise Skipped

    def _build(self, reason: str) -> Built:
        shutil.rmtree(self._evidence, ignore_errors=True)
        with self.task.scratch() as scratch:
            output = scratch / "out" / self.task.final.name
            output.parent.mkdir()
            files = {"artifact": output} | ({"manifest": manifest_path(output)} if self.task.has_manifest else {})
            if self.task.request.kind is Kind.LIBRARY:
                files[OPTIONAL_ROLE] = weights_path(output)
            if self.task.wants_tuning:
                self._tune(output, reason)
            fetched = None if self.task.wants_dump else self._fetch(files, reason)
            self.task.event["origin"] = fetched or self._compile(output, reason)
            manifest = manifests.read(output) if self.task.has_manifest else None
            if not (manifest and manifest.weights):
                files.pop(OPTIONAL_ROLE, None)
            variants = manifest.variants if manifest else []
            for variant in variants:
                label = " ".join(filter(None, [self.task.label, variant.variant.label]))
                for warning in (*verdict.warnings(variant.verification), *quantisation.warnings(variant.quantisation)):
                    self.project.say_once(f"warning: {label}: {warning}", topic=f"{label} {warning}")
            self._share(files, is_checked=not any(verdict.why_unchecked(own.verification) for own in variants))
            # The caches have it already, so a miss on a busy machine does not cost a second compile.
            if self.task.request.deadline and self.task.profile and not self.task.profile.cross:
                self._check_deadline(output)
            with self.task.showing_progress("publishing"):
                published = self._publish(output, manifest)
            self._keep_quantised_models(output.parent / quantisation.FOLDER)
        write_json(self.task.folder / TINYGRAD_FILES, self.task.recipe.tinygrad_files)
        return Built(published)

    def _keep_quantised_models(self, written: Path) -> None:
        """`layers` and `verify --onnx` need them. A cache holds none, and those of an earlier build would mislead."""
        shutil.rmtree(kept := self.task.folder / quantisation.FOLDER, ignore_errors=True)
        if written.exists():
            shutil.move(written, kept)

    def _cache_folder(self) -> Path | None:
        cache = self.task.env.get_CacheDir()
        return Path(self.project.top, cache.path, "tinygrad") if cache.is_enabled() else None

    def _remote(self) -> Any:
        from . import remote_cache

        return remote_cache.of(self.project, self.settings)

    def _fetch(self, files: dict[str, Path], reason: str) -> Origin | None:
        if folder := self._cache_folder():
            try:
                with self.task.showing_progress("fetching from CacheDir"):
                    found = local_cache.fetch(folder, self.task.recipe.local_key, files)
            except ValueError as damage:
                self.project.say_once(f"{self.task.label}: not taken from CacheDir, because {damage}.")
                found = False
            counters.add(self.settings.cache, **{"local_hits" if found else "local_misses": 1})
            if found:
                self.task.announce("fetch", f"{reason} (from CacheDir)")
                return "local"
        if self.settings.remote:
            found = self._remote().fetch(self.task.recipe.shared_key, files, self.task.label) and self._is_ours(
                files["artifact"]
            )
            counters.add(self.settings.cache, **{"remote_hits" if found else "remote_misses": 1})
            if found:
                self.task.announce("fetch", f"{reason} (from the remote cache)")
                return "remote"
        return None

    def _is_ours(self, output: Path) -> bool:
        """A server can answer with a whole, valid entry of another key."""
        try:
            manifest = manifests.read(output) if self.task.has_manifest else None
        except Error:
            return False
        if manifest is None:
            return True
        pieces = list(zip((output, weights_path(output)), manifest.pieces))
        with self.task.showing_progress("checking the download"):
            return manifest.key == self.task.recipe.shared_key and all(
                path.exists() and sha256_file(path) == piece.sha256 for path, piece in pieces
            )

    def _share(self, files: dict[str, Path], *, is_checked: bool) -> None:
        """A cross-build's remote key leaves out the libraries, so an unchecked entry would reach everyone."""
        origin, folder = self.task.event["origin"], self._cache_folder()
        to_local = folder is not None and origin != "local" and not self.task.env.get_CacheDir().is_readonly()
        to_remote = self.settings.remote and self.settings.remote_write and origin != "remote" and is_checked
        with self.task.showing_progress("storing in the caches"):
            digests = {role: sha256_file(path) for role, path in files.items()} if to_local or to_remote else {}
            if folder and to_local:
                local_cache.store(folder, self.task.recipe.local_key, files, digests)
                self.project.cache_limits[folder] = self.settings.cache_bytes
        if to_remote and self._remote().store(
            self.task.recipe.shared_key, files, digests, self.task.label, replace=origin == "compiled"
        ):
            counters.add(self.settings.cache, remote_uploads=1)

    def _compile(self, output: Path, reason: str) -> Origin:
        events = self._work(output, self.task.verb, reason)
        if touched := self.project.touched_code():
            raise pinned.changed(touched)
        for onnx in self.task.request.models.values():
            is_shared = self._cache_folder() is not None or self.settings.remote_write
            self.project.digests.forget(onnx, even_of_this_run=is_shared)
        # A file saved during the compile would leave new content under the old key, in every cache.
        with self.task.showing_progress("hashing its sources again"):
            now = recipe.make(self.project, self.task.request, self.task.profile, self.settings, fresh=True)
        if now.parts != self.task.recipe.parts:
            raise Error("its sources changed during the compile. Run scons again.")
        sent = dict(events)
        self.task.event.update(
            cast(BuildEvent, {key: sent[key] for key in Measurements.__annotations__ if key in sent})
        )
        hits, misses = events.get("kernel_hits", 0), events.get("kernel_misses", 0)
        counters.add(self.settings.cache, kernel_hits=hits, kernel_misses=misses)
        if self.task.profile and self.task.profile.compile_only:
            stats = events["stats"]
            self.project.say(
                f"  {self.task.label}: {stats['kernels']} kernels, {stats['image_reads']} image reads, "
                f"{stats['memory_bytes']} bytes of memory"
            )
        return "compiled"

    def _tune(self, output: Path, reason: str) -> None:
        if self.task.profile and self.task.profile.cross:
            raise Error(
                f"tuning times kernels on the real device, and {self.task.profile.name} has none. Tune there, "
                "and commit the record."
            )
        self._work(output, "tune", reason, self.settings.tune)
        self.task.wants_tuning = False
        self.task.forget_recipe()

    def _check_deadline(self, output: Path) -> None:
        """An artifact from a cache is timed too, since the machine that built it may have been a faster one."""
        job = replace(self._job(output), only_times=True)
        with self.task.presence.alone() as room:
            process.run(self.project, job, self.task.folder / "deadline.txt", [room], self._on_event)

    def _job(self, output: Path, beam: int = 0) -> Job:
        settings, setup = self.settings, self.task.recipe.setup
        kept_plan = KeptPlan(self.task.folder / "reference", sha256_json(self.task.recipe.parts | {"tinygrad": None}))
        return Job(
            self.task.request,
            self.task.recipe.shared_key,
            self.task.recipe.sources,
            output,
            settings.lock_folder,
            setup and replace(setup, beam=beam),
            {key: self.task.recipe.parts["arguments"][key] for key in self.task.request.sample_files},
            self.task.recipe.source_bytes,
            Evidence(self._evidence, self.project.relative(self._evidence)),
            self.project.has_report,
            kept_plan if isinstance(setup, Setup) else None,
            dump_folder=settings.dump and settings.dump / f"{self.project.relative(self.task.final).lstrip('/')}.dump",
        )

    def _work(self, output: Path, verb: str, reason: str, beam: int = 0) -> WorkerEvent:
        settings, setup, job = self.settings, self.task.recipe.setup, self._job(output, beam)
        if setup:
            toolchain.require(setup.profile, settings.clang, uses_tinygrad=isinstance(setup, Setup))
        if settings.cache:
            self.project.cache_limits[settings.cache] = settings.cache_bytes
        with contextlib.ExitStack() as stack:
            held = []
            # The GPU comes first, so that a job that waits for it keeps no core from the CPU jobs.
            if self.task.uses_gpu:
                held.append(stack.enter_context(admission.gpu(settings.lock_folder)))
                self.task.event["gpu_locked"] = time.time()
                stack.callback(lambda: self.task.event.update({"gpu_unlocked": time.time()}))
            stack.enter_context(
                admission.memory.reserved(admission.memory_needed(self.task.recipe.source_bytes), settings.memory_bytes)
            )
            stack.enter_context(admission.core(settings.lock_folder))
            check_interrupt()
            self.task.event["admitted"] = time.time()
            stack.callback(lambda: self.task.event.update({"released": time.time()}))
            self.task.announce(verb, reason)
            return process.run(self.project, job, self.task.folder / "log.txt", held, self._on_event)

    def _on_event(self, event: WorkerEvent) -> None:
        self._link_is_down |= event.get("link_is_down", False)
        self._must_hash_all |= event.get("hash_all", False)
        if "note" in event:
            self.project.say_once(event["note"])
        if found := event.get("tuning"):
            tuning.merge(self.settings.tuning, self.task.request.name, found["target"], found["kernels"])

    def _publish(self, output: Path, manifest: Manifest | None) -> list[Path]:
        self.task.artifact.parent.mkdir(parents=True, exist_ok=True)
        with publish.publishing(self.task.artifact) as folder:
            if manifest:
                facts, variants = self.task.local_facts(), []
                for own in manifest.variants:
                    source = own.source and replace(own.source, path=facts["source paths"][own.variant.entry])
                    variants.append(replace(own, profile=facts["profile"], source=source))
                Manifest.joined(variants).write(folder / output.name)
            shutil.move(output, folder)
            if manifest and manifest.weights:
                shutil.move(weights_path(output), folder)
            published = [self.task.artifact.with_name(path.name) for path in sorted(folder.iterdir())]
        for path, piece in zip(
            (self.task.artifact, weights_path(self.task.artifact)), manifest.pieces if manifest else ()
        ):
            self.project.digests.note(path, piece.sha256)
        return published
