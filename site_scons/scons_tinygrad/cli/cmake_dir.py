"""`cmake-dir`: the folder in which CMake finds `add_model_library`."""

import argparse
from pathlib import Path


def run(options: argparse.Namespace) -> dict[str, str]:
    return {"folder": str(Path(__file__).with_name("cmake"))}


def show(result: dict[str, str]) -> None:
    print(result["folder"])
