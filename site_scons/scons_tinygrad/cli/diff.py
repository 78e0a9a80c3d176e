"""`diff`: how two artifacts differ in provenance, outputs and speed."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from . import inspect, text
from .opened import Opened, runs_of

_TOO_DETAILED = ("kernels", "chunks", "key")


def run(options: argparse.Namespace) -> dict[str, Any]:
    paths, runs = (options.artifact, options.other), runs_of(options)
    first, second = (_facts(path) for path in paths)
    result: dict[str, Any] = {
        "provenance": {
            key: [first.get(key), second.get(key)] for key in {**first, **second} if first.get(key) != second.get(key)
        }
    }
    try:
        pair = [Opened(path, options) for path in paths]
    except Error as error:
        return result | {"failures": [f"outputs and speed were not compared: {error}"]}
    result["total_ms"] = [1e3 * statistics.median(opened.time_calls(runs)[1]) for opened in pair]
    inputs = pair[0].sample(1)
    try:
        ours, theirs = (opened.model(inputs) for opened in pair)
    except Error as error:
        return result | {"failures": [f"outputs were not compared: {error}"]}
    shared = {
        name: np.abs(array.astype(np.float64) - theirs[name])
        for name, array in ours.items()
        if name in theirs and array.shape == theirs[name].shape
    }
    if (name := next(iter(ours))) in shared:
        shared |= {f"{name}.{key}": shared[name][..., part] for key, part in pair[0].model.slices.items()}
    return result | {"largest_difference": {name: float(distance.max(initial=0)) for name, distance in shared.items()}}


def _facts(path: Path) -> dict[str, Any]:
    def flat(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, tuple | list) and value and isinstance(value[0], dict):
            value = {item["name"]: f"{item['dtype']} {tuple(item['shape'])}" for item in value}
        if isinstance(value, dict):
            for key, item in value.items():
                yield from flat(f"{prefix}.{key}", item)
        else:
            yield prefix, value

    found = inspect.run(argparse.Namespace(artifact=path))
    return dict(pair for key, value in found.items() if key not in _TOO_DETAILED for pair in flat(key, value))


def show(result: dict[str, Any]) -> None:
    text.table((key, *(str(value)[:48] for value in values)) for key, values in result["provenance"].items())
    text.table(
        ("largest difference", name, f"{value:.3g}") for name, value in result.get("largest_difference", {}).items()
    )
    if times := result.get("total_ms"):
        print(f"median call: {times[0]:.3f} ms and {times[1]:.3f} ms")
