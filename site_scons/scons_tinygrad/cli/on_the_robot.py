"""Finds the artifacts that only the robot can finish checking, and runs one of them before it is installed."""

import os
import subprocess
import sys
from pathlib import Path

from ..errors import Error
from ..formats.artifact import Device, Kind, artifact_of, manifest_path
from ..formats.manifest import Manifest
from ..library import names


def artifacts_in(folder: Path) -> list[Path]:
    """A build's own folders are left out."""
    paths = (
        path for path in folder.rglob("*") if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    artifacts = {artifact_of(path) for path in paths if path.is_file() and not path.with_name("compile.json").exists()}
    return sorted(filter(_is_artifact, artifacts))


def _is_artifact(path: Path) -> bool:
    """A library with no manifest is none of a model."""
    if path.suffix in names.SUFFIXES:
        return manifest_path(path).exists()
    return path.suffix in (".pkl", ".thneed") and not path.name.endswith("_metadata.pkl")


def must_run(whole: Manifest) -> bool:
    """Returns whether it has a deadline, or kernels that the robot's own driver compiles."""
    if whole.deadline:
        return True
    parts = (whole, *map(whole.of_warp, whole.warps))
    return any(own.target.device == Device.CL and not own.tinygrad and own.kind != Kind.THNEED for own in parts)


def try_out(release: Path, artifact: Path) -> None:
    """Runs `verify` in a process of its own, which a driver's crash can end, with the release's own tinygrad."""
    package = Path(__file__).parents[1]
    start = f"import sys; sys.path[0] = sys.argv.pop(1); from {package.name}.cli import main; sys.exit(main())"
    command = [sys.executable, "-B", "-c", start, str(package.parent), "verify", str(artifact.absolute())]
    variables = os.environ | ({"TINYGRAD_ROOT": str(release.absolute())} if (release / "tinygrad").is_dir() else {})
    result = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if result.returncode:
        last = result.stderr.strip().rpartition("\n")[2].removeprefix("scons-tinygrad: ")
        ending = f"{artifact}: its check ended with status {result.returncode}. Check the device's driver."
        raise Error(last.replace(str(artifact.absolute()), str(artifact)) if result.returncode == 1 else ending)
