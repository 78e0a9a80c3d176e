"""Integer kernels change no bit on any kind of CPU, in C programs that run here or under qemu."""

import numpy as np
import pytest

from scons_tinygrad.host import cpu
from support import programs, quantised
from support.graphs import Graph

I8MM = "arm64,cortex-a76,i8mm"


def kernels_of_exact_library(project, model, arch):
    machine, name, *extensions = arch.split(",")
    settings, command = programs.for_arm64() if machine == "arm64" else ("", None)
    profiles = {"p": {"base": "cpu", "arch": arch}}
    library = f"[env.ModelLibrary('m.onnx', profile='p', TINYGRAD_PROFILES={profiles})]"
    programs.declare(project, library, programs.ONE_STEP, settings=settings, m=model).scons()
    manifest = project.manifest("libm.a")
    if not (command or set(manifest["target"]["cpu_features"]) <= set(cpu.features())):
        pytest.skip(f"needs a CPU such as {name}")
    quantised.inputs()["x"].tofile(project / "x")
    project.run(*([*command, "max" if extensions else name] if command else []), project / "main")
    np.testing.assert_array_equal(np.fromfile(project / "y", np.float32), quantised.exact(model))
    return [kernel["name"] for kernel in manifest["kernels"]]


@pytest.mark.parametrize(
    "arch", ["x86_64,x86-64", "x86_64,haswell", "x86_64,icelake-server", "arm64,cortex-a53", "arm64,cortex-a76", I8MM]
)
def test_each_kind_of_cpu(project, arch):
    names = kernels_of_exact_library(project, quantised.model(sum(arch.encode()), 1), arch)
    assert sum("int8" in name for name in names) >= 3


@pytest.mark.parametrize("arch", ["x86_64,x86-64", "x86_64,haswell", "x86_64,skylake-avx512", "arm64,cortex-a53"])
def test_winograd_of_integers_changes_no_bit(project, arch):
    names = kernels_of_exact_library(project, quantised.for_winograd(len(arch)), arch)
    depths = {name.split("_")[4] for name in names if name.startswith("int8_winograd_pixels")}
    assert depths == {"114", "54"}


def test_i8mm_with_odd_rows_overlapping_steps_and_chunks(project):
    graph, size = Graph(opset=21), quantised.inputs()["x"].size
    flat = graph.op("Reshape", graph.input(quantised.inputs()["x"].shape, "x"), graph.constant([-1]))
    levels, results = graph.op("QuantizeLinear", flat, graph.constant(1 / 32, "f"), graph.constant(3, np.int8)), []
    for rows, depth, columns in [(1, 8, 4), (3, 13, 7), (7, 67, 33), (50, 31, 18), (120, 16384, 96)]:
        left = graph.op("Gather", levels, graph.constant(graph.random.integers(size, size=rows + depth), np.int32))
        places = graph.op("Add", graph.constant(np.arange(rows)[:, None]), graph.constant(np.arange(depth)))
        weights = graph.constant(graph.random.integers(-128, 128, (depth, columns)), np.int8)
        sums = graph.op("MatMulInteger", graph.op("Gather", left, places), weights)
        results.append(graph.op("Reshape", graph.op("Cast", sums, to=1), graph.constant([-1])))
    graph.output(graph.op("Concat", *results, axis=0), "y")
    assert sum("int8" in name for name in kernels_of_exact_library(project, graph.model(), I8MM)) == len(results)
