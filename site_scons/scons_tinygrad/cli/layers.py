"""`layers`: the error and the range of each tensor inside an artifact."""

import argparse
import itertools
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from ..errors import Error
from ..formats.artifact import artifact_of
from ..formats.manifest import Manifest
from ..formats.model_file import ModelFile
from ..host import toolchain
from ..verify.samples import warped_images
from . import text
from .opened import Opened, manifest_of, refuse_library, variant_of

if TYPE_CHECKING:
    from ..verify.layers import Row

_POSITIVE_SEED = 2
_LARGEST_HALF = float(np.finfo(np.float16).max)


class Layer(TypedDict):
    tensor: str
    node: str
    operator: str
    least: float | None
    most: float | None
    overflows_fp16: bool
    stored: bool
    error: float | None
    share_of_limit: float | None
    wrong: bool


class Result(TypedDict):
    layers: list[Layer]
    failures: list[str]


def run(options: argparse.Namespace) -> Result:
    artifact = artifact_of(options.artifact)
    manifest = manifest_of(artifact)
    refuse_library(artifact, manifest)
    if manifest is None or manifest.source is None:
        raise Error(f"{artifact}: we did not build it from an ONNX model, so it has no layers. Try `profile`.")
    manifest = variant_of(artifact, manifest, options.part)
    if manifest.stats["c_kernels"] and manifest.tinygrad and not manifest.extras:
        raise Error(f"{artifact}: its manifest does not say where its layers lie. Build it again.")
    with tempfile.TemporaryDirectory() as folder:
        if not manifest.stats["c_kernels"]:
            _prepare_tinygrad(manifest, Path(folder))
        samples = _compared(Opened(artifact, options), manifest, options)
    by_tensor = defaultdict(list)
    for row in itertools.chain(*samples):
        by_tensor[row.tensor].append(row)
    layers = list(map(_merged, by_tensor.values()))
    wrong = [layer["node"] for layer in layers if layer["wrong"]]
    failures = [f"{artifact}: it first differs from {options.onnx} at node {node!r}." for node in wrong[:1]]
    return {"layers": layers, "failures": failures}


def _prepare_tinygrad(manifest: Manifest, folder: Path) -> None:
    """To compile the layers anew as a build would. It has not been imported yet."""
    os.environ.update(manifest.flags)
    if clang := toolchain.find_clang(os.environ.get("TINYGRAD_CC")):
        os.environ["CC"] = str(toolchain.clang_script(clang, folder))
    if llvm := toolchain.find_llvm():
        os.environ["LLVM_PATH"] = str(llvm)


def _compared(opened: Opened, manifest: Manifest, options: argparse.Namespace) -> list[list["Row"]]:
    from ..backends.tinygrad.inside import recomputed
    from ..verify import layers
    from ..verify.reference import engines
    from .against_onnx import skeleton_for

    graph = skeleton_for(opened, options.onnx)
    if set(graph.inputs) != opened.model.inputs.keys() - warped_images(manifest.inputs):
        raise Error(f"{opened.path}: it has other inputs than {options.onnx}. Name the model that it was built from.")
    samples = opened.recording(options.inputs).samples() if options.inputs else [opened.sample(_POSITIVE_SEED)]
    halves = manifest.halves
    found = []
    for inputs in samples:
        if manifest.stats["c_kernels"]:
            actual = opened.model._inside(inputs).tensors
        else:
            actual = recomputed(manifest, ModelFile(options.onnx), inputs)
        try:
            found.append(
                layers.compared(
                    graph, halves, engines.ONNXRUNTIME, inputs, actual, has_ranges=bool(manifest.variant.dimensions)
                )
            )
        except engines.Unavailable as cause:
            raise Error(f"{options.onnx}: {cause}. Mend that, or give other inputs with --inputs.") from None
    return found


def _merged(rows: Sequence["Row"]) -> Layer:
    """Of one tensor on each sample. JSON has no infinity, so that is left out."""

    def finite(values: Sequence[float], pick: np.ufunc) -> float | None:
        return float(found) if values and math.isfinite(found := pick.reduce(values)) else None

    extremes = [value for row in rows for value in row.extremes or () if math.isfinite(value)]
    findings = [row.finding for row in rows if row.finding]
    return {
        "tensor": rows[0].tensor,
        "node": rows[0].node,
        "operator": rows[0].operator,
        "least": finite([row.extremes[0] for row in rows if row.extremes], np.minimum),
        "most": finite([row.extremes[1] for row in rows if row.extremes], np.maximum),
        "overflows_fp16": any(abs(value) > _LARGEST_HALF for value in extremes),
        "stored": bool(findings),
        "error": finite([finding.error for finding in findings], np.maximum),
        "share_of_limit": finite([finding.share_of_limit for finding in findings], np.maximum),
        "wrong": any(row.is_wrong for row in rows),
    }


def show(result: Result) -> None:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    rows = [
        (
            layer["tensor"],
            layer["operator"],
            *(number(layer[end], ".4g") for end in ("least", "most")),  # type: ignore[literal-required]
            number(layer["error"], ".1e") if layer["stored"] else "fused",
            number(layer["share_of_limit"], ".0%"),
            ", ".join(["WRONG"] * layer["wrong"] + ["overflows fp16"] * layer["overflows_fp16"]),
        )
        for layer in result["layers"]
    ]
    text.table([("tensor", "operator", "least", "most", "error", "of its limit"), *rows])
