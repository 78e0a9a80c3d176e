"""Models of every shape and type give onnxruntime's values."""

import pickle
import sys

import numpy as np
import onnx
import pytest

from support import graphs, needs
from support.graphs import Graph, assert_matches

REAL = {
    "go1_policy": None,
    "dtln_lstm_1": None,
    "openpilot_0.8.9_dmonitoring_model": None,
    "squeezenet_fp16": None,
    "yunet_n_320_320": None,
    "yunet_s_dynamic": {"input": (1, 3, 96, 160)},
    "ppocr_det": {"x": (1, 3, 96, 160)},
    "vittrack": None,
    "yolox_nano": None,
    "minilm": {"input_ids": (1, 32)},
}


@pytest.mark.parametrize("name", REAL)
def test_real_models_on_both_cpu_profiles(project, name):
    needs.llvm()
    path = needs.minilm() if name == "minilm" else needs.shared_model(name)
    (project / "m.onnx").symlink_to(path)
    project.declare(
        f"for p in ('cpu', 'cpu-llvm'): env.TinygradModel(p + '.pkl', 'm.onnx', profile=p, shapes={REAL[name]})"
    )
    project.scons("-j2")
    for artifact in ("cpu.pkl", "cpu-llvm.pkl"):
        assert_matches(project.load(artifact), path, 1e-2 if "fp16" in name else 1e-3 if name == "yolox_nano" else 1e-4)
        manifest = project.manifest(artifact)
        assert manifest["stats"]["c_kernels"] == manifest["stats"]["kernels"]
        assert not manifest["verification"]["unseen"]
        assert manifest["file"]["size"] <= 1.1 * path.stat().st_size + (1 << 20)
        assert len(manifest["chunks"]) == (2 if name == "minilm" else 1)


@pytest.mark.parametrize("profile", ["cpu", "cpu-llvm"])
@pytest.mark.parametrize("optimize", [0, 1])
def test_the_kernels_are_all_ours_or_all_tinygrads(project, profile, optimize):
    if profile == "cpu-llvm":
        needs.llvm()
    project.declare(f"env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE={optimize})", m=graphs.small_vision())
    project.scons(f"profile={profile}")
    assert_matches(project.load(), project / "m.onnx")
    stats = project.manifest()["stats"]
    assert stats["c_kernels"] == stats["kernels"] * optimize


@pytest.mark.parametrize("optimize", [0, 1])
def test_any_names_types_and_kinds_of_output(project, optimize):
    graph = Graph()
    half = graph.input((2, 3), "self", np.float16)
    index, flag = graph.input((4,), "a/b:0 é", np.int64), graph.input((4, 1), "class", bool)
    scalar, unused = graph.input((), 'x"; }'), graph.input((2,), "unused")
    graph.output(graph.op("MatMul", half, graph.weights(3, 5, dtype=np.float16)), "half out")
    rows = graph.op("Gather", graph.weights(11, 6), index)
    graph.output(graph.op("Where", flag, rows, scalar), "rows")
    graph.output(graph.op("ArgMax", rows, axis=1), "integers")
    graph.output(index, "an input")
    graph.output(rows, "once")
    graph.output(rows, "twice")
    graph.output(graph.op("Exp", graph.weights(3)), "constant")
    project.declare(f"env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE={optimize})", m=graph.model()).scons()
    model = project.load()
    assert_matches(model, project / "m.onnx", 1e-2)
    assert model.inputs["self"].dtype == model.outputs["half out"].dtype == "float32"
    assert unused in model.inputs and model.outputs["integers"].dtype == "int64"
    with pytest.raises(Exception, match="'a/b:0 é' holds 0 to 11, and indexes a table of 11 rows"):
        model({**graphs.inputs_for(model), index: np.array([0, 1, 2, 11])})


def test_input_independent_work_is_folded(project):
    graph = Graph()
    weights = graph.op("Transpose", graph.op("Sin", graph.op("MatMul", graph.weights(16, 64), graph.weights(64, 8))))
    graph.output(graph.op("MatMul", graph.input((1, 8)), weights))
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons()
    assert_matches(project.load(), project / "m.onnx")
    assert project.manifest()["stats"]["kernels"] == 1


