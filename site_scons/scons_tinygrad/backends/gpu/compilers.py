"""From a kernel's source to PTX, to a GPU's machine code, and to code that emulates it on this machine."""

import re
import tempfile
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...compiler.codegen.c_text import TYPES
from ...errors import Error
from ...program import Program
from ..compiling import Workshop, clang_output, largest_batch_for, output_of
from ..cpu.clang import Clang
from ..cpu.linking import laid_out
from .gpu import Gpu
from .kernel import PRELUDE_GOES_HERE, STAGING_GOES_HERE
from .opencl.gpu import OpenClGpu

_HEADERS = {path.stem: path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("*.h")}
_LANGUAGE = ("-fwrapv", "-fno-strict-aliasing")
# An older clang does not assume that a warp must reach our inline assembly together, and may copy it into branches.
_ANY_GPU = ("-x", "c", "-O2", "-fconvergent-functions", "-nostdinc", "-fno-math-errno", "-fno-ident", "-w", *_LANGUAGE)
_FLAGS = ("--target=nvptx64-nvidia-cuda", *_ANY_GPU)
# A block stays on one compute unit, as tinygrad's do. Its loader takes no tables and no library.
_AMD_FLAGS = ("--target=amdgcn-amd-amdhsa", "-mcumode", "-nogpulib", "-fno-jump-tables", *_ANY_GPU)
# Else clang joins neighbouring halves into a word that may not be aligned, which tinygrad's emulator stores wrongly.
_ALIGNED_ONLY = ("-Xclang", "-target-feature", "-Xclang", "-unaligned-access-mode")
_HEAVY_FLOPS = 200_000_000
_NVIDIA_REMEDY = "Check that TINYGRAD_CC is clang 17 or later, or 18 for sm_90."
_AMD_REMEDY = "Check that TINYGRAD_CC is clang 19 or later, or build with optimize=0."
# A driver compiles PTX for any later GPU. JetPack 5's reads versions up to 7.4, and what the later GPUs add needs 8.0.
_PLAIN, _OVERLAPPING = ("-march=sm_80", "--cuda-feature=+ptx71"), ("-march=sm_90", "--cuda-feature=+ptx80")
_WITH_WARPGROUPS = ("-march=sm_90a", "--cuda-feature=+ptx80")  # which no other generation runs


@dataclass(frozen=True)
class Compilers:
    clang: Sequence[str]
    gpu: Gpu
    workshop: Workshop

    def ptx(self, sources: Iterable[str]) -> dict[str, bytes]:
        target = _WITH_WARPGROUPS if self.gpu.has_warpgroups else _OVERLAPPING if self.gpu.overlaps else _PLAIN
        command = [*self.clang, *_FLAGS, *target, f"-DOVERLAPS={int(self.gpu.overlaps)}", "-S"]

        def compiled(batch: list[str]) -> list[bytes]:
            whole = [_with_prelude(source, self.gpu, "nvidia") for source in batch]
            joined = re.sub(r"[ \t]*//.*", "", clang_output(command, whole, "NVIDIA's GPUs", _NVIDIA_REMEDY).decode())
            texts = [text.rstrip() + "\n" for text in re.split(r"(?m)^(?=\.version )", joined)[1:]]
            return [_with_enough_version(_with_thread_limit(text)).encode() for text in texts]

        return self.workshop.make_all(" ".join(target), sources, compiled, largest_batch_for(self.clang))

    def machine_code(self, ptxas: Path, texts: Iterable[bytes]) -> dict[bytes, bytes]:
        """Returns nothing for a GPU that this assembler does not know. Its driver then compiles the PTX."""
        arch = f"sm_{self.gpu.generation}{'a' * self.gpu.has_warpgroups}"
        remedy = "Upgrade nvidia-cuda-nvcc-cu12, or uninstall it."
        if f"'{arch}'".encode() not in output_of([str(ptxas), "--help"], "", arch, remedy):
            return {}

        def assembled(batch: list[str]) -> list[bytes]:
            with tempfile.TemporaryDirectory() as folder:
                source, output = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
                source.write_text(batch[0], encoding="utf-8")
                command = [str(ptxas), f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
                output_of(command, "", arch, remedy, folder)
                return [output.read_bytes()]

        made = self.workshop.make_all(f"ptxas {arch}", (text.decode() for text in texts), assembled)
        return {text.encode(): code for text, code in made.items()}

    def for_amd(self, arch: str, sources: Iterable[str]) -> dict[str, bytes]:
        """Returns object files, which tinygrad links as it loads them."""
        from ...adapter import amd

        command = [*self.clang, *_AMD_FLAGS, *_ALIGNED_ONLY, f"-mcpu={arch}", "-c"]

        def compiled(batch: list[str]) -> list[bytes]:
            return [clang_output(command, [_with_prelude(batch[0], self.gpu, "amd")], arch, _AMD_REMEDY)]

        made = self.workshop.make_all(arch, sources, compiled)
        for lacking in filter(None, map(amd.what_tinygrad_lacks, made.values())):
            raise Error(f"a kernel for {arch} needs {lacking}, which tinygrad does not give it. {_AMD_REMEDY}")
        return made


def _with_prelude(source: str, gpu: Gpu, machine: str) -> str:
    prelude = f"#define GFX {gpu.generation}\n" * gpu.is_amd + TYPES + _HEADERS["prelude"] + _HEADERS[machine]
    prelude += _HEADERS["host_opencl"] * isinstance(gpu, OpenClGpu)
    staging = _HEADERS["staging"] + _HEADERS.get(f"{machine}_staging", "")
    return source.replace(PRELUDE_GOES_HERE, prelude).replace(STAGING_GOES_HERE, staging)


def _with_thread_limit(ptx: str) -> str:
    """Moves the directives that nvidia.h writes at file scope to behind the kernel's parameters, where they belong."""
    return re.sub(r"(?s)\s*(\n\.maxntid [^\n]*\n[^\n]*)(.*?\.entry \w+\([^)]*\))", r"\2\1", ptx, count=1)


def _with_enough_version(ptx: str) -> str:
    """A wgmma of unsigned and signed bytes came with PTX 8.4, which only the kernels that have one need."""
    return ptx.replace(".version 8.0", ".version 8.4", 1) if "k32.s32.u8.s8" in ptx else ptx


def emulations(sources: Iterable[str], gpu: Gpu, clang: Clang) -> dict[str, bytes]:
    """Returns code that emulates each kernel, to be loaded at the start of a page."""
    return {source: laid_out([elf])[0] for source, elf in emulating_objects(sources, gpu, clang).items()}


def heavy_sources(program: Program) -> set[str]:
    """Returns the kernels that do so much arithmetic in a step that their emulations are worth unrolling."""
    flops = Counter[str]()
    for variant in program.variants:
        for launch in (variant.launches[number] for number in variant.run_order):
            flops[launch.source or ""] += launch.flops
    return {source for source, total in flops.items() if total >= _HEAVY_FLOPS}


def emulating_objects(sources: Iterable[str], gpu: Gpu, clang: Clang, heavy: Container[str] = ()) -> dict[str, bytes]:
    """Returns object files that emulate the kernels. Each starts with `run_blocks` of host.h."""
    whole = {
        source: "#define IS_HEAVY\n" * (source in heavy) + _with_prelude(source, gpu, "host") for source in sources
    }
    code = clang.objects(list(whole.values()), *_LANGUAGE)
    return {source: code[text] for source, text in whole.items()}
