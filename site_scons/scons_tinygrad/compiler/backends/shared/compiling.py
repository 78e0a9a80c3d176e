"""Runs a compiler on many kernels, through the kernel cache and on the cores that are free."""

import contextlib
import subprocess
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ....cache.kernels import KernelCache
from ....errors import Error


@dataclass
class Workshop:
    cache: KernelCache
    borrow_cores: Callable[[int], contextlib.AbstractContextManager[int]]
    progress: Callable[[int, int], None]

    def make_all(self, target: str, sources: Iterable[str], make: Callable[[str], bytes]) -> dict[str, bytes]:
        code = {source: self.cache.get(target + source) for source in dict.fromkeys(sources)}
        missing = [source for source, found in code.items() if found is None]
        with self.borrow_cores(len(missing) - 1) as spare, ThreadPoolExecutor(spare + 1) as pool:
            for done, (source, made) in enumerate(zip(missing, pool.map(make, missing)), start=1):
                code[source] = made
                self.cache.put(target + source, made)
                self.progress(done, len(missing))
        return {source: found or b"" for source, found in code.items()}


def output_of(command: Sequence[str], source: str, target: str, remedy: str, folder: str | None = None) -> bytes:
    result = subprocess.run(command, input=source.encode(), capture_output=True, cwd=folder)
    if result.returncode:
        messages = result.stderr.decode(errors="replace")
        print(messages, source, sep="\n")
        cause = next((line for line in messages.splitlines() if "error" in line), f"status {result.returncode}")
        raise Error(f"{command[0]} fails for {target}: {cause}. {remedy}")
    return result.stdout