def test_symbolic_dimensions(project):
    graph = Graph()
    graph.output(graph.op("Add", graph.input(("batch", "time", 3), "a"), graph.input(("batch", "time", 1), "b")))
    project.declare("env.TinygradModel('m.onnx')", m=graph.model())
    assert "input 'a' has the symbolic dimension 'time'. Bind it with shapes={'a': (1, 'time', 3)}" in project.refusal()
    project.declare(
        "for build in (env.TinygradModel, env.OnnxMetadata): build('m.onnx', shapes={'a': (2, 5, 3)})"
    ).scons()
    assert project.load().inputs["b"].shape == (2, 5, 1)
    assert_matches(project.load(), project / "m.onnx")
    assert pickle.loads((project / "m_metadata.pkl").read_bytes())["output_shapes"] == {"y0": (2, 5, 3)}


def test_external_data_links_and_chunked_sources(project):
    (project / "store").mkdir()
    onnx.save(
        graphs.dense(width=64),
        project / "store/real.onnx",
        save_as_external_data=True,
        location="real.data",
        size_threshold=0,
    )
    (project / "linked.onnx").symlink_to("store/real.onnx")
    data = graphs.dense(width=64).SerializeToString()
    (project / "cut.onnx.chunk01of02").write_bytes(data[:100])
    (project / "cut.onnx.chunk02of02").write_bytes(data[100:])
    (project / "cut.onnx.chunkmanifest").write_bytes(b"\xef\xbb\xbf2\r\n")
    project.declare("env.TinygradModel('linked.onnx'); env.TinygradModel('cut.onnx')").scons("-j2")
    for name in ("linked", "cut"):
        assert_matches(project.load(name), project / "store/real.onnx")
        assert project.manifest(f"{name}_tinygrad.pkl")["verification"]["reference"] == "onnxruntime"
    weights = np.fromfile(project / "store/real.data", np.float32)
    (weights * 2).tofile(project / "store/real.data")
    assert project.scons().compiles == ["linked_tinygrad.pkl [cpu]: weights changed"]
    assert_matches(project.load("linked"), project / "store/real.onnx")


def test_metadata_is_openpilots_dict(project):
    plain = graphs.dense()
    del plain.metadata_props[:]
    project.declare(
        "env.OnnxMetadata('m.onnx'); env.OnnxMetadata('other.pkl', 'plain.onnx')", m=graphs.dense(3), plain=plain
    ).scons()
    shapes = {"input_shapes": {"x": (1, 8)}, "output_shapes": {"y": (1, 16)}}
    slices = {"head": slice(0, 4), "tail": slice(4, None)}
    assert pickle.loads((project / "m_metadata.pkl").read_bytes()) == {
        "model_checkpoint": "seed-3",
        "output_slices": slices,
        **shapes,
    }
    assert pickle.loads((project / "other.pkl").read_bytes()) == {
        "model_checkpoint": None,
        "output_slices": {},
        **shapes,
    }


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_operators(project, kind):
    graph, gates = Graph(), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    variants = [
        ("forward", {}),
        ("reverse", {"clip": 0.5}),
        ("bidirectional", {"linear_before_reset": 1} if kind == "GRU" else {}),
    ]
    for direction, options in variants:
        ways = 1 + (direction == "bidirectional")
        inputs = [graph.input((3, 2, 4)), graph.weights(ways, gates * 5, 4), graph.weights(ways, gates * 5, 5)]
        if direction != "forward":
            inputs += [graph.weights(ways, gates * 10), graph.constant([3, 2], np.int32), graph.input((ways, 2, 5))]
            inputs += [graph.input((ways, 2, 5)), graph.weights(ways, 15)] if kind == "LSTM" else []
        for result in graph.op(
            kind, *inputs, results=2 + (kind == "LSTM"), hidden_size=5, direction=direction, **options
        ):
            graph.output(result)
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons()
    assert_matches(project.load(), project / "m.onnx")


@pytest.mark.parametrize("optimize", [0, 1])
def test_state_is_carried_and_reset(project, optimize):
    graph = Graph()
    graph.output(graph.op("Add", graph.input((4,), "total"), graph.input((4,), "x")), "next_total")
    project.declare(f"env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE={optimize})", m=graph.model()).scons()
    model, other, ones = project.load(), project.load(), np.ones(4, np.float32)
    assert [model(x=ones)["next_total"][0] for _ in range(3)] == [1, 2, 3]
    assert other(x=ones)["next_total"][0] == 1
    assert [model(x=ones, total=10 * ones)["next_total"][0], model(x=ones)["next_total"][0]] == [11, 12]
    model.reset()
    assert model(x=ones)["next_total"][0] == 1


