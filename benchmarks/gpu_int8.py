"""On an NVIDIA GPU: a ResNet-50 at 512 pixels in int8, as onnxruntime's quantiser writes it, beside our own fp16.

Usage: python -m benchmarks.gpu_int8 [FOLDER]
It needs torch, for its input. FOLDER is an empty one in which to keep what is built.
"""

import functools
import logging
import sys
import tempfile
from pathlib import Path

import onnx
import torch

import scons_tinygrad

from . import networks
from .gpu import build
from .gpu_step import median_ms
from .harness import table

SIDE = 512


def run(work):
    logging.disable(logging.WARNING)
    onnx.save(networks.resnet((3, 4, 6, 3), has_bottlenecks=True, side=SIDE), plain := work / "resnet50.onnx")
    networks.quantise(plain, quantised := work / "resnet50_qdq.onnx", SIDE)
    artifacts = {"fp16": build(plain, "ours", "precision='fp16'"), "int8": build(quantised, "ours")}
    picture = torch.rand(1, 3, SIDE, SIDE, device="cuda")
    times = median_ms(
        {name: functools.partial(scons_tinygrad.load(path).tensors, x=picture) for name, path in artifacts.items()}
    )
    table(
        "A step", ["int8 (ms)", "fp16 (ms)", "Ratio"], [[times["int8"], times["fp16"], times["int8"] / times["fp16"]]]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run(Path(sys.argv[1] if sys.argv[1:] else temporary).absolute())
