"""A loop ends when its condition says so, and only the branch that is taken runs."""

import itertools

import numpy as np
import pytest

from scons_tinygrad import Error
from support import control_flow, graphs
from support.texts import model_of


def test_loops_need_no_count_and_cannot_hang(builder):
    model = builder.build(control_flow.nested_loops())
    assert [model(a=a, b=b)["y"] for a, b in ((3, 4), (0, 5), (5, 0), (1, 65536), (300, 700))] == [
        12,
        0,
        0,
        65536,
        210000,
    ]
    model.reset()
    assert model(a=2, b=3)["next_sum"] == 6
    with pytest.raises(Error, match="node 'y_left' has not ended after 65536 iterations"):
        model(a=-1, b=1)
    with pytest.raises(Error, match="node 'inner_left' has not ended after 65536 iterations"):
        model(a=2, b=65537)
    with pytest.raises(Error, match="its loops have not ended after 1048576 iterations in all"):
        model(a=-1, b=-1)
    assert model(a=1, b=1)["next_sum"] == 7


def test_a_sample_that_never_ends_is_left_out(builder):
    loop = control_flow.counting_down("y", "start")
    model = builder.build(
        model_of(f"(float x) => (y) {{ start = Floor(Mul(Add(Clip(x, -1.0, 1.0), 0.5), 9.0))  {loop} }}")
    )
    assert model(x=0.5)["y"] == 9
    assert "onnxruntime refuses it" in builder.manifest()["verification"]["left_out"].values()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_loop_stacks_a_row_for_each_iteration_that_it_takes(builder, threads):
    builder.build(control_flow.settling())
    model, lengths = builder.load("m_tinygrad.pkl", threads=threads), set()
    for scale in (3, 0.001, 0.3, 3):
        inputs = {"x": graphs.inputs_for(model)["x"] * np.float32(scale)}
        graphs.assert_close(found := model(inputs), graphs.reference(builder / "m.onnx", inputs))
        lengths.add(len(found["changes"]))
    assert len(lengths) > 1


def test_nested_branches_give_the_taken_ones_results(builder):
    model = builder.build(control_flow.branches())
    for seed, (p, q) in enumerate([*itertools.product([True, False], repeat=2), (True, True)]):
        inputs = graphs.inputs_for(model, seed) | {"p": np.array([p]), "q": np.array(q)}
        graphs.assert_close(model(inputs), graphs.reference(builder / "m.onnx", inputs))
    assert sum(kernel["has_condition"] for kernel in builder.manifest()["kernels"]) >= 4


def test_a_branch_that_is_not_taken_does_not_run(builder):
    model = builder.build(control_flow.endless_branch())
    with pytest.raises(Error, match="have not ended"):
        model(a=2000, b=2000, p=True)
    assert model(a=2000, b=2000, p=False)["y"] == -2000
    assert model(a=-1, b=1, p=False)["y"] == 1
    assert model(a=20, b=20, p=True)["y"] == 400


@pytest.mark.parametrize("model", [control_flow.branches, control_flow.nested_loops])
def test_a_gpus_kernels_pass_verification(builder, model):
    builder.build(model(), profile="cross-cuda")
    assert any(kernel["has_condition"] for kernel in builder.manifest()["kernels"])


def test_layers_are_read_around_branches(builder):
    builder.build(control_flow.branches())
    rows = builder.command("layers", "m_tinygrad.pkl", "--onnx", "m.onnx")
    assert "WRONG" not in rows and "fused" not in rows


def test_tinygrads_kernels_need_a_count(builder):
    refusal = builder.refusal(control_flow.nested_loops(), optimize=False)
    assert "ends where the data says" in refusal and "Export the loop with such a count" in refusal
