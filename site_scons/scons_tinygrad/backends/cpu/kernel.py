"""What the kernel writers share: operands, vector loads and stores, and the cut into tasks."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.plan.calls import KernelCall
from ...compiler.plan.views import View

_WORK_PER_TASK = 100_000  # in multiply-adds: some microseconds, far above the cost of handing a task out
_USUAL_TASKS, _MOST_TASKS = 24, 256
_PRELUDE = c_text.TYPES + Path(__file__).with_name("prelude.h").read_text(encoding="utf-8")


@dataclass
class Kernel:
    """One C function, `kernel(operands, task)`, under construction."""

    lanes: int
    operands: list[View] = field(default_factory=list)
    functions: c_text.Functions = field(default_factory=c_text.Functions)
    included: str = ""  # C that the kernel calls
    _read: dict[View, str] = field(default_factory=dict)
    _declarations: list[str] = field(default_factory=list)
    _lines: list[str] = field(default_factory=list)

    def pointer(self, view: View, *, written: bool = False) -> str:
        if not written and view in self._read:
            return self._read[view]
        place, element = len(self.operands), c_text.element_type(view.dtype)
        self.operands.append(view)
        if not written:
            self._read[view] = f"p{place}"
        self._declarations.append(
            f"{'const ' * (not written)}{element} *restrict p{place} = (void *)operands[{place}];"
        )
        return f"p{place}"

    def include(self, path: Path, **sizes: object) -> None:
        self.included += c_text.with_sizes(path, sizes)

    def add(self, *lines: str) -> None:
        self._lines += lines

    def load_as_stored(self, view: View, address: str, stride: int) -> str:
        element = c_text.element_type(view.dtype)
        if stride == 0:
            return f"((v{element})*({address}))"
        return (
            f"LOAD({element}, {address})"
            if stride == 1 or self.lanes == 1
            else f"GATHER({element}, {address}, {stride})"
        )

    def load(self, view: View, address: str, stride: int, dtype: np.dtype) -> str:
        return c_text.from_memory(self.load_as_stored(view, address, stride), view.dtype, dtype)

    def store(self, view: View, address: str, stride: int, stored: str) -> str:
        element = c_text.element_type(view.dtype)
        if stride == 1 or self.lanes == 1:
            return f"STORE({element}, {address}, {stored});"
        return f"SCATTER({element}, {address}, {stride}, {stored});"

    def loop_over_tasks(self, index: str, count: int, work: int) -> int:
        """Opens a loop over this task's share of `count` items. The cut depends on shapes alone, never on threads."""
        tasks = tasks_for(count, work)
        self.add(
            f"for (long {index} = task * {count} / {tasks}, end = (task + 1) * {count} / {tasks}; {index} < end; "
            f"{index}++) {{"
        )
        return tasks

    def finish(self, name: str, tasks: int, flops: int) -> KernelCall:
        """Closes every open block."""
        body = "\n".join(["void kernel(char **operands, long task) {", *self._declarations, *self._lines])
        closing = "}" * (body.count("{") - body.count("}"))
        source = f"#define LANES {self.lanes}\n{_PRELUDE}\n{self.included}{self.functions}\n\n{body}\n{closing}\n"
        return KernelCall(name, source, tuple(self.operands), tasks, flops)


def tasks_for(count: int, work: int) -> int:
    """Past a few for each of a robot's cores, a task must be larger to be worth handing out."""
    tasks = max(1, min(count, work // _WORK_PER_TASK, max(_USUAL_TASKS, work // (4 * _WORK_PER_TASK)), _MOST_TASKS))
    return tasks - tasks % 2 if 1 < tasks < count else tasks


def lanes_for(count: int, widest: int) -> int:
    """A vector never reaches past `count` elements; the last one steps back to overlap the one before."""
    return min(widest, 1 << count.bit_length() - 1)
