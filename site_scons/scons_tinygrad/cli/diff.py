"""`diff`: how two artifacts differ in provenance, outputs and speed."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from ..errors import Error
from ..formats.manifest import CHECKS, LENGTHS
from ..runtime import timing
from ..verify import compare, limits, padding, relative_error, vectors
from ..verify.samples import Arrays
from . import inspect, text
from .opened import Opened, runs_of

if TYPE_CHECKING:  # Python 3.10 lacks it
    from typing import Required

_TOO_DETAILED = ("kernels", "layers", "chunks", "key", "others")
_OF_EACH_OUTPUT = re.compile(r"(verification|quantisation)\.\w+\.")


class Result(TypedDict, total=False):
    """It ends where a comparison failed."""

    provenance: Required[dict[str, list[Any]]]
    total_ms: list[float]
    largest_difference: dict[str, float]
    frames: int
    error: dict[str, float]  # of the second artifact from the first on those, as `max_error` counts it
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
    times = [timing.time_calls(opened.model, opened.manifest, runs, is_exact=True) for opened in pair]
    result["total_ms"] = [timing.percentile_ms(own.finished, 50) for own in times]
    largest, sums = dict[str, float](), list[relative_error.FrameSums]()
    try:
        for outputs in _outputs(pair, options.inputs):
            ours, theirs = (_with_slices(own, pair[0].model.slices) for own in outputs)
            shared = [name for name, array in ours.items() if name in theirs and array.shape == theirs[name].shape]
            for name in shared:
                largest[name] = float(compare.distance(ours[name], theirs[name]).max(initial=largest.get(name, 0)))
            sums.append(_sums(pair, outputs, shared))
    except Error as error:
        return {**result, "failures": [f"outputs were not compared: {error}"]}
    result["largest_difference"] = largest
    if options.inputs:
        in_all = [name for name in sums[0] if all(name in frame for frame in sums)]
        result["frames"] = len(sums)
        result["error"] = relative_error.errors_of([{name: frame[name] for name in in_all} for frame in sums])
    return {**result, "beyond_rounding": _beyond_rounding(*pair)}


def _outputs(pair: Sequence[Opened], path: Path | None) -> Iterator[list[Arrays]]:
    """If the frames leave out state of a fixed size, each artifact carries its own from one to the next."""
    models = [opened.model._padded() for opened in pair]
    if path is None:
        yield [model(pair[0].sample(1)) for model in models]
        return
    recordings = [opened.recording(path) for opened in pair]
    for model in models:
        model.reset()
    for file in recordings[0].files:
        contents = [recording.read(file) for recording in recordings]
        for samples in zip(*(own.samples for own in contents)):
            yield [
                model({name: array for name, array in sample.items() if name not in own.missing or not array.size})
                for model, sample, own in zip(models, samples, contents)
            ]


def _with_slices(outputs: Arrays, slices: Mapping[str, slice]) -> Arrays:
    name, array = next(iter(outputs.items()))
    return outputs | {f"{name}.{key}": array[..., part] for key, part in slices.items() if array.ndim}


def _sums(pair: Sequence[Opened], outputs: Sequence[Arrays], names: Sequence[str]) -> relative_error.FrameSums:
    """Padding is left out, since it would count as integers that agree."""
    ours, theirs = (
        _with_slices(padding.trimmed(own, opened.model._interface.outputs), pair[0].model.slices)
        for opened, own in zip(pair, outputs)
    )
    return relative_error.sums_of(theirs, ours, [name for name in names if name not in (CHECKS, LENGTHS)])


def _beyond_rounding(first: Opened, second: Opened) -> dict[str, str | None]:
    """For each output, how the two differ by more than their checks allow them between them, or None."""
    if not (first.manifest and second.manifest):
        return {}
    if first.manifest.quantisation.get("model_sha256") != second.manifest.quantisation.get("model_sha256"):
        return {}  # each was checked against its own model, with limits that may hide all that quantising costs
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
    # Each output has rows of its own in these, which would bury the rest. --json has them.
    facts = {key: own for key, own in result["provenance"].items() if not _OF_EACH_OUTPUT.match(key)}
    text.table((key, *(str(value)[:48] for value in values)) for key, values in facts.items())
    text.table(
        ("largest difference", name, f"{value:.3g}") for name, value in result.get("largest_difference", {}).items()
    )
    text.table(
        (f"error over {result['frames']} frames", name, f"{value:.3g}")
        for name, value in result.get("error", {}).items()
    )
    for name, difference in result.get("beyond_rounding", {}).items():
        print(difference or f"output {name!r} agrees to within rounding")
    if times := result.get("total_ms"):
        print(f"median call: {times[0]:.3f} ms and {times[1]:.3f} ms")
