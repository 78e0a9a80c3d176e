"""Opens tinygrad's CPU device with no compiler. Pickles carry this text, so it imports nothing of ours."""

import os
from types import SimpleNamespace

from tinygrad import Device
from tinygrad.runtime import ops_cpu


def open_cpu() -> None:
    # The device compiles helpers as it opens, although only HCQ2 ever runs them.
    if os.environ.get("HCQ2", "0") != "0" or not hasattr(ops_cpu, "worker_prog"):
        return
    never_run = SimpleNamespace(lib=bytes(4), name="", signature=(), target=SimpleNamespace(renderer=""))
    compile_helper = ops_cpu.do_to_program
    ops_cpu.do_to_program = lambda *_: SimpleNamespace(to_elf=lambda: never_run)
    try:
        Device["CPU"]
    finally:
        ops_cpu.do_to_program = compile_helper
