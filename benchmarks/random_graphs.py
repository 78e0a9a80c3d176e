"""Builds seeded random graphs, and compares each with onnxruntime.

Usage: python -m benchmarks.random_graphs [--profile NAME] [--no-optimize] [--seed N] [--keep FOLDER] COUNT
With --alone, COUNT is the number in one graph's name.

Every graph uses only operators that we accept, so it exits non-zero if any is wrong or refused.
"""

import math
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import hypothesis
import numpy as np
import onnx
import onnxruntime
from hypothesis import strategies
from onnx import helper, numpy_helper

from . import counting

SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17)
MOST_ELEMENTS = 20_000


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    is_exact: bool = False  # only moved from an input, so that a step function of it cannot tip the other way


class Grower:
    """Each method whose name starts with `add_` may put a few nodes after a tensor, and returns their result."""

    def __init__(self, random):
        self.random, self.numbers = random, np.random.default_rng(random.randrange(1 << 32))
        self.nodes, self.constants, self.feeds, self.tensors = [], [], {}, []

    def input(self, shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(self.numbers.normal(0, 1, shape), np.float32)
        return Tensor(name, tuple(shape), is_exact=True)

    def constant(self, value, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, depth=1):
        return self.constant(self.numbers.normal(0, depth**-0.5, shape), np.float32)

    def node(self, kind, *inputs, results=1, **attributes):
        names = [f"n{len(self.nodes)}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0]

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def partner(self, x):
        """An earlier tensor of its shape, or a new input or constant that broadcasts to it."""
        shape = [size if self.random.random() < 0.6 else 1 for size in x.shape[self.axis(x) :]]
        kind = self.random.randrange(3)
        if kind == 0:
            return self.random.choice([other for other in self.tensors if other.shape == x.shape]).name
        return self.weights(*shape) if kind == 1 else self.input(shape).name

    def add_function(self, x):
        smooth = ["Relu", "Sigmoid", "Tanh", "Abs", "Neg", "Erf", "Atan", "Softplus", "HardSwish", "Elu", "LeakyRelu"]
        steps = ["Floor", "Round", "Sign", "Sin", "Exp"]
        return Tensor(self.node(self.random.choice(smooth + steps * x.is_exact), x.name), x.shape)

    def add_arithmetic(self, x):
        kind = self.random.choice(["Add", "Sub", "Mul", "Max", "Min", "PRelu"])
        return Tensor(self.node(kind, x.name, self.partner(x)), x.shape)

    def add_choice(self, x):
        mask = self.node("Greater", self.input(x.shape[self.axis(x) :]).name, self.weights())
        return Tensor(self.node("Where", mask, x.name, self.partner(x)), x.shape)

    def add_transpose(self, x):
        axes = self.random.sample(range(len(x.shape)), len(x.shape))
        return Tensor(self.node("Transpose", x.name, perm=axes), tuple(x.shape[axis] for axis in axes), x.is_exact)

    def add_reshape(self, x):
        shape, left = [], math.prod(x.shape)
        for _ in range(self.random.randrange(4)):
            shape.append(self.random.choice([size for size in range(1, 33) if left % size == 0]))
            left //= shape[-1]
        shape.insert(self.random.randrange(len(shape) + 1), left)
        return Tensor(self.node("Reshape", x.name, self.constant(shape)), tuple(shape), x.is_exact)

    def add_slice(self, x):
        axis, step = self.axis(x), self.random.choice([1, 1, 2, 3, -1, -2])
        first = self.random.randrange(x.shape[axis])
        settings = (self.constant([number]) for number in (first, 1 << 30 if step > 0 else -(1 << 30), axis, step))
        size = len(range(x.shape[axis])[first::step])
        return Tensor(self.node("Slice", x.name, *settings), resized(x, axis, size), x.is_exact)

    def add_concat(self, x):
        axis = self.axis(x)
        fitting = [other for other in self.tensors if other.shape == x.shape]
        parts = [x, self.random.choice(fitting), self.input(resized(x, axis, self.random.choice(SIZES[:5])))]
        parts = self.random.sample(parts, self.random.choice([2, 3]))
        joined = self.node("Concat", *(part.name for part in parts), axis=axis)
        return Tensor(joined, resized(x, axis, sum(part.shape[axis] for part in parts)))

    def add_pad(self, x):
        axis, mode = self.axis(x), self.random.choice(["constant", "edge", "reflect"])
        before, after = (self.random.randrange(min(x.shape[axis], 3)) for _ in range(2))
        margins = [margin * (place == axis) for margin in (before, after) for place in range(len(x.shape))]
        padded = self.node("Pad", x.name, self.constant(margins), mode=mode)
        return Tensor(padded, resized(x, axis, x.shape[axis] + before + after), x.is_exact)

    def add_gather(self, x):
        axis, count = self.axis(x), self.random.choice(SIZES[:6])
        places = self.constant(self.numbers.integers(-x.shape[axis], x.shape[axis], count))
        if self.random.random() < 0.5:
            places = self.node("ArgMax", self.input((count, x.shape[axis])).name, axis=1, keepdims=0)
        return Tensor(self.node("Gather", x.name, places, axis=axis), resized(x, axis, count), x.is_exact)

    def add_scatter(self, x):
        rows = self.numbers.permutation(x.shape[0])[: self.random.randint(1, x.shape[0])]
        updates = self.input(resized(x, 0, len(rows)))
        return Tensor(self.node("ScatterND", x.name, self.constant(rows[:, None]), updates.name), x.shape, x.is_exact)

    def add_reduction(self, x):
        axes = {self.axis(x), self.axis(x)}
        kind = self.random.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSum"])
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return Tensor(self.node(kind, x.name, self.constant(sorted(axes))), shape)

    def add_along_an_axis(self, x):
        axis, kind = self.axis(x), self.random.choice(["Softmax", "LogSoftmax", "CumSum", "TopK"])
        if kind == "CumSum":
            return Tensor(self.node(kind, x.name, self.constant(axis), reverse=self.random.randrange(2)), x.shape)
        if kind == "TopK":
            count = self.random.randint(1, min(x.shape[axis], 9))
            return Tensor(
                self.node(kind, x.name, self.constant([count]), results=2, axis=axis), resized(x, axis, count)
            )
        return Tensor(self.node(kind, x.name, axis=axis), x.shape)

    def add_layer_norm(self, x):
        scale, bias = self.weights(x.shape[-1]), self.weights(x.shape[-1])
        return Tensor(self.node("LayerNormalization", x.name, scale, bias, epsilon=0.1), x.shape)

    def add_product(self, x):
        depth, width = x.shape[-1], self.random.choice(SIZES)
        is_constant = self.random.random() < 0.7
        right = (
            self.weights(depth, width, depth=depth) if is_constant else self.input((*x.shape[:-2], depth, width)).name
        )
        return Tensor(self.node("MatMul", x.name, right), (*x.shape[:-1], width))

    def add_window(self, x):
        if len(x.shape) not in (3, 4):
            return None
        batch, channels, *sides = x.shape
        size = [self.random.randint(1, min(side, 3)) for side in sides]
        strides, pads = [self.random.randint(1, 2) for _ in sides], [self.random.randrange(taps) for taps in size * 2]
        margins = [before + after for before, after in zip(pads, pads[len(sides) :])]
        extent = [(side + margin - taps) // step + 1 for side, margin, taps, step in zip(sides, margins, size, strides)]
        window = {"kernel_shape": size, "strides": strides, "pads": pads}
        kind = self.random.choice(["Conv", "Conv", "Conv", "MaxPool", "AveragePool"])
        if kind != "Conv":
            return Tensor(self.node(kind, x.name, **window), (batch, channels, *extent))
        groups = self.random.choice([1, 1, channels, math.gcd(channels, 2)])
        filters = groups * self.random.choice(SIZES if groups < 3 else (1, 1, 2))
        weights = self.weights(filters, channels // groups, *size, depth=channels // groups * math.prod(size))
        made = self.node(kind, x.name, weights, self.weights(filters), group=groups, **window)
        return Tensor(made, (batch, filters, *extent))

    add_another_window = add_window

    def add_resize(self, x):
        if len(x.shape) != 4:
            return None
        scales, mode = self.constant([1, 1, 2, 2], np.float32), self.random.choice(["nearest", "linear"])
        return Tensor(
            self.node("Resize", x.name, "", scales, mode=mode), (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
        )

    def grown(self, steps):
        rank = self.random.choice([1, 2, 3, 4, 4, 4])
        self.tensors.append(self.input([self.random.choice(SIZES[: 12 - rank]) for _ in range(rank)]))
        ways = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(steps):
            made = self.random.choice(ways)(self.random.choice(self.tensors[-2:]))
            if made and math.prod(made.shape) <= MOST_ELEMENTS:
                self.tensors.append(made)
        results = [self.tensors[-1], *self.random.choices(self.tensors, k=2)]
        outputs = [declared(self.node("Identity", result.name), result.shape) for result in results]
        inputs = [declared(name, array.shape) for name, array in self.feeds.items()]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def resized(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def declared(name, shape):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def from_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return {value.name: result for value, result in zip(model.graph.output, results)}


def case_of(seed):
    grower = Grower(random.Random(seed))
    model = grower.grown(grower.random.randint(4, 14))
    return counting.Case(f"graph_{seed}", model, grower.feeds, from_onnxruntime(model, grower.feeds))


def cases(count, seed):
    """Each is named for a seed of its own, since what hypothesis draws also depends on the modules that are loaded."""
    found = []

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=count, database=None, deadline=None, phases=[hypothesis.Phase.generate])
    @hypothesis.given(strategies.binary(min_size=6, max_size=6))
    def draw(own_seed):
        found.append(case_of(int.from_bytes(own_seed)))

    draw()
    return found


def main():
    parser = counting.parser(__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder to save the models in")
    parser.add_argument("--alone", action="store_true")
    options = parser.parse_args()
    drawn = [case_of(options.count)] if options.alone else cases(options.count, options.seed)
    for case in drawn if options.keep else ():
        onnx.save(case.model, options.keep / f"{case.name}.onnx")
    return counting.count(drawn, options)["right"] < len(drawn)


if __name__ == "__main__":
    sys.exit(main())
