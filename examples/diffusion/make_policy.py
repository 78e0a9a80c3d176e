"""Writes encoder.onnx and denoiser.onnx: a policy that steers a point around an obstacle, on either side.

It is a flow from noise to actions, as a trained policy is. So that it needs no training, its weights are the
demonstrations themselves, and it attends to those that fit what it sees and the actions that it has so far.
"""

import numpy as np
import onnx
from onnx import numpy_helper, parser

HORIZON, STEPS = 16, 10
WIDTH = 2 * HORIZON  # of a sample, as each move has two numbers
MOVES = 48  # of a demonstration, from (0, -1) to the goal at (0, 1). The obstacle is at (0, 0)
METRES_PER_ACTION, SIGHT = 0.05, 0.02  # a demonstration counts if it passed within about SIGHT metres of the robot

ENCODER = f"""(float[1,2] position) => (float[1,N] features) {{
    spread = Constant<value_float={-2 * SIGHT**2}>()
    axes = Constant<value_ints=[1]>()
    offsets = Sub(positions, position)
    distances = ReduceSumSquare(offsets, axes)
    column = Div(distances, spread)
    features = Transpose(column)
}}"""
# At time t, a sample is t times some actions plus 1 - t times noise. Each Euler step moves it towards their mean.
DENOISER = f"""(float[1,{WIDTH}] sample, float[1] time, float[1,N] context) => (float[1,{WIDTH}] denoised) {{
    one = Constant<value_float=1.0>()
    minus_two = Constant<value_float=-2.0>()
    step = Constant<value_float={1 / STEPS}>()
    axes = Constant<value_ints=[1]>()
    left = Sub(one, time)
    expected = Mul(actions, time)
    offsets = Sub(sample, expected)
    noises = Div(offsets, left)
    sizes = ReduceSumSquare(noises, axes)
    column = Div(sizes, minus_two)
    fits = Transpose(column)
    scores = Add(context, fits)
    shares = Softmax(scores)
    mean = MatMul(shares, actions)
    way = Sub(mean, sample)
    velocity = Div(way, left)
    move = Mul(velocity, step)
    denoised = Add(sample, move)
}}"""


def demonstrations() -> tuple[np.ndarray, np.ndarray]:
    """Returns each position that a demonstration passed, and the moves that followed it."""
    progress = np.minimum(np.arange(MOVES + HORIZON + 1) / MOVES, 1)
    positions, actions = [], []
    for swerve in (-0.7, -0.6, -0.5, 0.5, 0.6, 0.7):
        path = np.stack([swerve * np.sin(np.pi * progress), 2 * progress - 1], axis=1)
        moves = np.diff(path, axis=0) / METRES_PER_ACTION
        positions += list(path[: MOVES + 1])
        actions += [moves[first : first + HORIZON].ravel() for first in range(MOVES + 1)]
    return np.array(positions, np.float32), np.array(actions, np.float32)


def save(name: str, graph: str, weights_name: str, weights: np.ndarray) -> None:
    text = f'<ir_version: 9, opset_import: ["": 18]> {name} {graph.replace(",N]", f",{len(weights)}]")}'
    model = parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(weights, weights_name))
    onnx.save(model, f"{name}.onnx")


if __name__ == "__main__":
    seen, taken = demonstrations()
    save("encoder", ENCODER, "positions", seen)
    save("denoiser", DENOISER, "actions", taken)
