"""Reading a model's weights one by one, and only as they were when they were hashed."""

import hashlib
import os
import random

import numpy as np
import onnx
import pytest

from scons_tinygrad import Error
from scons_tinygrad.compiler.frontend import onnx_source
from scons_tinygrad.formats import parts
from scons_tinygrad.formats.model_file import ITSELF, ModelFile
from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.formats.pinned import Pin, stamp_of
from scons_tinygrad.verify.reference import skeleton
from support.graphs import Graph


def with_many_weights(seed):
    graph = Graph(seed)
    graph.output(graph.input((1,)))
    for _ in range(12):
        values = graph.random.integers(0, 100, graph.random.choice([0, 7, 2048, 20000]))
        graph.constant(values, graph.random.choice(["f2", "f4", "f8", "i1", "u2", "i8", "?"]))
    graph.constants.append(onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [9000], np.arange(9000.0)))
    return graph.model(note="x" * 20000)


def weights_of(file):
    return {tensor.name: onnx_source.array_of(tensor, file) for tensor in onnx_source.parse(file).graph.initializer}


def assert_holds(file, model):
    found = weights_of(file)
    assert list(found) == [tensor.name for tensor in model.graph.initializer]
    for tensor in model.graph.initializer:
        np.testing.assert_array_equal(found[tensor.name], onnx.numpy_helper.to_array(tensor), strict=True)


def pinned(path):
    return ModelFile(path, {ITSELF: Pin(hashlib.sha256(path.read_bytes()).hexdigest(), [stamp_of(path)])})


@pytest.mark.parametrize("seed", range(6))
def test_the_weights_are_those_that_onnx_reads_whole_or_from_chunks(tmp_path, seed):
    data = (model := with_many_weights(seed)).SerializeToString()
    cuts = [0, *sorted(random.Random(seed).choices(range(len(data)), k=4)), len(data)]
    (tmp_path / "whole.onnx").write_bytes(data)
    (tmp_path / "cut.onnx.chunkmanifest").write_text("5")
    for name, start, stop in zip(parts.chunk_names("cut.onnx", 5, "chunkmanifest"), cuts, cuts[1:]):
        (tmp_path / name).write_bytes(data[start:stop])
    for file in (ModelFile(tmp_path / "whole.onnx"), ModelFile(tmp_path / "cut.onnx")):
        assert_holds(file, model)
        light = onnx_source.parse(file)
        assert max(len(tensor.raw_data) for tensor in light.graph.initializer) <= 16 << 10
        assert (light.graph.node, light.metadata_props) == (model.graph.node, model.metadata_props)


@pytest.mark.parametrize(("dims", "extra"), [([9000], -4), ([9000], 4), ([2**62] * 20, 0)])
def test_a_weight_of_the_wrong_length_is_refused(tmp_path, dims, extra):
    model = with_many_weights(0)
    model.graph.initializer.add(name="w", data_type=1, dims=dims, raw_data=bytes(36000 + extra))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(Error, match="tensor 'w' is truncated or damaged"):
        weights_of(ModelFile(tmp_path / "m.onnx"))


@pytest.mark.parametrize("length", [{}, {"length": "0"}])
def test_external_data_need_not_say_its_length(tmp_path, length):
    model, values = with_many_weights(0), {onnx.TensorProto.INT4: [1, 2, 3], onnx.TensorProto.UINT8: [0x21, 3, 0xFF]}
    (tmp_path / "data").write_bytes(b"\0\x21\x03\xff\xff")
    for kind in values:
        tensor = model.graph.initializer.add(name=str(kind), data_type=kind, dims=[3], data_location=1)
        for key, value in {"location": "data", "offset": "1", **length}.items():
            tensor.external_data.add(key=key, value=value)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    file = ModelFile(tmp_path / "m.onnx")
    referred = {
        item.name: onnx.numpy_helper.to_array(item) for item in skeleton.read(file, Cut()).model.graph.initializer
    }
    for found in (weights_of(file), referred):
        assert {kind: found[str(kind)].astype(int).tolist() for kind in values} == values


def test_a_file_may_be_touched_while_it_is_read_but_not_changed(tmp_path):
    onnx.save(model := with_many_weights(1), path := tmp_path / "m.onnx")
    touched, changed = pinned(path), pinned(path)
    touched.read(), changed.read()
    os.utime(path, (1, 1))
    assert_holds(touched, model)
    onnx.save(with_many_weights(2), path)
    with pytest.raises(Error, match=r"m\.onnx changed during the compile"):
        weights_of(changed)
