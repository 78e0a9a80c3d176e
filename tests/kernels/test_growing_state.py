"""State with a side that grows, such as a decoder's cache."""

import numpy as np
import pytest

from scons_tinygrad import Error
from support import decoders, graphs
from support.texts import model_of

FORMS = {
    "plain": decoders.plain,
    "fused": decoders.fused,
    "windowed": lambda: decoders.fused(", local_window_size=5, softcap=2.0"),
}


def built(builder, form="plain", **options):
    return builder.build(FORMS[form](), shapes=decoders.shapes(), state=decoders.STATE, **options)


@pytest.mark.parametrize("form", FORMS)
def test_prompts_and_tokens_follow_onnxruntime_and_copy_no_cache(builder, form):
    model = built(builder, form)
    decoders.assert_follows(model, builder / "m.onnx")
    assert list(model.outputs) == ["logits"] and list(model.state) == ["past.key", "past.value"]
    for variant in (builder.manifest(), *builder.manifest()["others"]):
        assert variant["variant"]["in_place"] == ["present.key", "present.value"]
        moves = [own for own in variant["kernels"] if own["name"].startswith(("copy", "transpose", "take"))]
        moves = [own for own in moves if own["name"] not in ("copy_1_70", "copy_20_70")]  # the mask, for whole vectors
        assert not [own for own in moves if own["name"].endswith(("_70", "_140_8", "_280_8"))]


@pytest.mark.parametrize("is_library", [False, True])
def test_a_refused_call_leaves_the_cache_as_it_was(builder, is_library):
    model, given = built(builder, is_library=is_library), decoders.calls([20, 20, 20, 9, 1])
    *wanted, last = decoders.expected(builder / "m.onnx", given)
    for inputs, logits in zip(given, wanted):
        with pytest.raises(Error, match="'mask' is not as long as the state"):
            model(inputs | {"mask": inputs["mask"][:, 1:]})
        graphs.assert_close(model(inputs), logits)
    for length in (71, 70):
        with pytest.raises(Error, match=r"state 'past.key' is full: this call would take it past its size of 70"):
            model(ids=[[1, 2]], mask=np.ones((1, length), np.int64))
    other = dict.fromkeys(model.state, np.ones((1, 2, 5, 8), "f"))
    with pytest.raises(Error, match="'mask' is not as long"):
        model(other, ids=[[1]], mask=[[1]])
    with pytest.raises(Error, match="Give all of it, or none"):
        model({"past.key": other["past.key"]}, ids=[[1]], mask=[[1] * 6])
    graphs.assert_close(model(given[-1]), last)


def test_state_that_is_given_replaces_the_cache(builder):
    model, random = built(builder), np.random.default_rng(0)
    inputs = {name: random.random((1, 2, 33, 8), "f") for name in model.state}
    inputs |= {"ids": np.array([[3, 4]]), "mask": random.integers(2, size=(1, 35))}
    graphs.assert_close(model(inputs), {"logits": graphs.reference(builder / "m.onnx", inputs)["logits"]})
    assert builder.command_json("bench", "m_tinygrad.pkl", "--part", "1", "--runs", "80")["runs"] == 80


def test_a_cache_of_halves_grows_in_place(builder):
    model = builder.build(decoders.in_halves(decoders.plain()), shapes=decoders.shapes(), state=decoders.STATE)
    decoders.assert_follows(model, builder / "m.onnx", tolerance=3e-3)
    assert builder.manifest()["variant"]["in_place"] == ["present.key", "present.value"]


def test_a_sliding_window_keeps_its_last_rows(builder):
    text = """(float[n] x, float[kept] h) => (y, next_h) {
        both = Concat<axis=0>(h, x)  y = ReduceSum(both)  next_h = Slice(both, [-5], [99]) }"""
    model = builder.build(model_of(text), shapes={"x": (range(1, 5),), "h": (range(6),)})
    totals = [model(x=x)["y"].item() for x in ([1, 2], [4], [8, 16, 32, 64], [128], [256])]
    assert totals == [3, 7, 127, 252, 504]


@pytest.mark.parametrize("second", ["next_h", "copy"])
def test_what_was_appended_may_also_be_a_result_and_feed_other_state(builder, second):
    text = """(float[n] x, float[kept] h, float[kept] g) => (y, totals, next_h, copy) { next_h = Concat<axis=0>(h, x)
        y = Identity(next_h)  copy = Identity(next_h)  totals = Concat<axis=0>(ReduceSum(h), ReduceSum(g)) }"""
    shapes, state = {"x": (range(2, 5),), "h": (range(9),)}, {"h": "next_h", "g": second}
    model = builder.build(model_of(text), shapes=shapes, state=state)
    *_, last = (model(x=x) for x in ([1, 2], [4, 8, 16], [32, 64]))
    assert last["y"].tolist() == [1, 2, 4, 8, 16, 32, 64] and last["totals"].tolist() == [31, 31]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("next_h = Add(h, x)", "axis 1 of state 'h', which starts empty and which no call makes longer"),
        ("next_h = Compress<axis=1>(h, Greater(ReduceSum<keepdims=0>(x, [0]), 0.0))", "the data. Name the others"),
    ],
)
def test_state_that_cannot_grow_with_the_calls_sizes_is_refused(builder, body, complaint):
    model = model_of(f"(float[2,b] x, float[2,b] h) => (y, next_h) {{ {body}  y = Neg(next_h) }}")
    assert complaint in builder.refusal(model, shapes={"x": (2, range(1, 5))})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"shapes": {"ids": (1, range(1, 9)), "mask": (1, 8), "past.key": (1, 2, 4, 8)}}, "give that side a range"),
        ({"shapes": decoders.shapes(), "outputs": ["logits", "present.key"]}, "state that grows, and no call returns"),
        ({"shapes": decoders.shapes(), "optimize": False}, "take neither state that grows"),
        ({"shapes": decoders.shapes() | {"ids": (1, 80)}}, "never fits state 'past.key'"),
    ],
)
def test_refusals(builder, arguments, complaint):
    assert complaint in builder.refusal(decoders.plain(), state=decoders.STATE, **arguments)
