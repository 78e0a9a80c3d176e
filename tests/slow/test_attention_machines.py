"""Attention with the vectors of other CPUs, in C programs that run here or under qemu."""

import numpy as np
import pytest

from scons_tinygrad.host import cpu
from support import graphs, programs, transformers
from support.gpu_networks import Halves


@pytest.mark.parametrize("arch", ["x86_64,x86-64", "x86_64,haswell", "arm64,cortex-a76"])
def test_each_width_of_vector(project, arch):
    net, (machine, name), (tokens, size) = Halves(np.float32), arch.split(","), (83, 22)
    parts = net.op("Split", net.input((1, 6, tokens, size), "x"), axis=1, num_outputs=3, results=3)
    net.output(transformers.attended(net, *parts, (1, 2, 2, tokens, tokens, size, size)), "y")
    settings, command = programs.for_arm64() if machine == "arm64" else ("", None)
    library = f"[env.ModelLibrary('m.onnx', profile='p', TINYGRAD_PROFILES={ {'p': {'base': 'cpu', 'arch': arch}} })]"
    programs.declare(project, library, programs.ONE_STEP, settings=settings, m=net.model()).scons()
    manifest = project.manifest("libm.a")
    assert any(kernel["name"].startswith("attention") for kernel in manifest["kernels"])
    if not (command or set(manifest["target"]["cpu_features"]) <= set(cpu.features())):
        pytest.skip(f"needs a CPU such as {name}")
    (x := net.random.normal(size=(1, 6, tokens, size)).astype(np.float32)).tofile(project / "x")
    project.run(*([*command, name] if command else []), project / "main")
    expected = graphs.reference(project / "m.onnx", {"x": x})["y"]
    np.testing.assert_allclose(np.fromfile(project / "y", np.float32), expected.ravel(), atol=1e-5)
