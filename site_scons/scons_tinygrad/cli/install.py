"""`install`: puts a bundle on the robot."""

import argparse
import os
from pathlib import Path
from typing import Any

from ..formats import bundle


def run(options: argparse.Namespace) -> dict[str, Any]:
    key = options.trusted_key or os.environ.get("TINYGRAD_TRUSTED_KEY")
    return {"current": str(bundle.install(options.bundle, options.folder, Path(key).expanduser() if key else None))}


def show(result: dict[str, Any]) -> None:
    print(f"Installed as {result['current']}")
