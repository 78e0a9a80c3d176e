"""An artifact, loaded, with inputs to run it on. A pickle and a thneed look the same from here."""

import argparse
import time
from pathlib import Path

from ..errors import Error, whole_number
from ..formats import manifest as manifests
from ..formats.artifact import Kind, artifact_of, manifest_path
from ..formats.manifest import Manifest
from ..runtime import loader, timing
from ..verify.recording import Recording
from ..verify.samples import Arrays

MAX_RUNS = 1_000_000


def manifest_of(artifact: Path) -> Manifest | None:
    """Only a thneed can do without one."""
    if artifact.suffix == ".thneed" and not manifest_path(artifact).exists():
        return None
    return manifests.read(artifact)


def refuse_library(artifact: Path, manifest: Manifest | None) -> None:
    if manifest and manifest.kind == Kind.LIBRARY:
        raise Error(f"{artifact}: a library does not show its kernels. A TinygradModel of the model has the same.")


def runs_of(options: argparse.Namespace) -> int:
    return whole_number("--runs", options.runs, 1, MAX_RUNS)


def variant_of(artifact: Path, whole: Manifest, part: str | None) -> Manifest:
    """Returns the one that --part names, which it need not if there is no choice."""
    by_label = {own.variant.label: own for own in whole.variants}
    if part in by_label:
        return by_label[part]
    if len(by_label) > 1:
        raise Error(f"{artifact}: it has the parts {', '.join(by_label)}. Name one of them with --part.")
    return whole


class Opened:
    """One variant of it, or one of its warps."""

    def __init__(self, path: Path, options: argparse.Namespace, part: str | None = None) -> None:
        self.path, part = artifact_of(path), part or options.part
        self.manifest = whole = manifest_of(self.path)
        if whole:
            self.manifest = whole.of_warp(part) if part in whole.warps else variant_of(self.path, whole, part)
            part = part or self.manifest.variant.label or None
        start = time.perf_counter()
        self.model = loader.load(
            self.path, threads=options.threads, allow_other_tinygrad=options.allow_other_tinygrad, part=part
        )
        self.load_seconds, self.engine = time.perf_counter() - start, self.model._engine

    def sample(self, seed: int) -> Arrays:
        return timing.sample_for(self.model, self.manifest, seed)

    def recording(self, path: Path) -> Recording:
        return Recording(path, [self.model._interface])
