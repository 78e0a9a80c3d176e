"""A computed index that is out of range fails the call, and one that is proved to be in range costs no check."""

import numpy as np
import onnx
import pytest

from scons_tinygrad import Error
from scons_tinygrad.compiler import pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir import bounds, formulas, functions, tensors
from scons_tinygrad.compiler.ir.graph import Graph, Value, constant
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.formats.manifest import CHECKS
from scons_tinygrad.formats.precision import Halves
from support import graphs
from support.networks import CACHE, assert_a_failed_call_leaves_the_cache
from support.texts import model_of

INPUTS = "(float[6,4] x, int64[1] i, float[1] f, bool[6] keep)"
AT = "at = Add(i, [1])"
UNPROVED = {
    "Gather": "y = Gather(x, at)",
    "GatherElements": "y = GatherElements(x, Expand(at, [1, 4]))",
    "GatherND": "y = GatherND(x, Unsqueeze(at, [0]))",
    "ScatterND": "y = ScatterND(x, Unsqueeze(at, [0]), Slice(x, [0], [1]))",
    "ScatterElements": "y = ScatterElements(x, Expand(at, [1, 4]), Slice(x, [0], [1]))",
    "a float": "y = Gather(x, Cast<to=7>(Floor(Add(f, [1.0]))))",
    "a clamp that is too wide": "y = Gather(x, Clip(at, -7, 6))",
    "RoiAlign": "y = RoiAlign(Reshape(x, [6, 1, 2, 2]), Reshape([0.0, 0.0, 1.0, 1.0], [1, 4]), Abs(at))",
    "TensorScatter": """c = Reshape(x, [1, 6, 4])
        y = TensorScatter(c, Slice(c, [0], [2], [1]), Abs(at))""",
    "kept rows": "y = Gather(Compress<axis=0>(x, keep), at)",
    "a write to kept rows": "y = ScatterND(Compress<axis=0>(x, keep), Unsqueeze(at, [0]), Slice(x, [0], [1]))",
    "kept indices": "y = Gather(x, Compress(Add([0, 0, 0, 99, 0, 0], at), keep))",
    "a branch": """y = If<then_branch=t () => (float[1,4] r) { r = Gather(x, at) },
                          else_branch=e () => (float[1,4] s) { s = Gather(x, [0]) }>(Less(at, [7]))""",
    "a loop": """y = Loop<body=g (int64 n, bool c, float[1,4] t) => (bool d, float[1,4] u) {
        d = Identity(c)  u = Add(t, Gather(x, Sub(at, Div(n, 9)))) }>(10, , Slice(x, [0], [1]))""",
}
PROVED = {
    "an input, which the loader checks": "y = Gather(x, i)",
    "ArgMax": "y = Gather(x, ArgMax(x))",
    "TopK": "v, p = TopK<axis=0>(x, [2])  y = GatherElements(x, p)",
    "a clamp": "y = Gather(x, Clip(at, 0, 5))",
    "a clamp of floats": "y = Gather(x, Cast<to=7>(Clip(Floor(f), 0.0, 5.0)))",
    "Min and Max": "y = Gather(x, Cast<to=7>(Min([5.0], Max([0.0], Round(f)))))",
    "a ring": "y = ScatterND(x, Unsqueeze(Mod(at, [6]), [0]), Slice(x, [0], [1]))",
    "a row and a column": "y = Gather(Reshape(x, [24]), Add(Mul(Clip(at, 0, 5), [4]), Clip(i, 0, 3)))",
    "NonZero": "y = GatherND(x, Transpose(NonZero(Greater(x, 0.0))))",
    "a loop's turn": """y = Loop<body=g (int64 n, bool c, float[4] t) => (bool d, float[4] u) {
        d = Identity(c)  u = Add(t, Gather(x, n)) }>(6, , Gather(x, 0))""",
}


def imported(text):
    model = model_of(f"{INPUTS} => (y) {{ {AT} {text} }}", opset=24 if "TensorScatter" in text else 20)
    return model, onnx_model.load(model, None, {})


@pytest.mark.parametrize("name", UNPROVED)
def test_a_check_fails_just_where_onnxruntime_does(tmp_path, name):
    (model, found), refusals = imported(UNPROVED[name]), set()
    onnx.save(model, tmp_path / "m.onnx")
    graph, x = pipeline.optimised(found.graph, Halves.NOWHERE), np.arange(24, dtype=np.float32).reshape(6, 4)
    for index in range(-9, 8):
        inputs = {"x": x, "i": np.array([index]), "f": np.float32([index]), "keep": np.arange(6) < 3}
        outputs = interpret(graph, inputs)
        try:
            expected = graphs.reference(tmp_path / "m.onnx", inputs)["y"]
        except Exception:
            expected = None
        assert outputs[CHECKS].any() == (expected is None), index
        refusals.add(expected is None)
        if expected is not None:
            np.testing.assert_allclose(outputs["y"][: len(expected)], expected)
    assert refusals == {False, True}


@pytest.mark.parametrize(
    ("index", "fails"),
    [
        ("Add(Mul(Slice(cell, [0], [1]), [4]), Slice(cell, [1], [2]))", True),
        ("Cast<to=6>(Div(Gather(cell, [2, 0, 1]), [4]))", True),
        ("Where(Less(cell, [0]), Add(cell, [24]), cell)", True),
        ("Min(Abs(cell), [9])", True),
        ("Add(Slice(cell, [0], [1]), i)", False),
        ("Add(Clip(cell, 0, 5), i)", False),
        ("Where(IsNaN(f), [0], cell)", False),
    ],
)
def test_a_place_that_is_nan_is_not_the_first_cell(index, fails):
    text = f"cell = Cast<to=7>(Floor(Concat<axis=0>([2.5], f, Neg(f))))  y = Gather(Reshape(x, [24]), {index})"
    inputs = {"x": np.arange(24, dtype="f").reshape(6, 4), "i": np.array([0]), "keep": np.zeros(6, bool)}
    graph = imported(text)[1].graph
    assert not interpret(graph, inputs | {"f": np.float32([1.5])})[CHECKS].any()
    assert interpret(graph, inputs | {"f": np.float32([np.nan])})[CHECKS].any() == fails


