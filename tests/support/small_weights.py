"""Models with small weights, each with the values that numpy computes in float64 from the numbers that it holds."""

import functools

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper

from .graphs import Graph, assert_close

MICROSOFT = "com.microsoft"
BFLOAT, INT4, UINT4 = ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4
FLOATS_OF_8_BITS = [getattr(ml_dtypes, f"float8_{own}") for own in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")]


def kind_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def in_bytes(codes, bits):
    """Packs codes along the last axis, as onnxruntime's operators take them."""
    if bits == 8:
        return codes.astype(np.uint8)
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return (even[..., 0::2] + 16 * even[..., 1::2]).astype(np.uint8)


class Known(Graph):
    def __init__(self):
        super().__init__(opset=21)
        self.feeds, self.expected = {}, {}

    def given(self, array):
        name = self.input(array.shape, dtype=array.dtype)
        self.feeds[name] = array if array.dtype.kind in "iu" else array.astype(np.float32)
        return name, array.astype(np.float64) if array.dtype.kind not in "iu" else array

    def normal(self, *shape, dtype=np.float32):
        return self.given(self.random.normal(0, 1, shape).astype(dtype))

    def expect(self, value, numbers):
        self.output(value)
        self.expected[self.outputs[-1]] = numbers

    def model(self):
        model = super().model()
        model.ir_version = 10
        return model

    def check(self, loaded, tolerance=1e-5):
        assert_close(loaded(self.feeds), self.expected, tolerance)

    def blocks(self, lines, depth, *, bits=4, block=32, zeros=None, dtype=np.float32):
        """Returns MatMulNBits' weights, scales and zero points, its attributes, and the (lines, depth) numbers."""
        count = -(-depth // block)
        codes = self.random.integers(0, 1 << bits, (lines, count, block))
        scales = (self.random.uniform(-1, 1, (lines, count)) / (1 << bits)).astype(dtype)
        points = self.random.integers(0, 1 << bits, (lines, count)) if zeros else np.full((lines, count), 1 << bits - 1)
        points = points + 0.25 * (zeros == "floats")
        stored = points.astype(dtype) if zeros == "floats" else in_bytes(points, bits)
        names = self.constant(in_bytes(codes, bits)), self.constant(scales), self.constant(stored) if zeros else ""
        numbers = ((codes - points[..., None]) * scales[..., None].astype(np.float64)).reshape(lines, -1)[:, :depth]
        return names, {"K": depth, "N": lines, "bits": bits, "block_size": block, "domain": MICROSOFT}, numbers

    def blocked_product(self, rows, lines, depth, *, bias=False, dtype=np.float32, **form):
        (x, values), (names, settings, numbers) = (
            self.normal(*rows, depth, dtype=dtype),
            self.blocks(lines, depth, dtype=dtype, **form),
        )
        addend = self.random.normal(0, 1, lines).astype(dtype) * bias
        rest = ("", self.constant(addend)) if bias else ()
        product = self.op("MatMulNBits", x, *names, *rest, accuracy_level=4, **settings)
        self.expect(product, values @ numbers.T + addend)

    def quantised(self, shape, levels, axis, block, *, zeros=True, dtype=np.float32):
        """Returns the operands of a DequantizeLinear, and their numbers. A block of 0 has a scale for each place."""
        sizes = [-(-size // block) if own == axis else size for own, size in enumerate(shape)] if block else shape[axis]
        if levels in FLOATS_OF_8_BITS:
            codes, points = self.random.normal(0, 4, shape).astype(levels), np.zeros(sizes, levels)
        else:
            low, high = ml_dtypes.iinfo(levels).min, ml_dtypes.iinfo(levels).max + 1
            codes, points = (self.random.integers(low, high, own).astype(levels) for own in (shape, sizes))
        scales = self.random.uniform(0.01, 0.03, sizes).astype(dtype)

        def spread(setting):
            if block:
                return setting.astype(np.float64).take(np.arange(shape[axis]) // block, axis)
            return setting.astype(np.float64).reshape(-1, *[1] * (len(shape) - 1 - axis))

        names = [self.constant(own) for own in (codes, scales, points)[: 2 + zeros]]
        return names, (codes.astype(np.float64) - spread(points) * zeros) * spread(scales)

    def dequantized(self, shape, levels, axis, block, **form):
        names, numbers = self.quantised(shape, levels, axis, block, **form)
        return self.op("DequantizeLinear", *names, axis=axis, block_size=block), numbers

    def looped(self, x, nodes, result, iterations, dtype=np.float32):
        """The nodes read the carried tensor as `before`."""
        declared, kind = helper.make_tensor_value_info, kind_of(dtype)
        body = helper.make_graph(
            [*nodes, helper.make_node("Identity", ["goes"], ["goes_on"])],
            "body",
            [
                declared("i", TensorProto.INT64, ()),
                declared("goes", TensorProto.BOOL, ()),
                declared("before", kind, None),
            ],
            [declared("goes_on", TensorProto.BOOL, ()), declared(result, kind, None)],
        )
        return self.op("Loop", self.constant(iterations), "", x, body=body)

    def narrow(self, *shape, dtype=BFLOAT, scale=0.3):
        array = self.random.normal(0, scale, shape).astype(dtype)
        return self.constant(array), array.astype(np.float64)


def convolved(image, filters):
    windows = np.lib.stride_tricks.sliding_window_view(image, filters.shape[2:], (2, 3))
    return np.einsum("bcyxij,fcij->bfyx", windows, filters)


def blocked_products(known, dtype=np.float32):
    known.blocked_product((1, 1), 200, 96, dtype=dtype)
    known.blocked_product((3,), 37, 80, zeros="packed", bias=True, dtype=dtype)
    known.blocked_product((2, 11), 70, 151, block=64, zeros="packed", bias=True, dtype=dtype)
    known.blocked_product((), 3, 48, bits=8, block=16, zeros="packed", dtype=dtype)
    known.blocked_product((140,), 17, 70, bits=8, dtype=dtype)
    known.blocked_product((2,), 24, 64, zeros="floats", dtype=dtype)
    for rows in (2, 9):
        known.blocked_product((rows,), 40, 64, dtype=dtype)


def dequantized_products(known, dtype=np.float32):
    for rows, levels, block, zeros in ((1, INT4, 32, False), (9, UINT4, 16, True), (2, np.int8, 7, True)):
        (x, values), (w, numbers) = (
            known.normal(rows, 70, dtype=dtype),
            known.dequantized((70, 24), levels, 0, block, zeros=zeros, dtype=dtype),
        )
        known.expect(known.op("MatMul", x, w), values @ numbers)
    for levels, axis, block in ((np.uint8, 1, 32), (INT4, 0, 0), (INT4, 0, 8)):  # the last has blocks across columns
        w, numbers = known.dequantized((20, 70), levels, axis, block, dtype=dtype)
        known.expect(known.op("Gemm", x, w, transB=1), values @ numbers.T)
    (x, values), (w, numbers) = known.normal(45, 3, dtype=dtype), known.dequantized((9, 45), INT4, 1, 5, dtype=dtype)
    known.expect(known.op("MatMul", w, x), numbers @ values)


def gathers(known):
    indices, places = known.given(np.array([[0, 36, -1], [17, 35, -37]]))
    for levels, zeros in ((INT4, False), (UINT4, True)):
        (table, *settings), numbers = known.quantised((37, 40), levels, 1, 16, zeros=zeros)
        found = known.op("GatherBlockQuantized", table, indices, *settings, block_size=16, domain=MICROSOFT)
        known.expect(found, numbers[places])
    for bits, zeros in ((4, "packed"), (8, None)):
        (_, *settings), _, numbers = known.blocks(37, 96, bits=bits, zeros=zeros)
        table = flat_codes(known)
        form = {"bits": bits, "block_size": 32, "domain": MICROSOFT}
        known.expect(known.op("GatherBlockQuantized", table, indices, *settings, **form), numbers[places])
    table, numbers = known.dequantized((24, 37), np.int8, 0, 8)
    known.expect(known.op("Gather", table, indices, axis=1), numbers[:, places])


def flat_codes(known):
    """Returns a copy of the last weights for MatMulNBits, in the shape that GatherBlockQuantized takes."""
    codes = onnx.numpy_helper.to_array(next(own for own in known.constants[::-1] if len(own.dims) == 3))
    return known.constant(codes.reshape(len(codes), -1))


def bfloats(known):
    """Its numbers are far beyond the range of halves."""
    for rows in (1, 13):
        (x, values), (w, numbers) = known.normal(rows, 40, dtype=BFLOAT), known.narrow(40, 35, scale=1e20)
        bias, addend = known.narrow(35, scale=1e20)
        known.expect(known.op("Gemm", x, w, bias), values @ numbers + addend)
    (image, pixels), (w, filters) = known.normal(1, 4, 6, 7, dtype=BFLOAT), known.narrow(8, 4, 3, 3, scale=1e10)
    known.expect(known.op("Relu", known.op("Conv", image, w)), convolved(pixels, filters).clip(0))
    (indices, places), (table, numbers) = known.given(np.array([3, 0, 19])), known.narrow(20, 24, scale=1e30)
    known.expect(known.op("Gather", table, indices), numbers[places])


def eight_bit_floats(known, dtype=np.float32):
    (x, values), (image, pixels) = known.normal(2, 40, dtype=dtype), known.normal(1, 4, 5, 6, dtype=dtype)
    for levels, axis, block in zip(FLOATS_OF_8_BITS, (1, 0, 1, 0), (0, 8, 0, 16)):
        w, numbers = known.dequantized((40, 19), levels, axis, block, dtype=dtype)
        known.expect(known.op("MatMul", x, w), values @ numbers)
    w, numbers = known.narrow(40, 19, dtype=FLOATS_OF_8_BITS[2])
    known.expect(known.op("MatMul", x, known.op("Cast", w, to=kind_of(dtype))), values @ numbers)
    w, filters = known.dequantized((8, 4, 3, 3), FLOATS_OF_8_BITS[0], 0, 0, dtype=dtype)
    known.expect(known.op("Conv", image, w), convolved(pixels, filters))


def tied(form, words=1000, width=256):
    """One table is an embedding, and the weights of two products with different numbers of rows."""
    known = Known()
    indices, places = known.given(np.array([0, words - 1, 501, 7, words - 30, 64, 63, 2]))
    x, values = known.normal(1, width, dtype=BFLOAT if form == "bfloat16" else np.float32)
    if form == "MatMulNBits":
        names, settings, numbers = known.blocks(words, width, zeros="packed")
        rows = known.op("GatherBlockQuantized", flat_codes(known), indices, *names[1:], block_size=32, domain=MICROSOFT)
        products = [known.op("MatMulNBits", own, *names, **settings) for own in (x, rows)]
    else:
        blocks = functools.partial(known.dequantized, (words, width), INT4, 1, 32, zeros=form != "symmetric")
        table, numbers = known.narrow(words, width) if form == "bfloat16" else blocks()
        rows = known.op("Gather", table, indices)
        products = [known.op("MatMul", own, known.op("Transpose", table)) for own in (x, rows)]
    known.expect(products[0], values @ numbers.T)
    known.expect(products[1], numbers[places] @ numbers.T)
    return known


def in_a_loop(width=256, iterations=10):
    """The weights are dequantised outside the loop that multiplies by them."""
    known = Known()
    (x, values), (w, numbers) = known.normal(1, width), known.dequantized((width, width), INT4, 0, 32, zeros=False)
    nodes = [
        helper.make_node("MatMul", ["before", w], ["product"]),
        helper.make_node("Sigmoid", ["product"], ["after"]),
    ]
    for _ in range(iterations):
        values = 1 / (1 + np.exp(-values @ numbers))
    known.expect(known.looped(x, nodes, "after", iterations), values)
    return known


FAMILIES = {own.__name__: own for own in (blocked_products, dequantized_products, gathers, bfloats, eight_bit_floats)}
IN_HALVES = (blocked_products, dequantized_products, eight_bit_floats)
