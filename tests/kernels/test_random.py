"""Random operators: their distributions, their sequence, and their verification."""

import math

import numpy as np
import onnx
import pytest

import scons_tinygrad
from scons_tinygrad import Error
from support.draws import uniform_draws
from support.texts import model_of

COUNT = 20000


def test_distributions(builder):
    body = f"""
        uniform = RandomUniform<shape=[{COUNT}], low=2.0, high=6.0>()
        normal = RandomNormal<shape=[{COUNT}], mean=1.0, scale=3.0>()
        coins = Bernoulli<dtype=9>(Expand(chances, [{COUNT}, 3]))
        classes = Multinomial<sample_size={COUNT}, dtype=7>(logits)"""
    text = f"(float[3] chances, float[2,4] logits) => (uniform, normal, coins, classes) {{ {body} }}"
    shares, margin = np.array([[0.1, 0, 0.6, 0.3], [0.25] * 4]), 2 / math.sqrt(COUNT)
    with np.errstate(divide="ignore"):
        found = builder.build(model_of(text))(chances=[0, 0.3, 1], logits=np.float32(np.log(shares) + 50))
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    quantiles = (found["uniform"] - 2) / 4, (1 + np.vectorize(math.erf)((found["normal"] - 1) / 3 / math.sqrt(2))) / 2
    for own in quantiles:  # by Kolmogorov and Smirnov's test, and by the correlation of neighbours
        assert np.abs(np.sort(own) - np.linspace(0, 1, COUNT)).max() < margin
        assert abs(np.corrcoef(own[1:], own[:-1])[0, 1]) < 2 * margin
    assert abs(np.corrcoef(*quantiles)[0, 1]) < 2 * margin
    assert found["coins"].mean(0).tolist() == [0, pytest.approx(0.3, abs=margin), 1]
    counts = np.array([np.bincount(row, minlength=4) for row in found["classes"]])
    assert np.abs(counts / COUNT - shares).max() < margin and not counts[0, 1]


@pytest.mark.parametrize(("dtype", "opset"), [("float", 20), ("double", 9)])
def test_large_logits_keep_their_shares(builder, dtype, opset):
    text = f"({dtype}[4,3] logits) => (y) {{ y = Multinomial<sample_size=2000>(logits) }}"
    logits = np.array([[1e9, 1e9, 0], [-1e9] * 3, [-3e38, -np.inf, -3e38], [2**23, 2**23 + 1, 2**23 + 2]])
    drawn = builder.build(model_of(text, opset))(logits=logits.tolist())["y"]
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    shares = np.exp(logits - logits.max(1, keepdims=True))
    counts = np.array([np.bincount(row, minlength=3) for row in drawn])
    assert np.abs(counts / 2000 - shares / shares.sum(1, keepdims=True)).max() < 0.04


def test_an_exported_randint_stays_below_its_end(builder):
    text = "(float[2000] x) => (y) { y = Cast<to=7>(RandomUniformLike<low=1000000.0, high=1000003.0>(x)) }"
    assert set(builder.build(model_of(text))(x=np.zeros(2000, "f"))["y"].tolist()) == {1000000, 1000001, 1000002}


@pytest.mark.parametrize("seed", [7, 2**64 - 1])
def test_the_sequence_follows_the_seed_and_survives_a_failed_call(builder, seed):
    text = "(float[5] x, int64 i) => (y, z) { y = RandomUniformLike(x)  z = Gather(x, Add(i, i)) }"
    builder.build(model_of(text))
    model, x = scons_tinygrad.load(builder / "m_tinygrad.pkl", seed=seed), np.zeros(5, np.float32)
    assert list(model.outputs) == ["y", "z"]
    for _ in range(2):
        for call in range(3):
            np.testing.assert_array_equal(model(x=x, i=1)["y"], uniform_draws(seed, call, "y", 5))
            with pytest.raises(Error, match="an index beyond its tensor"):
                model(x=x, i=3)
        model.reset()
    with pytest.raises(Error, match="seed"):
        scons_tinygrad.load(builder / "m_tinygrad.pkl", seed=-1)


def test_no_two_nodes_iterations_or_calls_draw_alike(builder):
    body = """
        twins = Concat<axis=0>(RandomNormalLike<seed=1.0>(x), RandomNormalLike<seed=1.0>(x))
        calls = Concat<axis=0>(own.Noise(x), own.Noise(x))
        looped = Loop<body=g (int64 i, bool c) => (bool d, float[2,2] r) { d = Identity(c)
            r = Scan<num_scan_inputs=1, body=h (float e) => (float[2] s) { s = RandomNormal<shape=[2]>() }>(x) }>(10, )
        last, branched = Loop<body=k (int64 j, bool a, float[2] t) => (bool b, float[2] u, float[2] v) {
            b = Less(Add(Cast<to=1>(j), ReduceMin<keepdims=0>(Abs(x))), 2.0)  u = Neg(t)
            v = If<then_branch=p () => (float[2] m) { m = own.Noise(t) },
                   else_branch=q () => (float[2] n) { n = RandomUniformLike(t) }>(b) }>(5, Less(0, 1), x)
        kept = RandomUniformLike(Transpose(Compress<axis=0>(looped, Less(twins, [9.0]))))"""
    model = model_of(f"(float[2] x) => (twins, calls, looped, branched, kept) {{ {body} }}")
    model.opset_import.add(domain="own", version=1)
    function = '<domain: "own", opset_import: ["": 20]> Noise (x) => (y) { y = RandomNormalLike(x) }'
    model.functions.append(onnx.parser.parse_function(function))
    loaded = builder.build(model)
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    drawn = np.concatenate([array.ravel() for _ in range(2) for array in loaded(x=[0, 0]).values()])
    assert len(np.unique(drawn)) == len(drawn) == 2 * (4 + 4 + 40 + 6 + 16)


@pytest.mark.parametrize(("dtype", "opset"), [("float", 9), ("float16", 13)])
def test_verification_sees_the_draws(builder, dtype, opset):
    def actor(noise):
        return model_of(f"({dtype}[8] x) => (y) {{ {noise} = RandomNormalLike(x)  y = Add(x, {noise}) }}", opset)

    builder.build(actor("noise"))
    assert "against onnxruntime failed: output 'y'" in builder.refusal(mutant=actor("other_noise"))


def test_the_commands_take_a_random_model(builder):
    builder.build(model_of("(float[8] x) => (y) { y = Add(Relu(x), RandomNormalLike(x)) }"))
    builder.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx")
    builder.command("layers", "m_tinygrad.pkl", "--onnx", "m.onnx")
    builder.command("known-good", "m_tinygrad.pkl", "good.npz")
    builder.build(known_good="good.npz")