def test_the_least_integer_is_not_proved_to_have_a_positive_negative():
    assert imported("y = Gather(x, Min(Neg(Min(at, [0])), [5]))")[1].checks


def test_a_check_that_fails_where_the_reference_does_not_fails_the_build(builder):
    text = (
        "(float[40] x, float[2] f) => (float[2] y) {{ y = Gather(x, Cast<to=7>(Where(Less(f, {}), [99.0], Tanh(f)))) }}"
    )
    builder.save("m", model_of(text.format("-1000000.0")))
    output = builder.refusal(mutant=model_of(text.format("0.3")))
    assert "node 'y' gets an index beyond its tensor, unlike the reference's" in output


def test_the_padding_of_an_empty_list_is_no_index():
    found = imported("y = Gather(Compress<axis=0>(x, keep), Compress([0, 1, 2, 3, 4, 5], keep))")[1]
    inputs = {"x": np.ones((6, 4), "f"), "i": np.array([0]), "f": np.float32([0]), "keep": np.zeros(6, bool)}
    assert found.checks and not interpret(found.graph, inputs)[CHECKS].any()


@pytest.mark.parametrize("name", PROVED)
def test_what_is_proved_is_not_checked(name):
    assert imported(PROVED[name])[1].checks == ()


@pytest.mark.parametrize("seed", range(150))
def test_bounds_hold_for_any_input(seed):
    random = np.random.default_rng(seed)
    kind = np.dtype(random.choice(["int8", "int32", "int64"]))
    inputs = {"whole": Value((4,), kind), "real": Value((4,), np.dtype("f"))}

    def number(like):
        return constant(random.integers(-9, 100, 4), like.dtype)

    def narrowed(x):
        return functions.clamp(x, constant(random.integers(-50, 0), x.dtype), constant(random.integers(100), x.dtype))

    real = random.choice([formulas.floor, formulas.nearest, lambda x: -x])(narrowed(inputs["real"]))
    values = [inputs["whole"], narrowed(inputs["whole"]), functions.cast(real, kind)]
    steps = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: a * number(a),
        lambda a, b: a & b,
        lambda a, b: (a < 0).select(a + number(a), b),
        lambda a, b: (a <= b).select(b, a),
        lambda a, b: narrowed(a),
        lambda a, b: functions.integer_quotient(a, number(a)),
        lambda a, b: functions.integer_remainder(a, number(a)),
        lambda a, b: tensors.cut(tensors.concat([a, b], 0), 0, 2, 6),
        lambda a, b: tensors.take(a, {0: b}),
        functions.maximum,
        functions.minimum,
    ]
    for _ in range(10):
        values.append(random.choice(steps)(*(values[place] for place in random.integers(len(values), size=2))))
    graph, ends = Graph(inputs, dict(enumerate(values))), [np.iinfo(kind).min, np.iinfo(kind).max, -1, 0, 1, 60]
    for _ in range(6):
        given = {"whole": random.choice(ends, 4).astype(kind), "real": random.choice([np.nan, -np.inf, 7.5, 1e9], 4)}
        for place, found in interpret(graph, given | {"real": given["real"].astype("f")}).items():
            low, high = bounds.of(values[place])
            assert (low <= found).all() and (found <= high).all()


@pytest.mark.parametrize("options", [{}, {"optimize": False}, {"is_library": True}], ids=["cpu", "plain", "library"])
def test_a_call_that_fails_leaves_the_state(builder, options):
    assert_a_failed_call_leaves_the_cache(builder.build(model_of(CACHE), **options))


def test_state_that_is_an_index_is_checked_on_the_device(builder):
    text = "(float[3] x, int64[1] at) => (float[1] y, int64[1] next_at) { y = Gather(x, at)  next_at = Add(at, [1]) }"
    model = builder.build(model_of(text))
    assert [model(x=[4.0, 5.0, 6.0])["y"].item() for _ in range(3)] == [4, 5, 6]
    with pytest.raises(Error, match="node 'y' is given an index beyond its tensor"):
        model(x=[4.0, 5.0, 6.0])


def test_a_caller_who_reads_no_checks_gets_nans_and_keeps_its_state():
    found = onnx_model.load(model_of(CACHE), None, {}).failing_with_nans(
        {"cache": "next_cache", "filled": "next_filled"}
    )
    inputs = {"row": np.ones((1, 4), "f"), "skip": np.array([0]), "cache": np.eye(4, dtype="f")}
    outputs = interpret(found.graph, inputs | {"filled": np.array([3])})
    assert (outputs["y"].tolist(), outputs["next_filled"].tolist()) == ([2, 2, 2, 1], [4])
    outputs = interpret(found.graph, inputs | {"filled": np.array([4])})
    assert list(outputs) == ["y", "next_cache", "next_filled"] and np.isnan(outputs["y"]).all()
    assert (outputs["next_cache"] == np.eye(4)).all() and outputs["next_filled"] == 4


def test_an_input_is_checked_by_the_artifact_if_no_loader_sees_it():
    assert onnx_model.load(imported("y = Gather(x, i)")[0], None, {}, unchecked=["i"]).checks
