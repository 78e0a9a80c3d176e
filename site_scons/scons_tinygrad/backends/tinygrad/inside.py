"""The tensors of a model that tinygrad's kernels run, computed one at a time so that each can be read."""

from ...compiler import pipeline
from ...compiler.frontend.opened import OpenedModel
from ...formats.artifact import Device, Extras
from ...formats.manifest import Manifest
from ...formats.model_file import ModelFile
from ...formats.quantisation import kept_from_halves
from ...openpilot import roles
from ...runtime.tensor_bridge import bridge
from ...verify.samples import Arrays
from . import writer_for
from .documented import Context, known_flags


def recomputed(manifest: Manifest, file: ModelFile, inputs: Arrays) -> Arrays:
    """Unlike a search of the artifact's own memory, this also finds tensors that are far from right."""
    device, graph = manifest.target.device, OpenedModel(file, roles.cut_of(manifest)).imported().graph
    graph = pipeline.optimised(graph, manifest.halves, kept_from_halves(manifest.quantisation))
    writer = writer_for(graph, device, manifest.extras or Extras.ARITHMETIC, stores_halves=device != Device.CL)
    with Context(**known_flags(writer.flags)):
        return writer.layers({name: bridge().from_numpy(inputs[name], device) for name in graph.inputs})
