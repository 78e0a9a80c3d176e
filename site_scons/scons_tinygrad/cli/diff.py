"""`diff`: how two artifacts differ in provenance, outputs and speed."""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Required, TypedDict

from ..errors import Error
from ..verify import compare, limits, vectors
from . import inspect, text
from .opened import Opened, runs_of

_TOO_DETAILED = ("kernels", "layers", "chunks", "key", "others")


class Result(TypedDict, total=False):
    """It ends where a comparison failed."""

    provenance: Required[dict[str, list[Any]]]
    total_ms: list[float]
    largest_difference: dict[str, float]
    beyond_rounding: dict[str, str | None]
    failures: list[str]


def run(options: argparse.Namespace) -> Result:
    paths, runs = (options.artifact, options.other), runs_of(options)
    first, second = (_facts(path, options.part) for path in paths)
    result: Result = {
        "provenance": {
            key: [first.get(key), second.get(key)] for key in {**first, **second} if first.get(key) != second.get(key)
        }
    }
    try:
        pair = [Opened(path, options) for path in paths]
    except Error as error:
        return {**result, "failures": [f"outputs and speed were not compared: {error}"]}
    result["total_ms"] = [1e3 * statistics.median(opened.time_calls(runs)[1]) for opened in pair]
    inputs = pair[0].sample(1)
    try:
        ours, theirs = (opened.model._padded()(inputs) for opened in pair)
    except Error as error:
        return {**result, "failures": [f"outputs were not compared: {error}"]}
    shared = {
        name: compare.distance(array, theirs[name])
        for name, array in ours.items()
        if name in theirs and array.shape == theirs[name].shape
    }
    if (name := next(iter(ours))) in shared:
        shared |= {f"{name}.{key}": shared[name][..., part] for key, part in pair[0].model.slices.items()}
    result["largest_difference"] = {name: float(distance.max(initial=0)) for name, distance in shared.items()}
    return {**result, "beyond_rounding": _beyond_rounding(*pair)}


def _beyond_rounding(first: Opened, second: Opened) -> dict[str, str | None]:
    """For each output, how the two differ by more than their checks allow them between them, or None."""
    if not (first.manifest and second.manifest):
        return {}
    theirs = {case.sample: case.expected for case in vectors.read(second.manifest)}
    verdicts: dict[str, str | None] = {}
    for case in (case for case in vectors.read(first.manifest) if case.sample in theirs):
        ours, others = first.model._padded()(case.inputs), second.model._padded()(case.inputs)
        for name in (name for name in case.expected if name in theirs[case.sample]):
            if ours[name].shape != others[name].shape:
                continue
            bounds = limits.around(ours[name], case.expected[name], theirs[case.sample][name])
            try:
                compare.check_output(name, others[name], bounds, first.model.slices if name == next(iter(ours)) else {})
                verdicts.setdefault(name, None)
            except Error as error:
                verdicts[name] = verdicts.get(name) or f"{error}, on {case.title}"
    return verdicts


def _facts(path: Path, part: str | None) -> dict[str, Any]:
    def flat(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
        if prefix in ("inputs", "outputs"):
            value = {item["name"]: f"{item['dtype']} {tuple(item['shape'])}" for item in value}
        if isinstance(value, dict):
            for key, item in value.items():
                yield from flat(f"{prefix}.{key}", item)
        else:
            yield prefix, value

    found = inspect.run(argparse.Namespace(artifact=path))
    found = next((own for own in found.get("others", ()) if own["part"] == part), found)
    return dict(pair for key, value in found.items() if key not in _TOO_DETAILED for pair in flat(key, value))


def show(result: Result) -> None:
    text.table((key, *(str(value)[:48] for value in values)) for key, values in result["provenance"].items())
    text.table(
        ("largest difference", name, f"{value:.3g}") for name, value in result.get("largest_difference", {}).items()
    )
    for name, difference in result.get("beyond_rounding", {}).items():
        print(difference or f"output {name!r} agrees to within rounding")
    if times := result.get("total_ms"):
        print(f"median call: {times[0]:.3f} ms and {times[1]:.3f} ms")
