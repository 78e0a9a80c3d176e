"""What the kernel writers share: operands, vector loads and stores, and the cut into tasks."""

from dataclasses import dataclass, field

from .clang import source_of
from .views import View

C_TYPES = {
    "float32": "float",
    "float16": "_Float16",
    "bool": "uint8",
    "uint8": "uint8",
    "int8": "int8",
    "int32": "int",
    "int64": "long",
}
MAX_OPERANDS = 32
_WORK_PER_TASK = 200_000  # in multiply-adds: some microseconds, far above the cost of handing a task out
_MAX_TASKS = 24
_PRELUDE = source_of("prelude.h")


@dataclass(frozen=True)
class Step:
    name: str
    source: str
    operands: tuple[View, ...]  # the first is written
    tasks: int
    flops: int


@dataclass
class Kernel:
    """One C function, `kernel(operands, task)`, under construction."""

    lanes: int
    operands: list[View] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def pointer(self, view: View) -> str:
        self.operands.append(view)
        return f"p{len(self.operands) - 1}"

    def add(self, *lines: str) -> None:
        self.lines += lines

    def load(self, view: View, address: str, stride: int, *, widen: bool = True) -> str:
        element = C_TYPES[view.dtype.name]
        if stride == 0:
            value = f"((VECTOR({element}))*({address}))"
        else:
            value = (
                f"LOAD({element}, {address})"
                if stride == 1 or self.lanes == 1
                else f"GATHER({element}, {address}, {stride})"
            )
        return f"WIDEN({value})" if widen and element != "float" else value

    def store(self, view: View, address: str, stride: int, value: str) -> str:
        element = C_TYPES[view.dtype.name]
        if stride == 1 or self.lanes == 1:
            return f"STORE({element}, {address}, {value});"
        return f"SCATTER({element}, {address}, {stride}, {value});"

    def loop_over_tasks(self, index: str, count: int, work: int) -> int:
        """Opens a loop over this task's share of `count` items. The cut depends on shapes alone, never on threads."""
        tasks = max(1, min(count, _MAX_TASKS, work // _WORK_PER_TASK))
        tasks -= tasks % 2 if tasks > 1 else 0
        self.add(
            f"for (long {index} = task * {count} / {tasks}, end = (task + 1) * {count} / {tasks}; {index} < end; "
            f"{index}++) {{"
        )
        return tasks

    def finish(self, name: str, tasks: int, flops: int) -> Step:
        """Closes every open block."""
        pointers = [
            f"{'const ' if index else ''}{C_TYPES[view.dtype.name]} *restrict p{index} = (void *)operands[{index}];"
            for index, view in enumerate(self.operands)
        ]
        body = "\n".join(["void kernel(char **operands, long task) {", *pointers, *self.lines])
        closing = "}" * (body.count("{") - body.count("}"))
        return Step(
            name, f"#define LANES {self.lanes}\n{_PRELUDE}\n{body}\n{closing}\n", tuple(self.operands), tasks, flops
        )


def lanes_for(count: int, widest: int) -> int:
    """A vector never reaches past `count` elements; the last one steps back to overlap the one before."""
    return min(widest, 1 << count.bit_length() - 1)


def ceiling(count: int, each: int) -> int:
    return -(-count // each)


def label(kind: str, *sizes: int) -> str:
    return "_".join([kind, *map(str, sizes)])
