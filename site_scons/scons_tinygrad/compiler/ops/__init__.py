"""One definition for each ONNX operator, in terms of the graph's primitives. One file for each family."""

from . import (  # noqa: F401 - importing a family registers it
    arithmetic,
    constants,
    indexing,
    movement,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    transformers,
    unary,
    windows,
)
from .registry import DEFINITIONS, Definition, find

__all__ = ["DEFINITIONS", "Definition", "find"]
