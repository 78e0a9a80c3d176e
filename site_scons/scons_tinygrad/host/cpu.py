"""This machine's processor, and the instruction set extensions that a compiler may use unasked."""

import functools
import platform
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# Our name for a feature is Linux's. x86: clang's macro, and the name in macOS's sysctl.
X86_FEATURES = {
    "pni": ("__SSE3__", "SSE3"),
    "ssse3": ("__SSSE3__", "SSSE3"),
    "sse4_1": ("__SSE4_1__", "SSE4.1"),
    "sse4_2": ("__SSE4_2__", "SSE4.2"),
    "sse4a": ("__SSE4A__", ""),
    "popcnt": ("__POPCNT__", "POPCNT"),
    "abm": ("__LZCNT__", "LZCNT"),
    "movbe": ("__MOVBE__", "MOVBE"),
    "bmi1": ("__BMI__", "BMI1"),
    "bmi2": ("__BMI2__", "BMI2"),
    "avx": ("__AVX__", "AVX1.0"),
    "avx2": ("__AVX2__", "AVX2"),
    "fma": ("__FMA__", "FMA"),
    "f16c": ("__F16C__", "F16C"),
    **{
        name: (f"__{name.replace('_', '').upper()}__", name.replace("_", "").upper())
        for name in "fma4 xop tbm gfni avx_vnni avx512f avx512cd avx512dq avx512bw avx512vl avx512ifma avx512vbmi "  # noqa: SIM905
        "avx512_vbmi2 avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16 avx512_fp16".split()
    },
}


class _ArmFeature(NamedTuple):
    macro: str  # that clang defines
    bit: int  # in Linux's HWCAP, and from 64 on in HWCAP2
    in_clang: str  # empty if it is never asked for
    in_llvm: str


