"""A native build on arm64 uses the features that the kernel reports, and not those of the core's name."""

import json
import platform
import shlex

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from scons_tinygrad.backends.cpu.clang import Clang
from scons_tinygrad.host import cpu, toolchain
from support import needs, programs, quantised
from support.devices import on_arm64

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux")
# LLVM takes both of these parts for a Cortex-A75, which has the dot product.
SNAPDRAGON_845 = "".join(
    f"processor\t: {number}\nFeatures\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp\n"
    f"CPU implementer\t: 0x51\nCPU architecture: 8\nCPU part\t: {'0x803' if number < 4 else '0x802'}\n\n"
    for number in range(8)
)
FEATURES_OF_THE_845 = ("asimd", "atomics", "asimdhp")
# Stands before a script. tinygrad's compilers then meet an 845, and `dot_products` counts SDOT and UDOT in their code.
ON_AN_845 = f"""
        import numpy as np
        from scons_tinygrad.host import cpu
        cpu.machine, cpu.features = lambda: "arm64", lambda: {FEATURES_OF_THE_845}
        def dot_products(code):
            return np.sum(np.frombuffer(code[: len(code) // 4 * 4], "<u4") & 0x9FE0FC00 == 0x0E809400)
"""


@pytest.fixture
def clang_of_an_845(tmp_path):
    """This machine's clang, which takes `native` as it would on that chip."""
    script, clang = tmp_path / "clang", shlex.join(toolchain.find_clang(None))
    script.write_text(f'#!/bin/bash\nexec {clang} "${{@/%=native/=cortex-a75}}"\n')
    script.chmod(0o755)
    return [str(script)]


@pytest.mark.skipif(cpu.machine() == "arm64", reason="needs a host that is not arm64")
@pytest.mark.parametrize(("processor", "has_dot_product"), [("cortex-a53", False), ("cortex-a76", True)])
def test_int8_runs_on_the_machine_that_chose_the_flags(project, processor, has_dot_product):
    """qemu has no 845, so its cpuinfo names a core without the dot product, and then one with it."""
    code = "import json; from scons_tinygrad.host import cpu; print(json.dumps([cpu.name(), cpu.native_arm64_flags()]))"
    printed = on_arm64(project, needs.ROOT / "site_scons", "-c", code, processor=processor, cpuinfo=SNAPDRAGON_845)
    name, (chosen, _) = json.loads(printed)
    assert name == "0x802 + 0x803"
    (settings, qemu), model = programs.for_arm64(), quantised.model(0, 1)
    programs.declare(project, "[env.ModelLibrary('m.onnx')]", programs.ONE_STEP, settings=settings, m=model)
    project.scons(f"profile=cross-arm64:{chosen.removeprefix('-mcpu=')}")
    assert ("asimddp" in project.manifest("libm.a")["target"]["cpu_features"]) == has_dot_product
    quantised.inputs()["x"].tofile(project / "x")
    project.run(*qemu, processor, project / "main")
    (expected,) = ReferenceEvaluator(model).run(None, quantised.inputs())
    np.testing.assert_array_equal(np.fromfile(project / "y", np.float32), expected)


@pytest.mark.parametrize("reported", [FEATURES_OF_THE_845, tuple(set(cpu.ARM_FEATURES) - {"fcma", "asimdrdm"})])
def test_our_kernels_get_just_the_reported_features(monkeypatch, clang_of_an_845, reported):
    monkeypatch.setattr(cpu, "features", lambda: reported)
    assert set(Clang(clang_of_an_845, "arm64,native", None).machine.features) == set(reported)


def test_tinygrads_clang_gets_no_dot_product(project, clang_of_an_845):
    code = """
        import os, pathlib, sys
        from scons_tinygrad.host import toolchain
        from tinygrad.runtime.support.compiler_cpu import ClangCompiler
        clang, which = sys.argv[1:]
        os.environ["CC"] = clang if which == "plain" else str(toolchain.clang_script([clang], pathlib.Path.cwd()))
        source = "int f(char *a, char *b) { int s = 0; for (int i = 0; i < 256; i++) s += a[i] * b[i]; return s; }"
        print(dot_products(ClangCompiler(["arm64", "native"]).compile(source)))
    """
    plain, ours = (int(project.python(ON_AN_845 + code, *clang_of_an_845, which)) for which in ("plain", "ours"))
    assert plain > 0 == ours


def test_tinygrads_llvm_gets_no_dot_product(project):
    code = """
        from scons_tinygrad.adapter import host_llvm
        from tinygrad.runtime.autogen import llvm
        from tinygrad.runtime.support.compiler_llvm import CPULLVMCompiler
        llvm.LLVMGetHostCPUName, llvm.LLVMGetHostCPUFeatures = lambda: b"cortex-a75", lambda: b"+neon,+crc,+lse"
        source = '''define i32 @f(<16 x i8> %bytes) {
            %wide = sext <16 x i8> %bytes to <16 x i32>
            %squares = mul <16 x i32> %wide, %wide
            %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %squares)
            ret i32 %sum
        }
        declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)'''
        assert dot_products(CPULLVMCompiler(["arm64", "native"]).compile(source))
        host_llvm.keep_to_reported_features()
        assert not dot_products(CPULLVMCompiler(["arm64", "native"]).compile(source))
        cpu.features = lambda: tuple(cpu.ARM_FEATURES)
        host_llvm.keep_to_reported_features()
        assert dot_products(CPULLVMCompiler(["arm64", "native"]).compile(source))
    """
    assert project.python(ON_AN_845 + code, env={"LLVM_PATH": needs.llvm()}) == "", "LLVM warns of a name that it lacks"
