"""A lookup that is padded, or joined to something, reads its indices only where there are some."""

import numpy as np
import pytest

from support import devices, needs
from support.graphs import Graph

COMPARE = """
import scons_tinygrad
from support import graphs
graphs.assert_matches(scons_tinygrad.load("m_tinygrad.pkl"), "m.onnx", 1e-2)
"""


def lookups_with_margins():
    graph = Graph()

    def places(*shape):
        return graph.op("Cast", graph.op("Greater", graph.input(shape), graph.constant(0, np.float32)), to=7)

    def looked_up(*shape):
        return graph.op("Gather", graph.input((20,)), places(*shape))

    graph.output(graph.op("Pad", looked_up(5), graph.constant([7, 7])))
    graph.output(graph.op("Concat", graph.input((7,)), looked_up(5), looked_up(3), looked_up(2), axis=0))
    graph.output(graph.op("Concat", looked_up(4, 3), looked_up(1, 3), looked_up(1, 3), axis=0))
    # A long way from the input to the places: a short axis is still one kernel, and a long one stores its parts.
    far = graph.op(
        "Cast", graph.op("Mul", graph.op("Sigmoid", graph.input((2, 3))), graph.constant(18, np.float32)), to=7
    )
    table = graph.input((20,))
    planes = [graph.op("Gather", table, at) for at in (far, graph.op("Add", far, graph.constant(1)))]
    joined = graph.op("Concat", looked_up(2, 3), *planes, axis=0)
    graph.output(joined)
    graph.output(graph.op("Concat", graph.input((9, 3)), joined, axis=0))
    embedded = graph.op("Transpose", graph.op("Gather", graph.weights(20, 4), places(1, 6)), perm=[0, 2, 1])
    graph.output(graph.op("Conv", embedded, graph.weights(4, 4, 3), pads=[1, 1]))
    return graph.model()


def test_on_an_adreno_that_checks_every_read(project):
    profile, prelude = devices.stand_in("qcom")
    project.declare("env.TinygradModel('m.onnx')", m=lookups_with_margins()).scons(f"profile={profile}")
    devices.run(project, prelude + COMPARE)


@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
def test_in_an_older_tinygrads_interpreter(project, version):
    body = """
        env["TINYGRAD_PROFILES"] = {"interpreted": {"base": "opencl", "device": "PYTHON"}}
        env.TinygradModel('m.onnx', profile='interpreted')
    """
    project.declare(body, m=lookups_with_margins()).scons(env={"TINYGRAD_ROOT": needs.test_tool(f"tinygrad-{version}")})
    assert not project.manifest()["verification"]["unchecked"]
