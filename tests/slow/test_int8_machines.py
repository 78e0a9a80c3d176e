"""Integer kernels change no bit on any kind of CPU, in C programs that run here or under qemu."""

import numpy as np
import pytest

from scons_tinygrad.host import cpu
from support import programs, quantised


def kernels_of_exact_library(project, model, arch):
    machine, name = arch.split(",")
    settings, command = programs.for_arm64() if machine == "arm64" else ("", None)
    profiles = {"p": {"base": "cpu", "arch": arch}}
    library = f"[env.ModelLibrary('m.onnx', profile='p', TINYGRAD_PROFILES={profiles})]"
    programs.declare(project, library, programs.ONE_STEP, settings=settings, m=model).scons()
    manifest = project.manifest("libm.a")
    if not (command or set(manifest["target"]["cpu_features"]) <= set(cpu.features())):
        pytest.skip(f"needs a CPU such as {name}")
    quantised.inputs()["x"].tofile(project / "x")
    project.run(*([*command, name] if command else []), project / "main")
    np.testing.assert_array_equal(np.fromfile(project / "y", np.float32), quantised.exact(model))
    return [kernel["name"] for kernel in manifest["kernels"]]


@pytest.mark.parametrize(
    "arch", ["x86_64,x86-64", "x86_64,haswell", "x86_64,icelake-server", "arm64,cortex-a53", "arm64,cortex-a76"]
)
def test_each_kind_of_cpu(project, arch):
    names = kernels_of_exact_library(project, quantised.model(sum(arch.encode()), 1), arch)
    assert sum("int8" in name for name in names) >= 3


@pytest.mark.parametrize("arch", ["x86_64,x86-64", "x86_64,haswell", "x86_64,skylake-avx512", "arm64,cortex-a53"])
def test_winograd_of_integers_changes_no_bit(project, arch):
    names = kernels_of_exact_library(project, quantised.for_winograd(len(arch)), arch)
    depths = {name.split("_")[4] for name in names if name.startswith("int8_winograd_pixels")}
    assert depths == {"114", "54"}
