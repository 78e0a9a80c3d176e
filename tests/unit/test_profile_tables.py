"""Each profile's flags, and what this machine is taken for."""

import platform
import subprocess
import sys

import pytest

from scons_tinygrad import Error, profiles
from scons_tinygrad.host import cpu, machine, toolchain


@pytest.mark.parametrize(
    ("name", "legacy", "expected"),
    [
        ("qcom", True, "DEV=QCOM FLOAT16=1 IMAGE=2 JIT_BATCH_SIZE=0 NOLOCALS=1"),
        ("qcom", False, "DEV=QCOM FLOAT16=1 IMAGE=1 JIT_BATCH_SIZE=0 NOLOCALS=1 OPENPILOT_HACKS=1"),
        ("cpu-llvm", True, "CPU_LLVM=1 DEV=CPU IMAGE=0 THREADS=0"),
        ("cpu-llvm", False, "DEV=CPU:LLVM IMAGE=0 NUM_CPU_THREADS=4"),
        ("usbgpu", True, "AMD_IFACE=USB AMD_LLVM=1 DEV=AMD IMAGE=0 NOLOCALS=0"),
        ("usbgpu", False, "DEV=USB+AMD:LLVM FLOAT16=1 GMMU=0 IMAGE=0 JIT_BATCH_SIZE=0"),
    ],
)
def test_flags_are_openpilots(name, legacy, expected):
    profile = profiles.resolve(name, {})
    assert (
        " ".join(f"{key}={value}" for key, value in profiles.spell(profile, legacy=legacy, for_model=True).items())
        == expected
    )
    assert profiles.spell(profile, legacy=legacy, for_model=False)["IMAGE"] == "0"


def test_the_default_follows_the_architecture(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(toolchain, "find_llvm", lambda: None)
    name, note = machine.default_profile(machine.architecture())
    assert name == "cpu" and "no libLLVM" in note
    monkeypatch.setattr(toolchain, "find_llvm", lambda: tmp_path)
    assert machine.default_profile(machine.architecture()) == ("cpu-llvm", None)
    for marker, arch in (("TICI", "larch64"), ("AGNOS", "comma_arm64")):
        (tmp_path / marker).touch()
        assert (machine.architecture(), machine.default_profile(arch)) == (arch, ("qcom", None))


@pytest.mark.parametrize(
    ("options", "beyond_the_m1"),
    [
        ("hw.optional.neon: 1\nhw.optional.armv8_1_atomics: 1\n", set()),  # macOS 11
        ("hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 1\nhw.optional.arm.FEAT_BF16: 0\n", {"i8mm"}),
    ],
)
def test_apple_silicon_has_the_features_of_an_m1_and_those_in_sysctl(monkeypatch, options, beyond_the_m1):
    command = [*toolchain.find_clang(None), "--target=aarch64-none-elf", "-mcpu=apple-m1", "-E", "-dM", "-x", "c", "-"]
    of_an_m1 = cpu.features_in(set(subprocess.check_output(command, input="", text=True).split()))
    listing = "machdep.cpu.brand_string: A Mac\n" + options
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 0, listing))
    monkeypatch.setattr(cpu, "_facts", cpu._facts.__wrapped__)
    assert (cpu.name(), set(cpu.features.__wrapped__())) == ("A Mac", {*of_an_m1, *beyond_the_m1})


def test_an_integrated_amd_gpu_is_not_looked_for_on_usb():
    def device(name, **derived):
        return profiles.spell(profiles.resolve(name, derived), legacy=False, for_model=True)["DEV"]

    assert device("cross-amd:gfx1100") == "USB+AMD:LLVM:gfx1100"
    assert device("cross-amd:gfx1103") == "KFD+AMD:LLVM:gfx1103"
    assert device("halo", halo={"base": "cross-amd", "arch": "gfx1151"}) == "KFD+AMD:LLVM:gfx1151"
    with pytest.raises(Error, match="never on USB"):
        device("halo", halo={"base": "cross-amd:gfx1151", "interface": "USB"})


def test_a_libllvm_is_known_by_its_size_and_its_ends(tmp_path):
    data, identities = bytes(1 << 20), set()
    for variant in (data, data + b"\0", b"\1" + data[1:], data[1:] + b"\1"):
        (tmp_path / "libLLVM.so").write_bytes(variant)
        identities.add(toolchain.identity_of(tmp_path / "libLLVM.so"))
    assert len(identities) == 4
