"""The C runtime of CPU artifacts, and the places in their code and tables that its Python callers must know."""

from pathlib import Path

import numpy as np

VERSION = 1  # of this layout, as a manifest's `runtime`
# An artifact's code is pickle_entry, then share_tasks, then the kernels' offsets, then the kernels. arm64 code finds
# its constants by page, so the whole must start on one.
PAGE = 4096
SHARE_TASKS_AT, KERNEL_OFFSETS_AT = PAGE, 2 * PAGE
# In words, as program.h and share_tasks.c declare them.
TABLE_HEADER_WORDS, LAUNCH_WORDS, RUN_WORDS = 3, 5, 288
MAX_OPERANDS = 32
_WORTH_WAKING_A_THREAD = 24  # tasks that others could take
KERNEL_NAME = "program"  # in a pickle
TASK_COUNT, LAUNCH_COUNT = 1, 2  # places in a Table
LOOP, TASKS, FIRST_OPERAND = 1, 2, 3  # in a Launch
HELPERS = 5  # in a Run
FIRST_LAUNCH, END_LAUNCH, BUFFERS = 1, 2, 4  # in a Call


def useful_threads(tasks: list[int]) -> int:
    """`tasks` counts each kernel's."""
    return max(tasks) if sum(tasks) - len(tasks) >= _WORTH_WAKING_A_THREAD else 1


def launches_in(table: np.ndarray) -> np.ndarray:
    return table[TABLE_HEADER_WORDS:][: table[LAUNCH_COUNT] * LAUNCH_WORDS].reshape(-1, LAUNCH_WORDS)


def operands_in(table: np.ndarray) -> np.ndarray:
    return table[TABLE_HEADER_WORDS + table[LAUNCH_COUNT] * LAUNCH_WORDS :].reshape(-1, 2)


def source_of(name: str) -> str:
    """With its header in place, as the compiler reads one text."""
    header, text = (Path(__file__).with_name(file).read_text(encoding="utf-8") for file in ("program.h", name))
    return text.replace('#include "program.h"\n', header)
