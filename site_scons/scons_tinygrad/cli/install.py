"""`install`: puts a bundle on the robot."""

import argparse
import os
from pathlib import Path
from typing import TypedDict

from ..errors import Error
from ..formats import bundle
from ..formats import manifest as manifests
from ..formats.artifact import manifest_path
from . import on_the_robot


class Result(TypedDict):
    current: str
    checked: list[str]


def run(options: argparse.Namespace) -> Result:
    key, checked = options.trusted_key or os.environ.get("TINYGRAD_TRUSTED_KEY"), list[str]()

    def check(folder: Path) -> None:
        for artifact in (own for own in on_the_robot.artifacts_in(folder) if manifest_path(own).exists()):
            if on_the_robot.must_run(manifests.read(artifact)):
                _try_out(options.bundle, folder, artifact)
                checked.append(str(artifact.relative_to(folder)))

    current = bundle.install(options.bundle, options.folder, Path(key).expanduser() if key else None, check)
    return {"current": str(current), "checked": checked}


def _try_out(archive: Path, folder: Path, artifact: Path) -> None:
    try:
        on_the_robot.try_out(folder, artifact)
    except Error as error:
        raise Error(f"{archive}: {str(error).replace(f'{folder}/', '')} The installed set is unchanged.") from None


def show(result: Result) -> None:
    for name in result["checked"]:
        print(f"{name} has passed its checks on this machine")
    print(f"Installed as {result['current']}")
