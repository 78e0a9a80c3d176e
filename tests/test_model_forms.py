"""Rare but valid ways to store a model: sparse tensors, and names that are not UTF-8."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from scons_tinygrad import Error
from scons_tinygrad.formats import onnx_sparse
from support.texts import model_of

MODEL = "env.TinygradModel('m.onnx')"


def sparse(array, name="w", *, flat=True, raw=True):
    def tensor(own, label):
        kind = helper.np_dtype_to_tensor_dtype(own.dtype)
        return numpy_helper.from_array(own, label) if raw else helper.make_tensor(label, kind, own.shape, own.ravel())

    indices = np.flatnonzero(array) if flat else np.argwhere(array)
    return helper.make_sparse_tensor(tensor(array[array != 0], name), tensor(indices, ""), array.shape)


def made_dense(tensor):
    model = onnx.ModelProto()
    model.graph.sparse_initializer.append(tensor)
    onnx_sparse.make_dense(model, None)
    return numpy_helper.to_array(model.graph.initializer[0])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"])
def test_every_form_of_a_sparse_tensor(dtype):
    random = np.random.default_rng(0)
    for flat, raw, share in np.ndindex(2, 2, 3):
        shape = random.integers(1, 5, random.integers(1, 4))
        array = (random.integers(-99, 99, shape) * (random.random(shape) < share / 2)).astype(dtype)
        np.testing.assert_array_equal(made_dense(sparse(array, flat=flat, raw=raw)), array, strict=True)


@pytest.mark.parametrize("indices", [[-1], [6], [[0, 3]], [0, 1], [[0]]])
def test_a_damaged_sparse_tensor(indices):
    tensor = sparse(np.float32([[0, 0, 0], [0, 5, 0]]))
    tensor.indices.CopyFrom(numpy_helper.from_array(np.array(indices)))
    with pytest.raises(Error, match="the sparse tensor 'w' is damaged"):
        made_dense(tensor)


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
