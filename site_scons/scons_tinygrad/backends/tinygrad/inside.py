"""The tensors of a model that tinygrad's kernels run, computed one at a time so that each can be read."""

from ...compiler import pipeline
from ...compiler.frontend.opened import OpenedModel
from ...formats.manifest import Manifest
from ...formats.model_file import ModelFile
from ...formats.precision import halves_on
from ...openpilot import roles
from ...verify.samples import Arrays
from .. import tinygrad


def recomputed(manifest: Manifest, file: ModelFile, inputs: Arrays) -> Arrays:
    """Unlike a search of the artifact's own memory, this also finds tensors that are far from right."""
    device, graph = manifest.target.device, OpenedModel(file, roles.cut_of(manifest)).imported().graph
    halves = halves_on(device, manifest.flags, manifest.precision)
    return tinygrad.layers_of(pipeline.optimised(graph, halves), device, inputs)
