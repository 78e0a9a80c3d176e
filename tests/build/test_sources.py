"""The ways in which a build file names a model, cuts it and describes it."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import graphs
from support.graphs import Graph, assert_matches, sparse
from support.networks import picture_network
from support.texts import model_of

GAIN = "(float[4] x, float[1] gain) => (float[4] y) { scaled = Mul(x, gain)  y = Frobnicate(Exp(scaled)) }"


def test_outputs_and_constants(project):
    body = (
        "for build in env.TinygradModel, env.OnnxMetadata: build('m.onnx', outputs=['scaled'], constants={'gain': 3})"
    )
    project.declare(body, m=model_of(GAIN, names="{0: 'café'}")).scons()
    model = project.load()
    assert {name: array.tolist() for name, array in model(x=[1, 2, 3, 4]).items()} == {"scaled": [3, 6, 9, 12]}
    assert model.metadata == project.manifest()["metadata"] == {"names": "{0: 'café'}"}
    described = pickle.loads((project / "m_metadata.pkl").read_bytes())
    assert (described["input_shapes"], described["output_shapes"]) == ({"x": (4,)}, {"scaled": (4,)})
    assert "onnxruntime" in project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx")
    assert all(fact in project.command("inspect", "m_tinygrad.pkl") for fact in ("gain = 3", "names: {0: 'caf"))
    assert project.declare(body.replace("3", "5")).scons().compiles
    assert project.load()(x=[1, 1, 1, 1])["scaled"].tolist() == [5] * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Or cut it off with outputs=['t2']."),
        ("outputs=['scald']", "Did you mean 'scaled'?"),
        ("outputs=['scaled'], constants={'gian': 1}", "Did you mean 'gain'?"),
        ("outputs=['scaled'], constants={'gain': [1, 2]}", "with shape (2,), and the model takes (1,)"),
        ("capacity=0", "capacity is 0"),
    ],
)
def test_a_wrong_cut(project, arguments, message):
    assert message in project.declare(f"env.TinygradModel('m.onnx', {arguments})", m=model_of(GAIN)).refusal()


def test_a_wrong_name_is_refused_with_the_right_ones(project):
    project.declare("env.TinygradModel('m.onnx', images={'images': {'camera': (8, 8)}})", m=picture_network())
    assert "m.onnx: images names 'images', which is not an input. Known: x." in project.refusal()


MODEL = "env.TinygradModel('m.onnx')"


def test_sparse_weights_constants_and_side_files(project):
    model = model_of("""(float[3] x, bool c) => (y) {
        y = If<then_branch=t () => (float[3] r) { r = Add(x, w) },
               else_branch=e () => (float[3] s) { s = Mul(x, k) }>(c)
    }""")
    outside, inside = sparse(np.float32([0, 5, 0])), sparse(np.float32([2, 0, 0]), flat=False)
    onnx.external_data_helper.set_external_data(outside.values, "w.data")
    outside.values.ClearField("raw_data")
    model.graph.sparse_initializer.append(outside)
    model.graph.node[0].attribute[1].g.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=inside))
    project.declare(MODEL, m=model)
    for weight in (5, 7):
        np.float32(weight).tofile(project / "w.data")
        project.scons()
        assert not project.manifest()["verification"]["unchecked"]
        found = [project.load()(x=[1, 2, 3], c=flag)["y"].tolist() for flag in (True, False)]
        assert found == [[1, 2 + weight, 3], [2, 0, 0]]


def test_names_in_latin_1(project):
    model = model_of("(float[nZ,2] inZ) => (outZ) { hZ = Mul(inZ, [2.0])  outZ = Add(hZ, wZ) }")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1, 0]), "wZ"))
    for number, node in enumerate(model.graph.node):
        node.name = f"cafZ{number}"
    data = model.SerializeToString()
    for name in (b"cafZ", b"inZ", b"outZ", b"hZ", b"wZ", b"nZ"):
        data = data.replace(name, name.replace(b"Z", b"\xe9"))
    project.declare(MODEL + "; env.ModelLibrary('m.onnx'); env.OnnxMetadata('m.onnx')")
    (project / "m.onnx").write_bytes(data)
    project.scons()
    assert not project.manifest()["verification"]["unchecked"]
    assert project.load()({"in\\xe9": [[1, 2]]})["out\\xe9"].tolist() == [[3, 4]]
    assert "caf\\xe9" in project.manifest()["kernels"][0]["nodes"][0]
    assert "h\\xe9" in project.command("layers", "m_tinygrad.pkl", "--onnx", "m.onnx")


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
