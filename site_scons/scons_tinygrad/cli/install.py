"""`install`: puts a bundle on the robot."""

import argparse
import os
from pathlib import Path
from typing import TypedDict

from ..formats import bundle


class Result(TypedDict):
    current: str


def run(options: argparse.Namespace) -> Result:
    key = options.trusted_key or os.environ.get("TINYGRAD_TRUSTED_KEY")
    return {"current": str(bundle.install(options.bundle, options.folder, Path(key).expanduser() if key else None))}


def show(result: Result) -> None:
    print(f"Installed as {result['current']}")
