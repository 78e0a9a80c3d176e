"""Random operators. Each is a function of the stream that formats/onnx_random.py adds to its inputs."""

import math
from collections.abc import Sequence

import numpy as np

from ...formats.onnx_random import DOMAIN, KEYS
from ..ir import formulas, functions, ragged, tensors, trigonometry
from ..ir.combiner import Combiner
from ..ir.dtypes import FLOAT, HALF, INT32, INT64, UINT64
from ..ir.graph import Value, constant
from ..ir.ragged import Ragged, Tensor, as_ragged
from .arithmetic import dtype_named
from .reductions import place_of_best
from .registry import operator

_FRACTION_BITS = 23  # with half a step more, such a fraction is exact in float32, and is never 0 or 1


def _squares(counters: Value, key: int) -> Value:
    """Returns 32 random bits for each counter."""
    x = first = counters * key
    second = first + key
    for addend in (first, second, first):
        x = x * x + addend
        x = (x << 32) | (x >> 32)
    return (x * x + second) >> 32


def _mixed(counter: Value) -> Value:
    return (_squares(counter, KEYS[0]) << 32) | _squares(counter, KEYS[1])


@operator("Start", domains=(DOMAIN,))
def start(state: Value) -> tuple[Value, Value]:
    seed, calls = (tensors.at(state, 0, place).convert(UINT64) for place in (0, 1))
    return _mixed(_mixed(seed) + calls).convert(INT64), state + constant([0, 1], INT64)


@operator("Fork", domains=(DOMAIN,))
def fork(parent: Value, *, salt: int) -> Value:
    return _mixed(parent.convert(UINT64) + salt).convert(INT64)


def _fractions(stream: Value, like: Ragged, count: int = 1) -> list[Value]:
    """Returns `count` uniform numbers for each element. Padding takes no counters, so room does not change a draw."""
    places, stride = constant(0, INT64), constant(count, INT64)
    for axis in reversed(range(like.rank)):
        places, stride = places + tensors.count_up(like.shape, axis, INT64) * stride, stride * like.size_along(axis)
    counters = stream.convert(UINT64) + places.convert(UINT64)
    bits = (_squares(counters + number, KEYS[0]) >> (32 - _FRACTION_BITS) for number in range(count))
    return [(own.convert(INT32).convert(FLOAT) + 0.5) * 2.0**-_FRACTION_BITS for own in bits]


def _like(x: Tensor, drawn: Value, dtype: int | None) -> Tensor:
    return ragged.of(drawn.convert(dtype_named(dtype) if dtype else x.dtype), as_ragged(x).lengths)


@operator("RandomUniformLike", takes_ragged=True)
def uniform_like(x: Tensor, stream: Value, *, low: float, high: float, dtype: int | None = None) -> Tensor:
    drawn = _fractions(stream, as_ragged(x))[0] * (high - low) + low
    if low < high:  # rounding must not reach `high`, as an exported `randint` casts the number to an integer
        drawn = functions.at_most(drawn, float(np.nextafter(FLOAT.type(high), FLOAT.type(low))))
    return _like(x, drawn, dtype)


@operator("RandomNormalLike", takes_ragged=True)
def normal_like(x: Tensor, stream: Value, *, mean: float, scale: float, dtype: int | None = None) -> Tensor:
    """By the Box-Muller transform."""
    first, second = _fractions(stream, as_ragged(x), 2)
    radius = functions.square_root(formulas.absolute(formulas.logarithm(first) * 2))
    return _like(x, radius * trigonometry.cosine(second * math.tau) * scale + mean, dtype)


@operator("RandomUniform")
def uniform(stream: Value, *, shape: Sequence[int], low: float, high: float, dtype: int) -> Tensor:
    return uniform_like(Value(tuple(shape), FLOAT), stream, low=low, high=high, dtype=dtype)


@operator("RandomNormal")
def normal(stream: Value, *, shape: Sequence[int], mean: float, scale: float, dtype: int) -> Tensor:
    return normal_like(Value(tuple(shape), FLOAT), stream, mean=mean, scale=scale, dtype=dtype)


@operator("Bernoulli", takes_ragged=True)
def bernoulli(chances: Tensor, stream: Value, *, dtype: int | None = None) -> Tensor:
    whole = as_ragged(chances)
    return _like(chances, _fractions(stream, whole)[0] < whole.padded.convert(FLOAT), dtype)


@operator("Multinomial")
def multinomial(logits: Value, stream: Value, *, sample_size: int, dtype: int) -> Value:
    """Picks the largest logit after adding Gumbel noise, which can never pick a class that -inf masks."""
    batch, classes = logits.shape
    (fractions,) = _fractions(stream, as_ragged(Value((batch, sample_size, classes), FLOAT)))
    # A device whose logarithm is rough near 1 may give 0 there.
    waits = functions.at_least(-formulas.logarithm(fractions), 2.0 ** -(_FRACTION_BITS + 1))
    # Beside large logits, such as those of a row that is all masked, the noise would be rounded away.
    logits = logits.convert(FLOAT) if logits.dtype == HALF else logits
    peak = tensors.reduce(logits, Combiner.MAXIMUM, [1], may_drop_nan=True)
    shifted = logits - functions.is_infinite(peak).select(0, peak)
    noisy = tensors.reshape(shifted.convert(FLOAT), (batch, 1, classes)) - formulas.logarithm(waits)
    return tensors.reshape(place_of_best(noisy, 2, Combiner.MAXIMUM), (batch, sample_size)).convert(dtype_named(dtype))
