"""Runs the onnx package's backend node cases, and counts the right, the refused and the wrong.

Usage: python -m benchmarks.backend_cases [--profile NAME] [--no-optimize] [--every N] [PATTERN]

Inputs that an operator takes as settings, such as Reshape's shape, become constants, as exporters write them. It exits
non-zero if any case is wrong.
"""

import importlib
import re
import sys
import warnings

import onnx

from scons_tinygrad.compiler import ops

from . import counting

# Of the operators that ONNX itself defines in others, and of those that take data there in some cases only.
OTHER_SETTINGS = {"CenterCropPad": [1], "Dropout": [1], "Loop": [0], "Range": [0, 1, 2]}


def settings_of(node):
    """The places of the inputs that must be known at build time."""
    definition = ops.find(node.domain, node.op_type, onnx.defs.onnx_opset_version())
    return [
        place
        for place in range(len(node.input))
        if (definition and definition.is_fixed(place)) or place in OTHER_SETTINGS.get(node.op_type, ())
    ]


def as_case(case):
    graph, (given, expected) = case.model.graph, case.data_sets[0]
    inputs = {value.name: data for value, data in zip(graph.input, given)}
    for node in graph.node:
        for name in (node.input[place] for place in settings_of(node)):
            if name in inputs and len(inputs) > 1:
                graph.initializer.append(onnx.numpy_helper.from_array(counting.as_array(inputs.pop(name)), name))
    outputs = {value.name: data for value, data in zip(graph.output, expected)}
    return counting.Case(case.name, case.model, inputs, outputs, case.rtol, case.atol)


def main():
    parser = counting.parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--every", type=int, default=1, help="runs only each Nth case")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = importlib.import_module("onnx.backend.test.case.node").collect_testcases()
    # A random operator's case expects numpy's own draws, which no other engine can give.
    cases = [case for case in cases if "bernoulli" not in case.name]
    chosen = [case for case in cases if re.search(options.pattern, case.name)][:: options.every]
    return bool(counting.count(map(as_case, chosen), options)["wrong"])


if __name__ == "__main__":
    sys.exit(main())
