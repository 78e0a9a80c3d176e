"""bfloat16, floats of 8 bits and quantised blocks: their values, their size in an artifact, and their refusals."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from support import small_weights
from support.small_weights import BFLOAT, FLOATS_OF_8_BITS, Known, kind_of


def built(builder, known):
    loaded = builder.build(known.model())
    assert not builder.warnings() and builder.manifest()["verification"]["reference"] == "onnxruntime"
    return loaded


@pytest.mark.parametrize("family", small_weights.FAMILIES)
def test_values(builder, family):
    small_weights.FAMILIES[family](known := Known())
    known.check(built(builder, known))


def test_halves_are_computed_as_floats(builder):
    known = Known()
    known.blocked_product((1,), 40, 96, zeros="packed", bias=True, dtype=np.float16)
    known.blocked_product((8,), 40, 70, bits=8, dtype=np.float16)
    known.check(built(builder, known))


def test_a_very_deep_product_is_cut_at_its_blocks(builder):
    known = Known()
    known.blocked_product((1,), 4, 33_000, zeros="packed")
    (x, values), (w, numbers) = known.normal(1, 33_001), known.dequantized((33_001, 2), ml_dtypes.int4, 1, 0)
    known.expect(known.op("MatMul", x, w), values @ numbers)
    known.check(built(builder, known))


def test_four_bit_weights_keep_the_range_of_float32(builder):
    known = Known()
    (x, values), (names, settings, numbers) = known.normal(1, 64), known.blocks(24, 64)
    for size in (1e32, 1e-32):
        product = known.op("MatMulNBits", known.op("Mul", x, known.constant(size, np.float32)), *names, **settings)
        known.expect(known.op("Div", product, known.constant(size, np.float32)), values @ numbers.T)
    known.check(builder.build(known.model()))


def bytes_of_weights(builder, known):
    """Returns how much larger its pickle is than one with the same runtime and no weights."""
    known.check(built(builder, known))
    size, empty = (builder / "m_tinygrad.pkl").stat().st_size, Known()
    empty.output(empty.op("Neg", empty.input((4,))))
    builder.build(empty.model(), "empty")
    return size - (builder / "empty_tinygrad.pkl").stat().st_size


@pytest.mark.parametrize(
    ("form", "bits"), [("MatMulNBits", 5.25), ("DequantizeLinear", 5.25), ("symmetric", 5), ("bfloat16", 16)]
)
def test_a_tied_embedding_is_stored_once(builder, form, bits):
    assert bytes_of_weights(builder, small_weights.tied(form, 4000)) < 1.1 * 4000 * 256 * bits / 8


def test_weights_stay_small_in_a_loop(builder):
    assert bytes_of_weights(builder, small_weights.in_a_loop(512)) < 1.2 * 512 * 512 * 5 / 8


def test_weights_of_8_bit_floats_stay_bytes(builder):
    known, dtype = Known(), ml_dtypes.float8_e4m3fn
    (x, values), (image, pixels) = known.normal(1, 512), known.normal(1, 128, 3, 3)
    w, numbers = known.dequantized((512, 512), dtype, 1, 0)
    known.expect(known.op("MatMul", x, w), values @ numbers)
    w, filters = known.dequantized((256, 128, 3, 3), dtype, 0, 0)
    known.expect(known.op("Conv", image, w), small_weights.convolved(pixels, filters))
    assert bytes_of_weights(builder, known) < 1.1 * (numbers.size + filters.size)


def test_every_small_float_is_widened_exactly(builder):
    known, tables = Known(), [np.arange(256, dtype=np.uint8).view(dtype) for dtype in FLOATS_OF_8_BITS]
    tables.append((np.arange(256, dtype=np.uint16) << 7 | 0x8041).view(BFLOAT))
    indices, _ = known.given(np.arange(256))
    for table in tables:
        known.output(known.op("Gather", known.op("Cast", known.constant(table), to=1), indices))
    np.savez(builder / "no_nans.npz", **{indices: np.arange(256) % 100})
    for found, table in zip(builder.build(known.model(), inputs="no_nans.npz")(known.feeds).values(), tables):
        assert_same_numbers(found, table)


def assert_same_numbers(found, expected):
    with np.errstate(invalid="ignore"):
        expected = expected.astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_a_cast_rounds_as_ml_dtypes_does(builder):
    """The numbers are every tie of the 8-bit types, ties of bfloat16 at each exponent, and their neighbours."""
    exponents = np.arange(512, dtype=np.uint32)[:, None] << 23
    near_one = exponents[abs(np.arange(512) % 256 - 127) < 20] | np.arange(16, dtype=np.uint32) << 19
    bits = np.append(near_one, exponents | np.uint32([0, 0x8000, 0x18000, 0x7F8000]))
    numbers, known = np.concatenate([bits, bits + 1, bits - 1]).view(np.float32), Known()
    x, forms = known.input(numbers.shape, "x"), [(BFLOAT, 1), *((own, n) for own in FLOATS_OF_8_BITS for n in (0, 1))]
    for dtype, saturate in forms:
        known.output(known.op("Cast", known.op("Cast", x, to=kind_of(dtype), saturate=saturate), to=1))
    known.output(known.op("CastLike", x, known.input((1,), "like", BFLOAT)))
    results = built(builder, known)(x=numbers, like=np.zeros(1, np.float32))
    for found, (dtype, saturate) in zip(results.values(), [*forms, forms[0]], strict=True):
        largest = float(ml_dtypes.finfo(dtype).max) if saturate and dtype != BFLOAT else np.inf
        with np.errstate(all="ignore"):
            assert_same_numbers(found, numbers.clip(-largest, largest).astype(dtype))


def test_activations_are_quantised_to_8_bit_floats(builder):
    known, scales = Known(), np.float32([0.002, 0.5, 3])
    x, values = known.normal(100, 3)
    for dtype in FLOATS_OF_8_BITS:
        settings, largest = (known.constant(scales), known.constant(np.zeros(3, dtype))), ml_dtypes.finfo(dtype).max
        levels = (values.astype(np.float32) / scales).clip(-float(largest), float(largest)).astype(dtype)
        quantised = known.op("Transpose", known.op("QuantizeLinear", x, *settings))
        known.expect(known.op("DequantizeLinear", quantised, *settings, axis=0), (levels.astype("f") * scales).T)
    known.check(built(builder, known), 0)


def rounding_layers(gain=1.0):
    known = Known()
    x = known.input((4, 64), dtype=BFLOAT)
    for layer in range(3):
        weights = known.random.normal(0, 0.2, (64, 64))
        weights[:, 5] *= gain if layer == 1 else 1
        wide = known.op("Cast", known.op("MatMul", x, known.constant(weights, BFLOAT), name=f"layer{layer}"), to=1)
        x = known.op("Cast", known.op("Tanh", wide), to=kind_of(BFLOAT))
    known.output(x)
    return known.model()


def test_verification_sees_a_fault_between_roundings_to_bfloat16(builder):
    builder.build(rounding_layers())
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    assert "layer1" in builder.refusal(mutant=rounding_layers(1.05))


def test_roundings_that_tip_over_in_a_loop_pass(builder):
    """No tensor inside a loop can be read, so only the limits from end to end can allow for them."""
    known = Known()
    x, (w, _) = known.input((8, 128), dtype=BFLOAT), known.narrow(128, 128, scale=0.12)
    steps = [
        ("MatMul", ["before", w], {}),
        ("Cast", ["0"], {"to": 1}),
        ("Tanh", ["1"], {}),
        ("Cast", ["2"], {"to": 16}),
    ]
    nodes = [helper.make_node(op, given, [str(n)], **settings) for n, (op, given, settings) in enumerate(steps)]
    known.output(known.looped(x, nodes, "3", 10, BFLOAT))
    built(builder, known)


def test_verification_sees_a_wrong_zero_point(builder):
    right, wrong = Known(), Known()
    for known in (right, wrong):
        known.blocked_product((1,), 64, 256, zeros="packed")
    zeros = wrong.constants[2].raw_data
    wrong.constants[2].raw_data = bytes([zeros[0] ^ 1]) + zeros[1:]
    assert "differs" in builder.refusal(right.model(), mutant=wrong.model())


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ({"bits": 2}, "has weights of 2 bits. Quantise the model to 4 or 8 bits."),
        ({"weight_prepacked": 1}, "Export it with weight_prepacked=0."),
        ({"N": 9}, "fails on inputs"),
        ({"groups": np.arange(64, dtype=np.int32) % 2}, "reorders its blocks by g_idx"),
    ],
)
def test_refusals(builder, changed, complaint):
    known, changed = Known(), dict(changed)
    names, settings, _ = known.blocks(8, 64)
    groups = [known.constant(changed.pop("groups"))] if "groups" in changed else []
    known.output(known.op("MatMulNBits", known.input((1, 64)), *names, *groups, **settings | changed))
    assert complaint in builder.refusal(known.model())
