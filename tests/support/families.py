"""What each family of operator_cases.py should give, on any back end."""

import numpy as np
import onnx

from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.formats.onnx_order import needed_in_order

from . import graphs
from .operator_cases import FAMILIES, Cases

RELATIVE_ERROR = {"float32": 2e-5, "float64": 1e-12}


def cases_of(family):
    FAMILIES[family](cases := Cases())
    return cases


def from_onnxruntime(cases, path):
    """It is not asked for what has an expectation of its own, for which it may lack a kernel."""
    wanted = [name for name in cases.outputs if name not in cases.expected]
    if not wanted:
        return {}
    model = cases.model()
    part = onnx.ModelProto.FromString(model.SerializeToString())
    Cut(tuple(wanted)).apply(part.graph)
    needed = needed_in_order(model.graph.node, wanted)
    part.graph.ClearField("node")
    part.graph.node.extend(needed)
    onnx.save(part, path)
    return graphs.reference(path, cases.feeds)


def assert_right(cases, actual, folder):
    wrong = []
    for name, expected in (from_onnxruntime(cases, folder / "part.onnx") | cases.expected).items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype), name
        if expected.dtype.kind == "f":
            is_right = np.isclose(actual[name], expected, RELATIVE_ERROR[expected.dtype.name], cases.slack[name], True)
        else:
            is_right = actual[name] == expected
        if not is_right.all():
            places = np.argwhere(~is_right)[:4].tolist()
            wrong.append(f"{name} at {places}: {actual[name][~is_right][:4]}, not {expected[~is_right][:4]}")
    assert not wrong, "\n".join(wrong)
