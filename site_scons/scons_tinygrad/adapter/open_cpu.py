"""Opens tinygrad's CPU device with no compiler. Pickles hold this text, so it imports nothing of ours."""

import contextlib
import os
import shutil
from types import SimpleNamespace


def open_cpu(*, is_probed: bool = False) -> None:
    """tinygrad 0.14 compiles helpers as the device opens, although only HCQ2 runs them, and this leaves them out.

    Another tinygrad might run them and crash. So unless a build has tried this one, only a lack of clang leads here.
    """
    if os.environ.get("HCQ2", "0") != "0" or (not is_probed and shutil.which(os.environ.get("CC", "clang"))):
        return
    with contextlib.suppress(Exception):
        from tinygrad import Device
        from tinygrad.runtime import ops_cpu

        if hasattr(ops_cpu, "worker_prog") and hasattr(ops_cpu, "HCQ2Compiled"):
            never_run = SimpleNamespace(lib=bytes(4), name="", signature=(), target=SimpleNamespace(renderer=""))
            compile_helper = ops_cpu.do_to_program
            ops_cpu.do_to_program = lambda *_: SimpleNamespace(to_elf=lambda: never_run)
            try:
                Device["CPU"]
            finally:
                ops_cpu.do_to_program = compile_helper
