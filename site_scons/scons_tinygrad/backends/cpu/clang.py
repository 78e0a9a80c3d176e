"""The target CPU as clang sees it, and compiling C for it through the kernel cache."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...compiler.passes.integer_products import Dot
from ...host import cpu
from ..compiling import Workshop, clang_output, largest_batch_for
from . import linking

_REMEDY = "Check the profile's arch, and that TINYGRAD_CC is clang 15 or later."
_FLAGS = (
    "-x",
    "c",
    "-O2",
    "-fPIC",
    "-ffreestanding",
    "-fno-math-errno",
    "-nostdlib",
    "-fno-ident",
    "-fno-stack-protector",
    "-w",
)


@dataclass(frozen=True)
class Machine:
    """What the kernels are shaped by."""

    name: str
    features: tuple[str, ...]
    may_use_winograd: bool = True

    @property
    def lanes(self) -> int:
        return 16 if "avx512f" in self.features else 8 if "avx" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.name == "arm64" or self.lanes == 16 else 16

    @property
    def dot(self) -> Dot:
        """Without an instruction for bytes, they are widened: x86's for pairs of them saturates."""
        if self.name == "arm64":
            return Dot(np.dtype(np.int8), 4) if "asimddp" in self.features else Dot(np.dtype(np.int16), 1)
        has_vnni = "avx512_vnni" in self.features or ("avx_vnni" in self.features and self.lanes == 8)
        return Dot(np.dtype(np.uint8), 4) if has_vnni else Dot(np.dtype(np.int16), 2)

    @property
    def cost_of_look_up(self) -> int:
        """Of a vector in a table of 256 bytes, in instructions."""
        return 6 if "avx512vbmi" in self.features else 3 * self.lanes

    @property
    def reads_half(self) -> bool:
        return self.name == "arm64" or "f16c" in self.features


@dataclass
class Clang:
    command: Sequence[str]
    arch: str  # as tinygrad writes it: machine,cpu[,feature|,-feature]...
    workshop: Workshop

    def flags(self) -> list[str]:
        machine, name, *features = self.arch.split(",")
        if machine == "arm64":
            processor = "+".join(
                [name, *(f"no{feature[1:]}" if feature[0] == "-" else feature for feature in features)]
            )
            chosen = cpu.native_arm64_flags() if name == "native" else [f"-mcpu={processor}"]
            # A comparison of bytes gives a vector of char, which must widen to all ones.
            return ["--target=aarch64-none-unknown-elf", "-ffixed-x18", "-fsigned-char", *chosen, *_FLAGS]
        switches = [f"-mno{feature}" if feature[0] == "-" else f"-m{feature}" for feature in features]
        return ["--target=x86_64-none-unknown-elf", f"-march={name}", *switches, "-mprefer-vector-width=512", *_FLAGS]

    @functools.cached_property
    def machine(self) -> Machine:
        macros = {line.split()[1] for line in self._run([""], "-E", "-dM").decode().splitlines()}
        return Machine(self.arch.partition(",")[0], cpu.features_in(macros))

    def objects(self, sources: Sequence[str], *flags: str) -> dict[str, bytes]:
        def compiled(batch: list[str]) -> Iterator[bytes]:
            return linking.object_files(self._run(batch, *flags, "-c"))

        target = " ".join([self.arch, *flags])
        return self.workshop.make_all(target, sources, compiled, largest_batch_for(self.command))

    def compile_all(self, sources: Sequence[str], *flags: str) -> dict[str, bytes]:
        """Each for the start of a page."""
        return {source: linking.laid_out([elf])[0] for source, elf in self.objects(sources, *flags).items()}

    def _run(self, sources: Sequence[str], *mode: str) -> bytes:
        return clang_output([*self.command, *self.flags(), *mode], sources, self.arch, _REMEDY)