ARM_FEATURES = {
    "asimd": _ArmFeature("__ARM_NEON", 1, "simd", "neon"),
    "atomics": _ArmFeature("__ARM_FEATURE_ATOMICS", 8, "lse", "lse"),
    "asimdhp": _ArmFeature("__ARM_FEATURE_FP16_VECTOR_ARITHMETIC", 10, "fp16", "fullfp16"),
    "asimdrdm": _ArmFeature("__ARM_FEATURE_QRDMX", 12, "", ""),  # asked for alone, clang would not define its macro
    "fcma": _ArmFeature("__ARM_FEATURE_COMPLEX", 14, "", ""),  # older clangs have no name for it
    "lrcpc": _ArmFeature("__ARM_FEATURE_RCPC", 15, "rcpc", "rcpc"),
    "sha3": _ArmFeature("__ARM_FEATURE_SHA3", 17, "sha3", "sha3"),
    "asimddp": _ArmFeature("__ARM_FEATURE_DOTPROD", 20, "dotprod", "dotprod"),
    "sve": _ArmFeature("__ARM_FEATURE_SVE", 22, "sve", "sve"),
    "asimdfhm": _ArmFeature("__ARM_FEATURE_FP16_FML", 23, "fp16fml", "fp16fml"),
    "sve2": _ArmFeature("__ARM_FEATURE_SVE2", 65, "sve2", "sve2"),
    "i8mm": _ArmFeature("__ARM_FEATURE_MATMUL_INT8", 77, "i8mm", "i8mm"),
    "bf16": _ArmFeature("__ARM_FEATURE_BF16", 78, "bf16", "bf16"),
}
# The first arm64 Mac had these. macOS 11 has no name for some of them, so it is never asked.
_IN_EVERY_ARM_MAC = ("asimd", "atomics", "asimdhp", "asimdrdm", "fcma", "lrcpc", "sha3", "asimddp", "asimdfhm")
# The names in sysctl's hw.optional.arm, which came with macOS 12, before any Mac that has these.
_IN_LATER_ARM_MACS = {"i8mm": "FEAT_I8MM", "bf16": "FEAT_BF16"}
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# For each of cpuid's leaves, subleaves and words, the features by their bits.
_CPUID = {
    (1, 0, 2): {"pni": 0, "ssse3": 9, "fma": 12, "sse4_1": 19, "sse4_2": 20, "movbe": 22, "popcnt": 23}
    | {"avx": 28, "f16c": 29},
    (0x80000001, 0, 2): {"abm": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
    (7, 0, 1): {"bmi1": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21}
    | {"avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, 2): {"avx512vbmi": 1, "avx512_vbmi2": 6, "gfni": 8, "avx512_vnni": 11}
    | {"avx512_bitalg": 12, "avx512_vpopcntdq": 14},
    (7, 0, 3): {"avx512_fp16": 23},
    (7, 1, 0): {"avx_vnni": 4, "avx512_bf16": 5},
}
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE6}  # the bits of XCR0 by which a system says that it keeps them
_MODEL_KEYS = ("vendor_id", "cpu family", "model", "model name", "flags", "CPU implementer", "CPU part", "Features")


def machine() -> str:
    name = platform.machine().lower()
    return {"aarch64": "arm64", "amd64": "x86_64"}.get(name, name)


@functools.cache
def _facts() -> dict[str, set[str]]:
    """Every value of each key: the cores of a big.LITTLE chip differ."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "machdep.cpu", "hw.optional"]
        text = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    else:
        text = Path("/proc/cpuinfo").read_text()
    facts: dict[str, set[str]] = {}
    for line in text.splitlines():
        key, _, value = line.partition(":")
        facts.setdefault(key.strip(), set()).add(value.strip())
    return facts


@functools.cache
def features() -> tuple[str, ...]:
    if machine() == "x86_64":
        words = {
            word
            for key, values in _facts().items()
            if key.endswith(("flags", "features"))
            for word in " ".join(values).split()
        }
        return tuple(name for name, (_, darwin) in X86_FEATURES.items() if name in words or darwin in words)
    if machine() != "arm64":
        return ()
    if sys.platform == "darwin":
        present = {key.rpartition(".")[2] for key, values in _facts().items() if values == {"1"}}
        return (*_IN_EVERY_ARM_MAC, *(name for name, key in _IN_LATER_ARM_MACS.items() if key in present))
    import ctypes

    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    bits = getauxval(_AT_HWCAP) | getauxval(_AT_HWCAP2) << 64
    return tuple(name for name, feature in ARM_FEATURES.items() if bits >> feature.bit & 1)


def native_arm64_flags() -> list[str]:
    """Returns what to give clang in place of `-mcpu=native`: the features that the kernel reports, and no others.

    clang would go by the core's name. It takes a Snapdragon 845 for a Cortex-A75, and uses a dot product that it lacks.
    """
    extensions = filter(None, (ARM_FEATURES[name].in_clang for name in features()))
    return ["-mcpu=" + "+".join(["generic", *extensions]), "-mtune=native"]


def features_in(macros: set[str]) -> tuple[str, ...]:
    """The features behind the macros that clang defines for a target."""
    return tuple(name for name, row in {**X86_FEATURES, **ARM_FEATURES}.items() if row[0] in macros)


def places_of(wanted: Sequence[str], *, is_macos: bool) -> Iterator[tuple[str, int, int, int, int, int]]:
    """How a program finds each feature: as the Features of runtime/c/library.h."""
    for feature in wanted:
        if feature in ARM_FEATURES and is_macos:
            if feature not in _IN_EVERY_ARM_MAC:
                yield _IN_LATER_ARM_MACS.get(feature, feature), 0, 0, 0, 0, 0
        elif feature in ARM_FEATURES:
            which, bit = divmod(ARM_FEATURES[feature].bit, 64)
            yield feature, (_AT_HWCAP, _AT_HWCAP2)[which], 0, 0, bit, 0
        else:
            ((word, bits),) = (item for item in _CPUID.items() if feature in item[1])
            yield feature, *word, bits[feature], _SAVED_REGISTERS.get(feature, 0)


def name() -> str:
    facts = _facts()
    names = facts.get("machdep.cpu.brand_string") or facts.get("model name") or facts.get("CPU part") or {machine()}
    return " + ".join(sorted(names))


def identity() -> list[object]:
    """All that `native` can mean to a compiler."""
    return [machine(), name(), features(), [sorted(_facts().get(key, ())) for key in _MODEL_KEYS]]
