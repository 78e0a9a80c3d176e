"""onnxruntime's operators on weights that are quantised in blocks."""

import numpy as np

from ..ir import tensors
from ..ir.dtypes import FLOAT, FLOATS_OF_8_BITS, HALF, UINT8, NotConstant, Unsupported
from ..ir.encoded import UINT4, EncodedMatMul, EncodedMatrix, Encoding, split_bytes
from ..ir.graph import Value, constant
from . import indexing
from .quantization import dequantize
from .registry import MICROSOFT, operator

_CODES = {4: UINT4, 8: UINT8}


def _code_of(bits: int) -> np.dtype:
    if bits not in _CODES:
        raise Unsupported(f"has weights of {bits} bits", remedy="Quantise the model to 4 or 8 bits.")
    return _CODES[bits]


def _known(x: Value) -> np.ndarray:
    if x.data is None:
        raise NotConstant(x, "takes its quantised weights from the model's inputs")
    return x.data if x.data.itemsize < x.dtype.itemsize else x.array()


@operator("MatMulNBits", domains=(MICROSOFT,))
def blocked_matmul(
    x: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    encoding = Encoding(_code_of(bits), block_size, zero=1 << bits - 1)
    if weight_prepacked:
        raise Unsupported("has weights in the order of one GPU's kernels", remedy="Export it with weight_prepacked=0.")
    if block_size < 1 or block_size % encoding.per_byte or x.dtype not in (HALF, FLOAT):
        raise ValueError(f"it cannot multiply {x.dtype} by blocks of {block_size}")
    if groups and not np.array_equal(_known(groups).ravel()[:K], np.arange(K) // block_size):
        raise Unsupported("reorders its blocks by g_idx", remedy="Quantise the model without reordering (desc_act).")
    blocks = -(-K // block_size)
    zero_points = _known(zeros).reshape(N, -1) if zeros else None
    if zero_points is not None and zero_points.dtype == UINT8 and encoding.code == UINT4:
        zero_points = split_bytes(zero_points.reshape(N, -(-blocks // 2)))[:, :blocks]
    matrix = EncodedMatrix.of(
        encoding,
        K,
        _known(codes).view(UINT8).reshape(N, blocks * block_size // encoding.per_byte),
        _known(scales).reshape(N, blocks),
        None if zero_points is None else zero_points.reshape(N, blocks),
    )
    sums = EncodedMatMul(matrix)(tensors.reshape(x, (1, *x.shape)) if x.rank == 1 else x)
    return tensors.reshape(sums + bias if bias else sums, (*x.shape[:-1], N))


@operator("GatherBlockQuantized", domains=(MICROSOFT,))
def blocked_gather(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    levels, zero_points = _known(table), _known(zeros) if zeros else None
    if levels.dtype == UINT8:
        code = _code_of(bits)
        if zero_points is None:
            zero_points = np.full(scales.shape, 1 << bits - 1)
        elif code == UINT4:
            zero_points = split_bytes(zero_points)[..., : scales.shape[-1]]
        levels, zero_points = (split_bytes(levels) if code == UINT4 else levels).astype(code), zero_points.astype(code)
    axis = tensors.axis_of(table, quantize_axis)
    if levels.dtype in FLOATS_OF_8_BITS:  # whose scales may serve all the rows
        scales = tensors.broadcast(scales, (*levels.shape[:axis], scales.shape[axis], *levels.shape[axis + 1 :]))
    zero = None if zero_points is None else constant(zero_points)
    weights = dequantize(constant(levels), scales, zero, axis=axis, block_size=block_size or levels.shape[axis])
    return indexing.gather(weights, indices, axis=gather_axis)
