"""Draws noise inside the reference's graph, for a tensor in a loop, or one whose size depends on the data."""

import copy

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from . import editing

_REACH = 2.0
_SEEDS = 1 << 24  # ONNX keeps some seeds in a float32
_SEED_SPACING = 2654435761  # a Dropout adds one to its seed at each call, so two seeds must not be neighbours
_OPSET_WITHOUT_GENERATORS = 22  # from which on onnxruntime has no random operator but Dropout
_POOL, _POOL_SIZE = "scons-tinygrad/pool of noise", 65521  # a prime, so that no two rows of a tensor get the same
_BITS_OF_A_PLACE, _UNUSED_DRAWS = 16, 4  # a Dropout's first draws hardly change from one call to the next


class Generators:
    def __init__(self, rewrite: editing.Rewrite, top: GraphProto, opset: int) -> None:
        self._rewrite, self._top, self._opset, self._has_pool = rewrite, top, opset, False

    def like(self, tensor: str, number: int) -> str:
        """Returns uniform float32 noise in the tensor's shape, which differs by `number` and with each execution."""
        emit, constant, int64 = self._rewrite.emit, self._rewrite.constant, TensorProto.INT64
        if self._opset < _OPSET_WITHOUT_GENERATORS:
            return emit("RandomUniformLike", tensor, dtype=1, low=-_REACH, high=_REACH, seed=float(number))
        if not self._has_pool:
            pool = np.random.default_rng(0).uniform(-_REACH, _REACH, _POOL_SIZE).astype(np.float32)
            self._top.initializer.append(numpy_helper.from_array(pool, _POOL))
            self._has_pool = True
        start = self._random_place(number)
        places = emit("Range", start, emit("Add", start, emit("Size", tensor)), constant(1, int64))
        noise = emit("Gather", _POOL, emit("Mod", places, constant(_POOL_SIZE, int64)))
        return emit("Reshape", noise, emit("Shape", tensor), allowzero=1)

    def _random_place(self, number: int) -> str:
        """A Dropout in training keeps each power of two by the toss of a coin, so their sum is a random integer."""
        emit, constant = self._rewrite.emit, self._rewrite.constant
        powers = constant([0] * _UNUSED_DRAWS + [1 << bit for bit in range(_BITS_OF_A_PLACE)])
        kept = emit(
            "Dropout", powers, constant(0.5), constant(True, TensorProto.BOOL), seed=number * _SEED_SPACING % _SEEDS
        )
        return emit("Cast", emit("ReduceSum", kept, keepdims=0), to=TensorProto.INT64)


def reseeded(noisy: ModelProto, seed: tuple[int, int]) -> ModelProto:
    """Returns a copy whose generators draw other noise. The model's own random operators were spelt out earlier."""
    other, random = copy.deepcopy(noisy), np.random.default_rng(seed)
    for node in editing.all_nodes(other.graph):
        for item in node.attribute if node.op_type in ("RandomUniformLike", "Dropout") else ():
            if item.name == "seed":
                setattr(item, "i" if node.op_type == "Dropout" else "f", random.integers(1, _SEEDS))
    return other
