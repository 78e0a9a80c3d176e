"""Inverse and Det, against numpy in float64."""

import numpy as np
import pytest

from support.texts import model_of


def both(shape):
    return model_of(f"(float{list(shape)} x) => (inverse, det) {{ inverse = com.microsoft.Inverse(x)  det = Det(x) }}")


@pytest.mark.parametrize("shape", [(2, 5, 3, 3), (2, 12, 12)])
def test_as_numpy(builder, shape):
    model, random = builder.build(both(shape)), np.random.default_rng(0)
    # A permutation has zeros where a pivot would be without a change of rows.
    for x in (random.normal(size=shape), np.broadcast_to(np.roll(np.eye(shape[-1]), 1, 0) * 2, shape)):
        found, inverse = model(x=np.float32(x)), np.linalg.inv(x)
        np.testing.assert_allclose(found["inverse"], inverse, atol=1e-4 * np.abs(inverse).max())
        np.testing.assert_allclose(found["det"], np.linalg.det(x), rtol=1e-4)


def test_a_singular_matrix_has_no_finite_inverse(builder):
    model = builder.build(both((3, 3)))
    for x in ([[1, 2, 3], [2, 4, 6], [1, 0, 1]], [[0, 1, 2], [0, 3, 4], [0, 5, 7]]):
        found = model(x=x)
        assert found["det"] == 0 and not np.isfinite(found["inverse"]).all()
    assert np.isnan(model(x=[[1, 0, 0], [np.nan, 1, 0], [0, 0, 1]])["det"])
