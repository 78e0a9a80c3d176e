"""The forms that a layer can take in a lower precision, each as the ONNX nodes that replace its products."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from . import activations, observing, rounding
from .layers import Constants, Product, attributes_of
from .observing import Observed
from .rewriting import MICROSOFT, Replacement, Writer
from .rounding import Rounded

# The channels' own scales are applied before the quantiser. Its scale is a power of two, which divides exactly.
_SCALE = np.array(2.0**-4, np.float32)
_MIDDLE_LEVEL = 128
_BLOCKS = {4: (32,), 8: (128, 64, 32)}  # by the bits: the first that divides the channels, or else the last


class Form(NamedTuple):
    precision: str
    replacements: dict[str, Replacement]  # by the name of a product's result


class _Quantiser(NamedTuple):
    factors: np.ndarray
    shifts: np.ndarray | None
    zero: np.ndarray


def in_integers(products: Sequence[Product], constants: Constants, earlier: Observed, later: Observed) -> Form:
    """Both operands are bytes. The results stay floats until another layer's quantiser reads them."""
    users = {product.weights: product for product in products}
    weights = {own: constants.read(own) for own in users}
    grid = activations.best_grid(
        earlier,
        later,
        [(weights[own], product.groups) for own, product in users.items()],
        may_shift=not any(product.is_padded for product in products),
    )
    has_one_zero = bool((grid.zeros == grid.zeros[0]).all())
    zero = grid.zeros[0] if has_one_zero else _MIDDLE_LEVEL
    factors, shifts = (_SCALE / grid.steps).astype(np.float32), ((grid.zeros - zero) * _SCALE).astype(np.float32)
    shape = (-1, *[1] * (len(products[0].shape) - 2))
    quantiser = _Quantiser(
        factors.reshape(shape), None if has_one_zero else shifts.reshape(shape), np.array(zero, "u1")
    )
    seen = observing.joined(earlier, later)
    mean = seen.mean.astype(np.float32)
    moments = rounding.moments_of((np.concatenate(seen.rows) - mean) * factors) if seen.rows else None
    operands = {}
    for own, product in users.items():
        by_group = weights[own].reshape(product.groups, -1, product.shape[1], int(np.prod(product.shape[2:])))
        smoothed = (by_group / factors.reshape(product.groups, 1, -1, 1)).reshape(product.shape)
        levels, scales = rounding.by_filter(smoothed, moments if product.groups == 1 else None)
        # The bias takes back the channels' shifts, and what the rounded weights add to the mean of each result.
        of_levels = _sums(levels.reshape(by_group.shape), seen.mean * factors + shifts) * scales
        correction = (_sums(by_group, seen.mean) - of_levels).astype(np.float32).reshape(shape)
        operands[own] = Rounded(levels if product.is_conv else np.ascontiguousarray(levels.T), scales), correction
    return Form(
        "int8",
        {own.result: functools.partial(_integer_product, own, quantiser, *operands[own.weights]) for own in products},
    )


