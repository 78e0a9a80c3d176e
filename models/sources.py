"""Finds the models to build, for the SConscript."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import SCons.Action

REQUIRED = ("driving_vision", "driving_policy", "dmonitoring_model")
BIG = ("big_driving_vision", "big_driving_policy")


def find(env: Any) -> dict[str, Any]:
    """Each model's name and node. A reference model stands in for a required one that is absent."""
    files = sorted(Path(env.Dir("#models").abspath).iterdir())
    names = (path.name.removesuffix(".chunkmanifest") for path in files if not path.name.startswith("."))
    found = {name[: -len(".onnx")]: env.fs.File(f"#models/{name}") for name in names if name.lower().endswith(".onnx")}
    for name in REQUIRED:
        found[name] = found.get(name) or _reference(env, name)
    for name in BIG:
        found.setdefault(name, found[name.removeprefix("big_")])
    return found


def _reference(env: Any, name: str) -> Any:
    """Generated under build/, so that no file of the user's is ever overwritten or cleaned."""
    node = env.File(f"#build/reference/{name}.onnx")
    if not node.has_builder():
        line = f"generate $TARGET: models/{name}.onnx is absent, so an UNTRAINED reference model stands in"
        env.Command(
            node,
            ["#models/reference.py", "#models/layers.py", "#modeld/constants.py"],
            SCons.Action.Action(_generate, line),
        )
        env.NoCache(node)
    return node


def _generate(target: list[Any], source: list[Any], env: Any) -> int:
    return subprocess.call([sys.executable, "-m", "models.reference", target[0].abspath], cwd=env.Dir("#").abspath)
