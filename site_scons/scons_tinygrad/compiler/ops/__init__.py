"""One definition for each ONNX operator, in terms of the graph's primitives. One file for each family."""

from . import (  # noqa: F401 - importing a family registers it
    arithmetic,
    attention,
    attributes,
    blocks,
    constants,
    fused,
    indexing,
    matrices,
    movement,
    normalization,
    products,
    quantization,
    quantized_layers,
    random,
    recurrent,
    reductions,
    resize,
    rotary,
    sampling,
    selection,
    sequences,
    signal,
    tensorrt,
    transformers,
    unary,
    unique,
    windows,
)
from .ragged import attention as ragged_attention  # noqa: F401
from .ragged import elements, indices, shapes  # noqa: F401
from .ragged import products as ragged_products  # noqa: F401
from .ragged import recurrent as ragged_recurrent  # noqa: F401
from .ragged import resize as ragged_resize  # noqa: F401
from .ragged import windows as ragged_windows  # noqa: F401
from .registry import DEFINITIONS, Definition, find

__all__ = ["DEFINITIONS", "Definition", "find"]