def _sums(by_group: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Returns each filter's result where every pixel has these channels."""
    return np.einsum("gfc,gc->gf", by_group.sum(3, np.float64), channels.reshape(len(by_group), -1)).ravel()


def _integer_product(
    product: Product, quantiser: _Quantiser, weights: Rounded, correction: np.ndarray, writer: Writer, node: NodeProto
) -> None:
    x = writer.emit("Mul", writer.floats(node.input[0], product.element_type), writer.constant(quantiser.factors))
    if quantiser.shifts is not None:
        x = writer.emit("Add", x, writer.constant(quantiser.shifts))
    for op in ("QuantizeLinear", "DequantizeLinear"):
        x = writer.emit(
            op, x, writer.constant(_SCALE), writer.constant(quantiser.zero), domain=writer.quantisers_domain
        )
    result = _with_bytes(product, weights, writer, node, x)
    result = writer.emit("Add", result, writer.constant(correction))
    writer.finish(node, writer.cast(result, TensorProto.FLOAT, product.element_type))


def _with_bytes(product: Product, weights: Rounded, writer: Writer, node: NodeProto, x: str) -> str:
    """Emits the product in float32, with its own bias, on weights that have a scale for each filter."""
    stored = (writer.constant(weights.levels), writer.constant(weights.scales))
    widened = writer.emit("DequantizeLinear", *stored, domain=writer.quantisers_domain, axis=int(not product.is_conv))
    biases = [writer.floats(name, product.element_type) for name in node.input[2:] if name]
    if product.is_conv:
        return writer.product("Conv", x, widened, *biases, **attributes_of(node))
    result = writer.product("MatMul", x, widened)
    return writer.emit("Add", result, *biases) if biases else result


def with_small_weights(
    products: Sequence[Product], constants: Constants, seen: Observed | None, widths: Sequence[int]
) -> list[Form]:
    """Returns a form for each number of bits. A convolution reads no fewer than 8, and gets one form."""
    moments = rounding.moments_of(np.concatenate(seen.rows)) if seen and seen.rows and seen.is_finite else None
    tables = {product.weights for product in products if product.is_gather}
    forms = []
    for bits in (8,) if products[0].is_conv else widths:
        stored, replacements = {}, dict[str, Replacement]()
        for product in products:
            if product.weights not in stored:
                # A table's rows are read as they are, so none of their weights can make up for another.
                helping = moments if product.groups == 1 and product.weights not in tables else None
                stored[product.weights] = _small(product, constants.read(product.weights), bits, helping)
            replace = _small_conv if product.is_conv else functools.partial(_in_blocks, bits)
            replacements[product.result] = functools.partial(replace, product, stored[product.weights])
        forms.append(Form(f"int{bits} weights", replacements))
    return forms


def _computed_in(product: Product) -> int:
    """onnxruntime's operators on blocks take no bfloat16."""
    return TensorProto.FLOAT16 if product.element_type == TensorProto.FLOAT16 else TensorProto.FLOAT


def _small(product: Product, weights: np.ndarray, bits: int, moments: np.ndarray | None) -> Rounded:
    if product.is_conv:
        return rounding.by_filter(weights, moments)
    filters, channels = weights.shape
    block = next((own for own in _BLOCKS[bits] if channels % own == 0), _BLOCKS[bits][-1])
    scale_type = helper.tensor_dtype_to_np_dtype(_computed_in(product))
    levels, scales = rounding.by_block(weights, bits, block, scale_type, moments)
    codes = np.pad(levels, [(0, 0), (0, -channels % block)]).view(np.uint8) + np.uint8(1 << bits - 1)
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return Rounded(packed.reshape(filters, scales.shape[1], -1), scales)


def _small_conv(product: Product, weights: Rounded, writer: Writer, node: NodeProto) -> None:
    result = _with_bytes(product, weights, writer, node, writer.floats(node.input[0], product.element_type))
    writer.finish(node, writer.cast(result, TensorProto.FLOAT, product.element_type))


def _in_blocks(bits: int, product: Product, weights: Rounded, writer: Writer, node: NodeProto) -> None:
    (filters, channels), declared, computed = product.shape, product.element_type, _computed_in(product)
    codes, scales, block = *map(writer.constant, weights), weights.levels.shape[2] * 8 // bits
    if writer.is_widened and computed != TensorProto.FLOAT:
        scales = writer.emit("Cast", scales, to=TensorProto.FLOAT)
    if product.is_gather:
        table = writer.emit("Reshape", codes, writer.constant(np.array([filters, -1], np.int64)))
        operands = table, node.input[1], scales
        result = writer.product("GatherBlockQuantized", *operands, domain=MICROSOFT, bits=bits, block_size=block)
    else:
        operands = writer.cast(node.input[0], declared, computed), codes, scales
        result = writer.product(
            "MatMulNBits", *operands, domain=MICROSOFT, K=channels, N=filters, bits=bits, block_size=block
        )
        for bias in filter(None, node.input[2:]):
            result = writer.emit("Add", result, writer.cast(bias, declared, computed))
    writer.finish(node, writer.cast(result, computed, declared))


def fits_blocks(product: Product) -> bool:
    """A product's last block may be part empty, and a table's may not."""
    return product.shape[1] % _BLOCKS[4][0] == 0 if product.is_gather else product.shape[1] >= _BLOCKS[4][0]


def in_halves(node: NodeProto) -> Form:
    """This one only stands in for what a GPU does. The model that is compiled is not rewritten."""
    return Form("fp16", {node.output[0]: _on_halves})


def _on_halves(writer: Writer, node: NodeProto) -> None:
    halves = [writer.emit("Cast", name, to=TensorProto.FLOAT16) for name in node.input[:2]]
    rounded = [writer.emit("Cast", name, to=TensorProto.FLOAT) for name in halves]
    writer.finish(node, writer.product(node.op_type, *rounded, *node.input[2:], **attributes_of(node)))
