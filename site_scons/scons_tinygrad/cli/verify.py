"""`verify`: integrity, staleness, test vectors, any deadline and, on request, the model itself."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ..errors import Error
from ..formats import manifest as manifests
from ..formats import onnx_file, parts, publish, verdict
from ..formats.artifact import artifact_of
from ..formats.files import sha256_file
from ..formats.manifest import Manifest
from ..runtime import timing
from ..verify import vectors
from . import on_the_robot, text
from .opened import Opened, manifest_of, variant_of

if TYPE_CHECKING:  # Python 3.10 lacks it
    from typing import Required


class Outcome(TypedDict, total=False):
    ok: Required[bool]
    checks: list[str]
    errors: dict[str, float]
    p99_ms: float  # of the slowest part, if it has a deadline
    unchecked: str | None
    warnings: list[str]


class Result(TypedDict):
    artifacts: dict[str, Outcome]
    failures: list[str]


def run(options: argparse.Namespace) -> Result:
    found: dict[str, Outcome] = {}
    failures = []
    for artifact in _artifacts(options):
        try:
            found[str(artifact)] = _verify_all(artifact, options)
        except Error as error:
            found[str(artifact)] = {"ok": False}
            failures.append(str(error) if str(artifact) in str(error) else f"{artifact}: {error}")
    return {"artifacts": found, "failures": failures}


def _artifacts(options: argparse.Namespace) -> list[Path]:
    """In a folder, a pickle with no manifest is foreign, and fails."""
    folder = options.artifact
    if not folder.is_dir():
        return [artifact_of(folder)]
    if options.onnx:
        raise Error(f"{folder}: --onnx compares one artifact. Name it.")
    found = on_the_robot.artifacts_in(folder)
    if not found:
        raise Error(f"{folder}: it holds no artifacts. Run scons, or check the path.")
    return found


def _check_sources(artifact: Path, manifest: Manifest | None, named: Path | None) -> list[str]:
    if not (manifest and manifest.source):
        return []
    usual = dict.fromkeys([artifact.parent / manifest.source.path, artifact.parent / Path(manifest.source.path).name])
    sources = [named] if named else list(filter(onnx_file.exists, usual))
    for source in sources:
        _check_source(source, manifest)
    return ["source"] * len(sources)


def _verify_all(artifact: Path, options: argparse.Namespace) -> Outcome:
    """Checks each of its variants, or the one that --part names."""
    whole = manifest_of(artifact)
    variants: Sequence[Manifest | None] = whole.variants if whole else [None]
    if whole and (options.part or (options.onnx and len({own.variant.entry for own in whole.variants}) > 1)):
        variants = [variant_of(artifact, whole, options.part)]
    result: Outcome = {"ok": True, "checks": []}
    for variant in variants:
        label = variant.variant.label if variant else ""
        if variant and artifact.suffix == ".a" and not (options.onnx or on_the_robot.must_run(variant)):
            own = _verify_static(artifact, variant)
        else:
            own = _verify(Opened(artifact, options, label), options)
        result["checks"] += own["checks"]
        if "p99_ms" in own:
            result["p99_ms"] = max(own["p99_ms"], result.get("p99_ms", 0))
        prefix = f"{label}: " * bool(label)
        if "errors" in own:
            result["errors"] = result.get("errors", {}) | {
                prefix + name: error for name, error in own["errors"].items()
            }
        else:
            result["unchecked"] = result.get("unchecked") or own.get("unchecked")
            result["warnings"] = [*result.get("warnings", ()), *(prefix + line for line in own.get("warnings", ()))]
    is_checked = whole and all(own.vectors and not verdict.why_unchecked(own.verification) for own in whole.variants)
    has_run = "test vectors" in result["checks"]
    if options.record and whole and is_checked and len(variants) == len(whole.variants) and has_run:
        with publish.changing(artifact):
            if manifests.read(artifact) == whole:
                manifests.note_checked_on_target(artifact)
    return result


def _verify_static(artifact: Path, manifest: Manifest) -> Outcome:
    """Its test vectors run in the program that links it."""
    parts.checked_paths(artifact, manifest)
    return {
        "ok": True,
        "checks": ["integrity", *_check_sources(artifact, manifest, None)],
        "unchecked": verdict.why_unchecked(manifest.verification),
        "warnings": verdict.warnings(manifest.verification),
    }


def _verify(opened: Opened, options: argparse.Namespace) -> Outcome:
    artifact, manifest = opened.path, opened.manifest
    checks = ["integrity", *_check_sources(artifact, manifest, options.onnx)]
    if manifest and manifest.chunks and artifact.exists() and sha256_file(artifact) != manifest.file.sha256:
        raise Error(
            f"{artifact}: this whole pickle is not the one in the parts beside it, and openpilot would prefer it. "
            "Delete it."
        )
    if manifest and manifest.vectors:
        try:
            vectors.check(opened.model._padded(), manifest)
            for camera in manifest.warps:
                vectors.check(Opened(artifact, options, camera).model._padded(), manifest.of_warp(camera))
        except Error as error:
            raise Error(
                f"its test vectors fail here: {error}. Do not use it; build it again for this machine."
            ) from None
        checks.append("test vectors")
    else:
        opened.model._padded()(opened.sample(1))
    result: Outcome = {"ok": True, "checks": checks}
    if manifest and manifest.deadline:
        result["p99_ms"] = timing.check_deadline(opened.model, manifest, manifest.deadline)
        checks.append("deadline")
    unchecked = verdict.why_unchecked(manifest.verification) if manifest else None
    if options.onnx:
        reference, result["errors"] = _against_onnx(opened, options.onnx)
        checks.append(reference)
    elif manifest:
        result["unchecked"], result["warnings"] = unchecked, verdict.warnings(manifest.verification)
    return result


def _check_source(path: Path, manifest: Manifest) -> None:
    assert manifest.source is not None
    found = onnx_file.scan(path)
    if found["sha256"] == manifest.quantisation.get("model_sha256"):
        return
    external = {name: sha256_file(onnx_file.external_path(path, name)) for name in found["external_data"]}
    if (found["sha256"], external) != (manifest.source.sha256, manifest.source.external_data):
        raise Error(f"stale: {path} is not the model that it was built from. Run scons.")


def _against_onnx(opened: Opened, path: Path) -> tuple[str, dict[str, float]]:
    """The reference that ran, and each output's error."""
    from . import against_onnx

    return against_onnx.check(opened, path)


def show(result: Result) -> None:
    def status(found: Outcome) -> str:
        return "FAILED" if not found["ok"] else "unchecked" if found.get("unchecked") else "ok"

    artifacts = result["artifacts"].items()
    text.table((status(found), name, ", ".join(dict.fromkeys(found.get("checks", ())))) for name, found in artifacts)
    for name, found in artifacts:
        if "p99_ms" in found:
            print(f"{name}: p99 is {found['p99_ms']:.3g} ms")
        for warning in found.get("warnings", ()):
            print(f"{name}: {warning}")