def test_named_state_follows_onnxruntime_over_a_sequence(project):
    path = needs.shared_model("dtln_lstm_1")
    project.declare("env.TinygradModel('m.onnx', state={'input_3': 'tf_op_layer_stack_2'})", m=path).scons()
    model = project.load()
    state = np.zeros(model.inputs["input_3"].shape, np.float32)
    for seed in range(5):
        spectrum = np.abs(graphs.inputs_for(model, seed)["input_2"])
        expected = graphs.reference(path, {"input_2": spectrum, "input_3": state})
        graphs.assert_close(model(input_2=spectrum), expected)
        state = expected["tf_op_layer_stack_2"]


def test_old_softmax_flattens(project):
    graph = Graph(opset=11)
    graph.output(graph.op("Softmax", graph.input((2, 3, 4)), axis=1))
    project.declare("env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", m=graph.model()).scons()
    assert_matches(project.load(), project / "m.onnx")


def test_pickles_need_only_tinygrad_and_share_no_buffer(project):
    project.declare(
        "env.TinygradModel('a.onnx'); env.TinygradModel('b.onnx')", a=graphs.small_vision(1), b=graphs.small_vision(2)
    ).scons("-j2")
    inputs = graphs.inputs_for(project.load("a"))
    np.savez(project / "inputs.npz", **inputs)
    code = """if True:
        import hashlib, pathlib, pickle, sys
        sys.modules["scons_tinygrad"] = None
        import numpy as np
        from tinygrad import Tensor
        inputs = np.load("inputs.npz")
        outputs, mine = {}, []
        for name in "ab":
            digest, *chunks = pathlib.Path(f"{name}_tinygrad.pkl.parts").read_text().splitlines()
            data = b"".join(pathlib.Path(chunk).read_bytes() for chunk in chunks)
            assert hashlib.sha256(data).hexdigest() == digest
            jit = pickle.loads(data)
            mine += [Tensor(np.full((1, 8), 5, np.float32)).realize() for _ in range(40)]
            outputs[name] = jit(img=Tensor(inputs["img"]), offset=Tensor(inputs["offset"], device="NPY"))
        assert all((tensor.numpy() == 5).all() for tensor in mine)
        for name, tensors in outputs.items():
            np.savez(name, **{key: tensor.numpy() for key, tensor in tensors.items()})
    """
    project.run(sys.executable, "-c", code, env={"PATH": "", "DEV": "CPU"})
    for name in "ab":
        graphs.assert_close(dict(np.load(project / f"{name}.npz")), graphs.reference(project / f"{name}.onnx", inputs))


def test_operators_that_tinygrad_lacks_or_gets_wrong(project):
    graph = Graph(opset=23)
    query, key, value = (graph.input((1, heads, 3, 4)) for heads in (4, 2, 2))
    graph.output(graph.op("Attention", query, key, value, is_causal=1), "grouped heads")
    graph.output(graph.op("LogSoftmax", graph.op("Mul", query, graph.constant(9, np.float32))), "logs")
    graph.output(graph.op("LpNormalization", graph.op("Relu", graph.input((16, 2)))), "zero rows")
    for result in graph.op("DynamicQuantizeLinear", graph.op("Abs", graph.input((6,))), results=3):
        graph.output(result)
    graph.output(graph.op("Mul", query, graph.op("CastLike", graph.constant(2), query)), "cast like")
    filters, points = graph.constant(np.arange(8).reshape(2, 1, 2, 2), np.uint8), graph.constant(3, np.uint8)
    graph.output(
        graph.op("ConvInteger", graph.input((1, 1, 3, 3), dtype=np.uint8), filters, points, points), "integers"
    )
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons()
    assert_matches(project.load(), project / "m.onnx")


@pytest.mark.parametrize("optimize", [0, 1])
def test_weights_stored_as_halves_stay_halves(project, optimize):
    graph = Graph()
    weights = graph.op("Cast", graph.weights(1024, 1024, dtype=np.float16), to=onnx.TensorProto.FLOAT)
    graph.output(graph.op("MatMul", graph.input((1, 1024)), weights))
    project.declare(f"env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE={optimize})", m=graph.model()).scons()
    assert_matches(project.load(), project / "m.onnx")
    assert project.manifest()["file"]["size"] < 1.1 * (project / "m.onnx").stat().st_size
