"""`capacity`, `constants` and loops."""

import numpy as np
import pytest

import scons_tinygrad
from support import graphs
from support.networks import SELECTION
from support.texts import model_of


def test_an_overflow_is_an_error_and_leaves_the_state(builder):
    model = builder.build(model_of(SELECTION), capacity=3)
    assert model(x=[0, 2, 0, 3, 0, 0])["kept"].tolist() == [2, 3]
    with pytest.raises(scons_tinygrad.Error, match="finds more than 3 rows"):
        model(x=[1, 1, 1, 1, 0, 0])
    found = model(x=[0] * 6)
    assert found["kept"].shape == (0,) and found["next_total"].tolist() == [5]
    assert model.tensors(x=[4, 5, 6, 0, 0, 0])["kept"].shape == (3,)
    np.savez(builder / "real.npz", x=np.float32([[1, 0, 0, 0, 0, 0], [0, 1, 2, 0, 0, 0]]))
    builder.command("known-good", "m_tinygrad.pkl", "good.npz", "--inputs", "real.npz")
    assert np.load(builder / "good.npz")["1/output/kept"].tolist() == [1, 2]
    builder.build(capacity=3, known_good="good.npz")
    np.savez(builder / "real.npz", x=np.ones(6))
    assert "finds more than 3 rows" in builder.refusal(capacity=3, inputs="real.npz")


def denoiser(steps):
    return model_of(f"""(float[8,8] x) => (float[8,8] y) {{
        y = Loop<body=g (int64 i, bool c, float[8,8] a) => (bool d, float[8,8] b) {{
            d = Identity(c)  b = Add(Mul(a, [0.5]), Mul(Tanh(MatMul(a, x)), [0.01])) }}>({steps}, , x) }}""")


def test_more_turns_add_no_kernel(builder):
    builder.build(denoiser(20), "a")
    builder.build(denoiser(2000), "b")
    short, long = (builder.manifest(f"{name}_tinygrad.pkl") for name in "ab")
    assert len(short["kernels"]) == len(long["kernels"]) and long["file"]["size"] < 1.01 * short["file"]["size"]
    graphs.assert_matches(builder.load("a"), builder / "a.onnx")
    timed = builder.command_json("profile", "b_tinygrad.pkl")["kernels"]
    assert {kernel["runs"] for kernel in timed if kernel["name"].startswith("matmul")} == {2000}


def test_a_constant_binds_the_dimensions_that_it_shares(builder):
    model = model_of("(float[N,4] x, float[N] u) => (y) { y = Mul(x, Unsqueeze(u, [1])) }")
    builder.build(model, constants={"u": [1, 2, 3]})
    assert builder.load()(x=np.ones((3, 4), np.float32))["y"][:, 0].tolist() == [1, 2, 3]
