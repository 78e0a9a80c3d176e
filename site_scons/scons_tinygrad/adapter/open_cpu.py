"""Opens tinygrad's CPU device with no compiler. Pickles hold this text, so it imports nothing of ours."""

import contextlib
import os
from types import SimpleNamespace


def open_cpu() -> None:
    """tinygrad 0.14 compiles helpers as the device opens, although only HCQ2 runs them. Others are left alone."""
    with contextlib.suppress(Exception):
        from tinygrad import Device
        from tinygrad.runtime import ops_cpu

        if os.environ.get("HCQ2", "0") != "0" or not hasattr(ops_cpu.CPUDevice, "func_table"):
            return
        never_run = SimpleNamespace(lib=bytes(4), name="", signature=(), target=SimpleNamespace(renderer=""))
        compile_helper = ops_cpu.do_to_program
        ops_cpu.do_to_program = lambda *_: SimpleNamespace(to_elf=lambda: never_run)
        try:
            Device["CPU"]
        finally:
            ops_cpu.do_to_program = compile_helper
