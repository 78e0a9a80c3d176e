"""On an NVIDIA GPU: a ResNet-50 at 512 pixels in int8, from onnxruntime's quantiser and from ours, beside our fp16.

Usage: python -m benchmarks.gpu_int8 [FOLDER]
It needs torch, for its input. FOLDER is an empty one in which to keep what is built.
"""

import functools
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch

import scons_tinygrad

from . import networks
from .gpu import build
from .gpu_step import median_ms
from .harness import table

SIDE, FRAMES = 512, 8


def run(work):
    logging.disable(logging.WARNING)
    onnx.save(networks.resnet((3, 4, 6, 3), has_bottlenecks=True, side=SIDE), plain := work / "resnet50.onnx")
    networks.quantise(plain, quantised := work / "resnet50_qdq.onnx", SIDE)
    np.savez(frames := work / "frames.npz", x=np.random.default_rng(0).random((FRAMES, 1, 3, SIDE, SIDE), np.float32))
    artifacts = {
        "fp16": build(plain, "fp16", "precision='fp16'"),
        "int8 from onnxruntime": build(quantised, "ours"),
        "int8 from the build": build(plain, "int8", f"precision='int8', inputs={str(frames)!r}, max_error=1"),
    }
    picture = torch.rand(1, 3, SIDE, SIDE, device="cuda")
    times = median_ms(
        {name: functools.partial(scons_tinygrad.load(path).tensors, x=picture) for name, path in artifacts.items()}
    )
    table("A step", ["Model", "ms", "/ fp16"], [[name, ms, ms / times["fp16"]] for name, ms in times.items()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run(Path(sys.argv[1] if sys.argv[1:] else temporary).absolute())
