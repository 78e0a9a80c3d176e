"""The target CPU as clang sees it, and compiling C for it through the kernel cache."""

import contextlib
import functools
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ....adapter import machine_code
from ....cache.kernels import KernelCache
from ....errors import Error
from ....host import cpu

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

    @property
    def lanes(self) -> int:
        return 16 if "avx512f" in self.features else 8 if "avx" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.name == "arm64" or self.lanes == 16 else 16

    @property
    def reads_half(self) -> bool:
        return self.name == "arm64" or "f16c" in self.features


@dataclass
class Clang:
    command: Sequence[str]
    arch: str  # as tinygrad writes it: machine,cpu[,feature|,-feature]...
    cache: KernelCache
    borrow_cores: Callable[[int], contextlib.AbstractContextManager[int]]
    progress: Callable[[int, int], None]

    def flags(self) -> list[str]:
        machine, name, *features = self.arch.split(",")
        if machine == "arm64":
            processor = "+".join(
                [name, *(f"no{feature[1:]}" if feature[0] == "-" else feature for feature in features)]
            )
            return ["--target=aarch64-none-unknown-elf", "-ffixed-x18", f"-mcpu={processor}", *_FLAGS]
        switches = [f"-mno{feature}" if feature[0] == "-" else f"-m{feature}" for feature in features]
        return ["--target=x86_64-none-unknown-elf", f"-march={name}", *switches, "-mprefer-vector-width=512", *_FLAGS]

    @functools.cached_property
    def machine(self) -> Machine:
        macros = {line.split()[1] for line in self._run("", "-E", "-dM").decode().splitlines()}
        return Machine(self.arch.partition(",")[0], cpu.features_in(macros))

    def compile_all(self, sources: Sequence[str]) -> dict[str, bytes]:
        code = {source: self.cache.get(self.arch + source) for source in dict.fromkeys(sources)}
        missing = [source for source, found in code.items() if found is None]
        with self.borrow_cores(len(missing) - 1) as spare, ThreadPoolExecutor(spare + 1) as pool:
            for done, (source, elf) in enumerate(
                zip(missing, pool.map(lambda source: self._run(source, "-c"), missing))
            ):
                code[source] = flat = machine_code.flatten(elf)
                self.cache.put(self.arch + source, flat)
                self.progress(done + 1, len(missing))
        return {source: found or b"" for source, found in code.items()}

    def _run(self, source: str, *mode: str) -> bytes:
        result = subprocess.run(
            [*self.command, *self.flags(), *mode, "-", "-o", "-"], input=source.encode(), capture_output=True
        )
        if result.returncode:
            messages = result.stderr.decode(errors="replace")
            print(messages, source, sep="\n")
            cause = next((line for line in messages.splitlines() if "error" in line), f"status {result.returncode}")
            raise Error(
                f"{self.command[0]} fails for {self.arch}: {cause}. Check the profile's arch, "
                "and that TINYGRAD_CC is clang 15 or later."
            )
        return result.stdout
