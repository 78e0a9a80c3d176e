"""Runs a compiler on many kernels, through the kernel cache and on the cores that are free."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ..cache.kernels import KernelCache
from ..errors import Error
from ..host import toolchain

_LARGEST_BATCH = 16


@dataclass
class Workshop:
    cache: KernelCache
    borrow_cores: Callable[[int], contextlib.AbstractContextManager[int]]
    progress: Callable[[int, int], None]

    def make_all(
        self, target: str, sources: Iterable[str], make: Callable[[list[str]], Iterable[bytes]], largest_batch: int = 1
    ) -> dict[str, bytes]:
        """`make` gives the code of each source in a batch."""
        code = {source: self.cache.get(target + source) for source in dict.fromkeys(sources)}
        missing = [source for source, found in code.items() if found is None]
        with self.borrow_cores(len(missing) - 1) as spare, ThreadPoolExecutor(spare + 1) as pool:
            results = itertools.chain.from_iterable(pool.map(make, _batches(missing, spare + 1, largest_batch)))
            for done, (source, made) in enumerate(zip(missing, results, strict=True), start=1):
                code[source] = made
                self.cache.put(target + source, made)
                self.progress(done, len(missing))
        return {source: found or b"" for source, found in code.items()}


def _batches(sources: list[str], cores: int, largest: int) -> Iterator[list[str]]:
    """They shrink towards the end, so that the cores finish together."""
    while sources:
        size = min(largest, -(-len(sources) // (2 * cores - 1)))
        yield sources[:size]
        sources = sources[size:]


def largest_batch_for(clang: Sequence[str]) -> int:
    """Starting clang is a third of a kernel's time. Only the one that we install is known to take several at once."""
    return _LARGEST_BATCH if list(clang) == toolchain.find_clang(None) else 1


def clang_output(command: Sequence[str], sources: Sequence[str], target: str, remedy: str) -> bytes:
    """That of each source, one after the other. Further files go past the driver, which would start a process each."""
    if len(sources) == 1:
        return output_of([*command, "-", "-o", "-"], sources[0], target, remedy)
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{number}.c" for number in range(len(sources))]
        for name, source in zip(names, sources):
            Path(folder, name).write_text(source, encoding="utf-8")
        # The driver puts its own file last.
        further = [word for name in names[:-1] for word in ("-Xclang", name)]
        return output_of([*command, *further, names[-1], "-o", "-"], "", target, remedy, folder)


def output_of(command: Sequence[str], source: str, target: str, remedy: str, folder: str | None = None) -> bytes:
    result = subprocess.run(command, input=source.encode(), capture_output=True, cwd=folder)
    if result.returncode:
        messages = result.stderr.decode(errors="replace")
        print(messages, source, sep="\n")
        cause = next((line for line in messages.splitlines() if "error" in line), f"status {result.returncode}")
        raise Error(f"{command[0]} fails for {target}: {cause}. {remedy}")
    return result.stdout
