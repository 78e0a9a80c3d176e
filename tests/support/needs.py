"""What some tests need. Elsewhere they skip without it; in CI they fail."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest

from scons_tinygrad import profiles
from scons_tinygrad.host import toolchain

ROOT = Path(__file__).parents[2]
INSTALLABLE = " (.ci/install)"
# Each takes minutes, which CI does not have.
emulated_real_models = pytest.mark.skipif(
    "TINYGRAD_EMULATE_REAL_MODELS" not in os.environ, reason="needs TINYGRAD_EMULATE_REAL_MODELS=1"
)
# AMD's emulator is in tinygrad's git tree only.
tinygrad_checkout = pytest.mark.skipif("TINYGRAD_CHECKOUT" not in os.environ, reason="needs TINYGRAD_CHECKOUT")


def provided(found, what):
    """For what no command of ours can install."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def present(found, what):
    return provided(found, what + INSTALLABLE)


def summary(reasons):
    """One line for all the skipped tests."""
    lacking = sorted({reason.removeprefix("Skipped: ").removeprefix("needs ") for reason in reasons})
    installable = [what.removesuffix(INSTALLABLE) for what in lacking if what.endswith(INSTALLABLE)]
    others = [what for what in lacking if not what.endswith(INSTALLABLE)]
    sentences = [f"Skipped {len(reasons)} test{'s' * (len(reasons) > 1)}."]
    if installable:
        sentences.append(f"Run `.ci/install` to get {', '.join(installable)}.")
    if others:
        sentences.append(f"{'The rest need' if installable else 'Needed:'} {', '.join(others)}.")
    return " ".join(sentences)


def shared_model(name):
    path = ROOT.parent / "shared" / "models" / f"{name}.onnx"
    return provided(path.exists() and path, "../shared/models")


def minilm():
    return hub_file("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def hub_file(repository, name):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception:
        provided(None, "access to Hugging Face")


def program(name):
    return present(shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"), name)


def package(name):
    return present(importlib.util.find_spec(name), name)


def llvm():
    return present(toolchain.find_llvm(), "libLLVM")


def llvm_for_amd():
    return present(toolchain.llvm_version(llvm()) <= toolchain.NEWEST_LLVM_FOR_AMD, "libLLVM")


def ptxas():
    return present(toolchain.find_ptxas(profiles.BUILT_IN["cuda"]), "ptxas")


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
    python = {"arm64": "an arm64 Python", "python-3.10": "Python 3.10 from micromamba"}.get(name)
    return present((path / ("ready" if python else "tinygrad")).exists() and path, python or "older tinygrads")
