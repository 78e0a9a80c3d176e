"""The baseline: what openpilot does with tinygrad alone. One process, three calls under TinyJit, then pickle.

Usage: python -m benchmarks.stock model ONNX SHAPES_AS_JSON OUT | warp KIND WIDTH HEIGHT OUT
With DEV=QCOM:IR3 it compiles for an absent Adreno, whose kernels do nothing.
"""

import json
import pickle
import sys

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit, dtypes
from tinygrad.dtype import _to_np_dtype
from tinygrad.nn.onnx import OnnxRunner

from scons_tinygrad.formats.frames import frame_of


def model(path, shapes):
    if Device.DEFAULT == "QCOM":
        # The parser reads scalars through a kernel. As zeros, they would make whole layers fold away.
        with Context(DEV="CPU"):
            runner = OnnxRunner(path)
        runner.to(Device.DEFAULT)
    else:
        runner = OnnxRunner(path)

    @TinyJit(prune=True)
    def jit(**inputs):
        given = {name: value.to(Device.DEFAULT).cast(runner.graph_inputs[name].dtype) for name, value in inputs.items()}
        outputs = [output.cast("float32") for output in runner(given).values()]
        return outputs if len(outputs) > 1 else outputs[0]

    for _ in range(3):
        arrays = {
            name: np.ones(shapes[name], np.float32 if spec.dtype == dtypes.half else _to_np_dtype(spec.dtype))
            for name, spec in runner.graph_inputs.items()
        }
        jit(
            **{name: Tensor(array, device=None if "img" in name else "NPY").realize() for name, array in arrays.items()}
        )
    return jit


def _sample(plane, matrix, width, height):
    x, y = Tensor.arange(width).reshape(1, -1).float(), Tensor.arange(height).reshape(-1, 1).float()
    across, down, depth = (matrix[row, 0] * x + matrix[row, 1] * y + matrix[row, 2] for row in range(3))
    columns = (across / depth).round().clip(0, plane.shape[1] - 1).cast("int32")
    rows = (down / depth).round().clip(0, plane.shape[0] - 1).cast("int32")
    return plane.flatten()[(rows * plane.shape[1] + columns).flatten()].reshape(height, width)


@Context(SPLIT_REDUCEOP=0)  # as openpilot sets it. A look-up that tinygrad splits reads the whole frame
def warp(kind, camera):
    """The plain tensor formulation."""
    layout = frame_of(camera)

    def rows(frame, start, count):
        return frame[start : start + count * layout.stride].reshape(count, -1)[:, : layout.width]

    def luma(frame, matrix):
        return _sample(rows(frame, 0, layout.height), matrix.to(Device.DEFAULT), 1440, 960).reshape(1, -1).contiguous()

    def one_camera(queue, frame, matrix):
        matrix = matrix.to(Device.DEFAULT)
        y = _sample(rows(frame, 0, layout.height), matrix, 512, 256).contiguous()
        halved = matrix * Tensor([[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]])
        chroma = rows(frame, layout.uv_offset, layout.height // 2)
        u, v = (_sample(chroma[:, index::2], halved, 256, 128).contiguous() for index in (0, 1))
        queue = queue[6:].cat(Tensor.stack(y[::2, ::2], y[1::2, ::2], y[::2, 1::2], y[1::2, 1::2], u, v)).contiguous()
        return queue, queue[:6].cat(queue[-6:]).reshape(1, 12, 128, 256).contiguous()

    jit = TinyJit(
        luma if kind == "luma" else lambda *both: (*one_camera(*both[:3]), *one_camera(*both[3:])), prune=True
    )

    def view():
        return Tensor(np.zeros(layout.size, np.uint8)).realize(), Tensor(np.eye(3, dtype=np.float32), device="NPY")

    def queue():
        return Tensor(np.zeros((30, 128, 256), np.uint8)).realize()

    for _ in range(3):
        jit(*(view() if kind == "luma" else (queue(), *view(), queue(), *view())))
    return jit


if __name__ == "__main__":
    what, *arguments, out = sys.argv[1:]
    if Device.DEFAULT == "QCOM":
        from scons_tinygrad.adapter import stand_in

        stand_in.install("QCOM")
    built = (
        model(arguments[0], json.loads(arguments[1]))
        if what == "model"
        else warp(arguments[0], tuple(map(int, arguments[1:])))
    )
    with open(out, "wb") as file:
        pickle.dump(built, file)
