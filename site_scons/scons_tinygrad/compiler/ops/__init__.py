"""One definition for each ONNX operator, in terms of the graph's primitives. One file for each family."""

from . import (  # noqa: F401 - importing a family registers it
    arithmetic,
    attributes,
    blocks,
    constants,
    fused,
    indexing,
    movement,
    normalization,
    products,
    quantization,
    quantized_layers,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    signal,
    transformers,
    unary,
    windows,
)
from .ragged import elements, indices, shapes  # noqa: F401
from .registry import DEFINITIONS, Definition, find

__all__ = ["DEFINITIONS", "Definition", "find"]
