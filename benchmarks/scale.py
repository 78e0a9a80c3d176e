"""Memory for a 1 GB pickle, and how time and memory grow with the weights and with the number of models."""

import numpy as np
import onnx
from onnx import helper

from .harness import no_op, project, python, scons, table

LOAD = (
    "import numpy, scons_tinygrad; m = scons_tinygrad.load('m0_tinygrad.pkl'); m(x=numpy.ones(m.inputs['x'].shape, "
    "'f'))"
)


def stack(path, layers, width):
    random = np.random.default_rng(layers)
    weights = [
        onnx.numpy_helper.from_array((random.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5, f"w{n}")
        for n in range(layers)
    ]
    names = ["x", *(f"y{n}" for n in range(layers))]
    nodes = [helper.make_node("MatMul", [names[n], f"w{n}"], [names[n + 1]]) for n in range(layers)]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, width))] for name in (names[0], names[-1])
    )
    onnx.save(
        helper.make_model(
            helper.make_graph(nodes, "stack", inputs, outputs, weights),
            opset_imports=[helper.make_opsetid("", 18)],
            ir_version=9,
        ),
        path,
    )


def built(folder, models, layers, width):
    project(folder, f"for n in range({models}): env.TinygradModel(f'm{{n}}.onnx')")
    for number in range(models):
        stack(folder / f"m{number}.onnx", layers, width + number)
    return scons(folder)


def run(work):
    pairs = {
        "weights: 0.1 GB, then 1 GB": [built(work / f"weights{layers}", 1, layers, 3600) for layers in (2, 20)],
        "models: 10, then 100": [built(work / f"models{count}", count, 2, 64) for count in (10, 100)],
    }
    rows = [
        [
            label,
            small.seconds,
            large.seconds,
            large.seconds / small.seconds,
            small.peak_bytes / 1e6,
            large.peak_bytes / 1e6,
            large.peak_bytes / small.peak_bytes,
        ]
        for label, (small, large) in pairs.items()
    ]
    measures = ["Small (s)", "Large (s)", "Large / small", "Small, peak MB", "Large, peak MB", "Large / small"]
    table("Ten times the work", ["What grows tenfold", *measures], rows)
    large = work / "weights20"
    weights = (large / "m0.onnx").stat().st_size
    print(
        f"\nThe large build's peak is {pairs['weights: 0.1 GB, then 1 GB'][1].peak_bytes / weights:.2f}x its weights."
    )
    floor = project(
        work / "commands", "for n in range(100): env.Command([f'a{n}', f'b{n}'], 'SConstruct', Touch('$TARGETS'))"
    )
    for title, folder in (("a hundred models", work / "models100"), ("a hundred plain commands", floor)):
        scons(folder)
        print(f"No-op with {title}: {no_op(folder, work)}")
    split = scons(large, TG_CHUNK_BYTES=40 << 20)
    assert split.output.startswith("split")
    size = sum(path.stat().st_size for path in large.glob("*.data-*"))
    loaded, interpreter = (python("-c", LOAD, cwd=folder).peak_bytes for folder in (large, work / "models10"))
    print(f"\nSplitting a pickle of {size / 1e9:.2f} GB: {split.peak_bytes / 1e6:.0f} MB, scons included.")
    print(
        f"Loading and calling it: {(loaded - interpreter) / size:.2f}x its size, "
        f"plus {interpreter / 1e6:.0f} MB for the interpreter."
    )
