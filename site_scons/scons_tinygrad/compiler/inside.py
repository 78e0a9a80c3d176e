"""The values that an artifact gives its ONNX model's tensors, whichever back end made it."""

from typing import Any

from ..formats.manifest import Manifest
from ..formats.model_file import ModelFile
from ..openpilot import roles
from ..runtime import layers
from ..verify.precision import halves_on
from ..verify.samples import Arrays
from . import pipeline
from .backends import tinygrad
from .frontend.opened import OpenedModel


def values_inside(jit: Any, manifest: Manifest, file: ModelFile, inputs: Arrays) -> Arrays:
    if manifest.stats["c_kernels"]:
        return layers.values(jit, manifest, inputs)
    device, graph = manifest.target.device, OpenedModel(file, roles.cut_of(manifest)).imported().graph
    halves = halves_on(device, manifest.flags, manifest.precision)
    return tinygrad.layers_of(pipeline.optimised(graph, halves), device, inputs)
