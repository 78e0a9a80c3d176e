"""What some tests need. Elsewhere they skip without it; in CI they fail."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from scons_tinygrad import toolchain

ROOT = Path(__file__).parents[2]


def present(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def shared_model(name):
    path = ROOT.parent / "shared" / "models" / f"{name}.onnx"
    return present(path.exists() and path, f"../shared/models/{name}.onnx")


def minilm():
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    except Exception as error:
        present(None, f"MiniLM from Hugging Face ({type(error).__name__})")


def program(name):
    return present(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)


def package(name):
    return present(importlib.util.find_spec(name), f"the package {name}")


def llvm():
    return present(toolchain.find_llvm(), "libLLVM 18 or later")


def opencl():
    package("pyopencl")
    from scons_tinygrad import Error
    from scons_tinygrad.runtime import thneed_engine

    try:
        return thneed_engine.open_device()
    except Error:
        present(None, "an OpenCL driver")


def test_tool(name):
    path = ROOT / "build" / "test-tools" / name
    return present(path.exists() and path, f"{name}, from .ci/test-tools")
