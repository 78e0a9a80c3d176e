"""Normalisations. They square their inputs, which overflows a half from 256 on, so all work in float32."""

from collections.abc import Iterable, Sequence

from onnx import TensorProto

from ..ir import formulas, primitives, tensors
from ..ir.dtypes import DOUBLE, FLOAT, Unsupported
from ..ir.functions import square_root
from ..ir.graph import Value
from ..ir.primitives import Combiner, Window
from ..ir.tensors import along, axis_of, mean
from .registry import MICROSOFT, operator


def standardised(x: Value, axes: Iterable[int], epsilon: float) -> tuple[Value, Value, Value]:
    """With the mean, and the reciprocal of the deviation."""
    axes = list(axes)
    centre = mean(x, axes)
    centred = x - centre
    factor = 1 / square_root(mean(centred * centred, axes) + epsilon)
    return centred * factor, centre, factor


def _widened(x: Value, stash_type: int = TensorProto.FLOAT) -> Value:
    """A `stash_type` may ask for more than float32. Where it asks for less, as for any half, it gets float32."""
    return x.convert(DOUBLE if x.dtype == DOUBLE or stash_type == TensorProto.DOUBLE else FLOAT)


def _per_channel(values: Value, x: Value) -> Value:
    return along(values.convert(x.dtype), min(1, x.rank - 1), x.rank)


@operator("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    outputs: int,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Value]:
    """Without `spatial`, its settings are for each element of a sample, and not for each channel."""
    if outputs > 1 and not training_mode:
        raise Unsupported("is in the training mode of an old opset", remedy="Export the model in evaluation mode.")
    training_mode = training_mode or not is_test  # which says so before opset 7
    is_known = not training_mode and all(value.data is not None for value in (scale, bias, centre, variance))
    exact = DOUBLE if is_known or x.dtype == DOUBLE else FLOAT
    running = []
    if training_mode:
        wide, axes = x.convert(exact), [0, *range(2, x.rank)] if spatial else [0]
        centred = wide - mean(wide, axes)
        found = [tensors.reshape(mean(values, axes), centre.shape) for values in (wide, centred * centred)]
        running = [
            old * momentum + new.convert(old.dtype) * (1 - momentum) for old, new in zip((centre, variance), found)
        ]
        centre, variance = found
    factor = scale.convert(exact) / square_root(variance.convert(exact) + epsilon)
    shift = bias.convert(exact) - centre.convert(exact) * factor
    wide = _widened(x)
    factor, shift = (
        _per_channel(part, wide) if part.rank == 1 else part.convert(wide.dtype) for part in (factor, shift)
    )
    return [(wide * factor + shift).convert(x.dtype), *running]


@operator("InstanceNormalization", in_float32=True)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return standardised(x, range(2, x.rank), epsilon)[0] * _per_channel(scale, x) + _per_channel(bias, x)


@operator("GroupNormalization", in_float32=True)
def group_normalization(
    x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Value:
    grouped = tensors.reshape(_widened(x, stash_type), (x.shape[0], num_groups, -1, *x.shape[2:]))
    normalised = tensors.reshape(standardised(grouped, range(2, grouped.rank), epsilon)[0].convert(x.dtype), x.shape)
    # Before opset 21 they have one number for each group.
    scale, bias = (tensors.repeat(values, [x.shape[1] // values.size], each=True) for values in (scale, bias))
    return normalised * _per_channel(scale, x) + _per_channel(bias, x)


@operator("GroupNorm", "SkipGroupNorm", domains=(MICROSOFT,), in_float32=True)
def fused_group_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    """Returns the sum of its input, its skip and its bias too. The activation is SiLU."""
    channels = x.rank - 1 if channels_last else 1
    if skip and skip.rank == 2:
        skip = tensors.move_axis(tensors.reshape(skip, (*skip.shape, 1, 1)), 1, channels)
    summed = x + skip if skip else x
    summed = summed + along(bias, channels, x.rank) if bias else summed
    planes = tensors.move_axis(summed, channels, 1)
    result = group_normalization(planes, scale, shift, epsilon=epsilon, num_groups=groups)
    return tensors.move_axis(result * formulas.sigmoid(result) if activation else result, 1, channels), summed


@operator("LayerNormalization")
def layer_normalization(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value, Value]:
    wide = _widened(x, stash_type)
    normalised, centre, factor = standardised(wide, range(axis_of(x, axis), x.rank), epsilon)
    scaled = normalised * scale.convert(wide.dtype)
    result = scaled + bias.convert(wide.dtype) if bias else scaled
    stashed = DOUBLE if stash_type == TensorProto.DOUBLE else FLOAT
    return result.convert(x.dtype), centre.convert(stashed), factor.convert(stashed)


@operator("RMSNormalization")
def root_mean_square_normalization(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    wide = _widened(x, stash_type)
    factor = 1 / square_root(mean(wide * wide, range(axis_of(x, axis), x.rank)) + epsilon)
    return (wide * factor * scale.convert(wide.dtype)).convert(scale.dtype)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """onnxruntime's name for it."""
    return root_mean_square_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)


@operator("GatedRMSNorm", domains=(MICROSOFT,), in_float32=True)
def gated_normalization(
    x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    """Each run of as many elements as the scale has is normalised alone."""
    heads = tensors.reshape(x, (*x.shape[:-1], -1, scale.size))
    normalised = tensors.reshape(simplified_layer_normalization(heads, scale, epsilon=epsilon), x.shape)
    return normalised * (formulas.sigmoid(gate) if activation == "sigmoid" else gate * formulas.sigmoid(gate))


@operator("MeanVarianceNormalization", since=9, in_float32=True)
def mean_variance_normalization(x: Value, *, axes: Sequence[int], epsilon: float = 1e-9) -> Value:
    centred = x - mean(x, axes)
    return centred / (square_root(mean(centred * centred, axes)) + epsilon)


@operator("LpNormalization", in_float32=True)
def unit_vectors(x: Value, *, axis: int, p: int) -> Value:
    """A vector of zeros stays zeros."""
    length = tensors.total(formulas.absolute(x), [axis]) if p == 1 else square_root(tensors.total(x * x, [axis]))
    return length.equals(0).select(0, x / length)


@operator("LRN", in_float32=True)
def local_response_normalization(x: Value, *, alpha: float, beta: float, bias: float, size: int) -> Value:
    channels = Window((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0))
    squares = primitives.Pool(Combiner.SUM, channels)(tensors.reshape(x * x, (x.shape[0], 1, x.shape[1], -1)))
    return x * formulas.power(tensors.reshape(squares, x.shape) * (alpha / size) + bias, x.like(-beta))
