"""Sparse tensors, in each form that ONNX allows."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from scons_tinygrad import Error
from scons_tinygrad.formats import onnx_sparse
from support.graphs import sparse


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
