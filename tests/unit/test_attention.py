"""onnxruntime's attention and rotary operators in each of their forms, against onnxruntime. numpy runs the graphs."""

import numpy as np
import pytest

from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.errors import Error
from scons_tinygrad.formats.manifest import CHECKS
from support import families
from support.attention_cases import MICROSOFT, angles, group_query, multi_head, rotary
from support.operator_cases import Cases

# The last places, the new tokens, the room in the past, and the total length.
STEPS = {
    "a first prompt": ([4, 4], 5, 0, 5),
    "a padded prompt": ([4, 2], 5, 9, 5),
    "a token in a growing cache": ([6, 3], 1, 6, 7),
    "a token in a fixed cache": ([8, 0, 5], 1, 9, 9),
    "a later prompt": ([6], 3, 9, 7),
    "a later prompt in a growing cache": ([6], 3, 4, 7),
}
OPTIONS = {
    "plain": lambda *_: ([], {}),
    "packed": lambda *_: (angles(9, 16), {"packed": True, "do_rotary": 1, "scale": 0.4}),
    "interleaved": lambda *_: (angles(9, 8), {"do_rotary": 1, "rotary_interleaved": 1}),
    "positions": lambda cases, batch, tokens, _: (
        [*angles(30, 8), cases.given(cases.random.integers(0, 30, (batch, tokens)))],
        {"do_rotary": 1},
    ),
    "window": lambda *_: ([], {"local_window_size": 2, "softcap": 1.5}),
    "both ways": lambda *_: ([], {"causal": 0}),
    "smooth": lambda *_: ([], {"smooth_softmax": 1}),
    "sinks and a bias": lambda cases, batch, tokens, total: (
        ["", "", "", cases.normal(batch, 1, tokens, total), cases.normal(4)],
        {"softcap": 2.0},
    ),
}


def computed(cases):
    return interpret(onnx_model.load(cases.model(), None, {}).graph, cases.feeds)


def check(cases, folder):
    found = computed(cases)
    assert not np.any(found.get(CHECKS, False))
    families.assert_right(cases, found, folder)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("option", OPTIONS)
def test_group_query_attention(tmp_path, step, option):
    cases, (last, tokens, past, total) = Cases(), STEPS[step]
    further, settings = OPTIONS[option](cases, len(last), tokens, total)
    group_query(cases, last, tokens, past, total, *further, **settings)
    if total <= past:
        group_query(cases, last, tokens, past, cases.given(total, np.int32), *further, **settings)
    check(cases, tmp_path)


@pytest.mark.parametrize(
    ("last", "tokens", "total", "rows"),
    [(9, 1, 9, 20), (-1, 1, 9, 20), (2**31 - 1, 1, 9, 20), (1, 3, 9, 20), (8, 1, 10, 20), (7, 1, 9, 7)],
)
def test_a_place_outside_the_cache_or_the_angles_fails_a_check(last, tokens, total, rows):
    cases = Cases()
    group_query(cases, [last], tokens, 9, cases.given(total, np.int32), *angles(rows, 8), do_rotary=1)
    assert computed(cases)[CHECKS].any()


@pytest.mark.parametrize("settings", [{"k_quant_type": "PER_TENSOR"}, {"sliding_window_cache": 1}, {"qk_output": 1}])
def test_other_caches_are_refused(settings):
    group_query(cases := Cases(), [3], 1, 9, 9, **settings)
    with pytest.raises(Error, match=r"GroupQueryAttention .* is unsupported: .* Export the model"):
        computed(cases)


@pytest.mark.parametrize(("unidirectional", "tokens", "new"), [(0, 3, 3), (0, 3, 5), (1, 4, 4), (1, 1, 1), (1, 1, 4)])
def test_multi_head_attention(tmp_path, unidirectional, tokens, new):
    cases, settings = Cases(), {"unidirectional": unidirectional}
    query, key, value = cases.normal(2, tokens, 8), cases.normal(2, new, 8), cases.normal(2, new, 8)
    bias, past = cases.normal(24), [cases.normal(2, 2, 4, 4) for _ in range(2)]
    multi_head(cases, query, key, cases.normal(2, new, 12), cases.normal(28), scale=0.3, **settings)
    multi_head(cases, query, *past, bias, **settings)
    multi_head(cases, query, key, value, results=3, **settings)
    multi_head(cases, query, key, value, bias, "", cases.normal(1, 2, tokens, new + 4), *past, results=3, **settings)
    masks = [new + 4, 2], *(cases.random.integers(0, 2, (2, *rows, new + 4)) for rows in ((), (tokens,)))
    for mask in masks:
        inputs = query, key, value, "", cases.given(mask, np.int32), "", *past
        multi_head(cases, *inputs, results=3, mask_filter_value=-3.0, **settings)
    check(cases, tmp_path)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embeddings(tmp_path, interleaved):
    cases, settings = Cases(opset=23), {"interleaved": interleaved}
    positions = cases.given(cases.random.integers(0, 9, (2, 3)))
    for x in (cases.normal(2, 3, 32), cases.normal(2, 4, 3, 8)):
        part = {"num_heads": 4, "rotary_embedding_dim": 4, **settings}
        rotary(cases, x, positions, *angles(9, 4), **settings)
        rotary(cases, x, cases.given([5]), *angles(9, 4), **settings)
        rotary(cases, x, positions, *angles(9, 2), **part)
        rotary(cases, x, *angles(9, 2), positions, domain="", **part)
        rotary(cases, x, cases.normal(2, 3, 4), cases.normal(2, 3, 4), domain="", num_heads=4, **settings)
    check(cases, tmp_path)


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embeddings(tmp_path, layout):
    cases, settings = Cases(), {"mrope_layout": layout, "num_heads": 2, "domain": MICROSOFT, "slack": 1e-6}
    inputs = cases.given(cases.random.integers(0, 9, (3, 2, 5))), *angles(9, 8)
    cases.case("MRotaryEmbedding", cases.normal(2, 5, 32), *inputs, mrope_section=[4, 3, 1], **settings)
    settings |= {"mrope_section": [2, 2, 4], "rotary_embedding_dim": 16, "interleaved": 1, "scale": 0.5}
    cases.case("MRotaryEmbedding", cases.normal(2, 2, 5, 20), *inputs, **settings)
    check(cases, tmp_path)


@pytest.mark.parametrize("settings", [{}, {"activation": "sigmoid", "epsilon": 0.1}])
def test_a_gated_norm(tmp_path, settings):
    cases = Cases()
    small = cases.given(cases.random.normal(0, 0.003, (2, 3, 8)), np.float32)  # so that epsilon matters
    cases.case("GatedRMSNorm", small, cases.normal(4), cases.normal(2, 3, 8), domain=MICROSOFT, slack=1e-6, **settings)
    check(cases, tmp_path)


@pytest.mark.parametrize("first", [-1, 7])
def test_a_position_beyond_the_angles_fails_a_check(first):
    cases = Cases()
    rotary(cases, cases.normal(1, 3, 8), cases.given([first]), *angles(9, 4))
    assert computed(cases)[CHECKS].any()
