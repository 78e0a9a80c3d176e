"""The text of sm_90's wgmma instructions, which name each of their registers. nvidia_staging.h uses these macros."""

import numpy as np


def staged_instruction(n: int, dtype: np.dtype) -> str:
    """Defines the product of two operands in shared memory, for 8 n columns."""
    first = 4 * n
    return _macro(
        f"MULTIPLY_STAGED_{n}(sums, left, right, adds)",
        n,
        f"%{first}, %{first + 1}, %{first + 2}" + ", 1, 1, 0, 0" * (dtype.itemsize > 1),
        '"l"(left), "l"(right), "n"((int)(adds))',
    )


def weighed_instruction(n: int) -> str:
    """Defines the product of a left operand in registers and a right one whose lines run across the depth."""
    first = 4 * n
    return _macro(
        f"MULTIPLY_WEIGHED_{n}(sums, left, right)",
        n,
        f"{_registers(range(first, first + 4))}, %{first + 4}, 1, 1, 1, 1",
        ", ".join([*(f'"r"((left)[{word}])' for word in range(4)), '"l"(right)']),
    )


def _registers(numbers: range) -> str:
    return "{" + ",".join(f"%{number}" for number in numbers) + "}"


def _macro(heading: str, n: int, operands: str, inputs: str) -> str:
    """After the operands come whether to add to the sums and, for floats, their signs and transpositions."""
    instruction = (
        f'"wgmma.mma_async.sync.aligned.m64n{8 * n}" STEP_DEPTH STEP_TYPES " {_registers(range(4 * n))}, {operands};"'
    )
    outputs = ", ".join(f"SUM_REGISTER((sums)[{j}][{e}])" for j in range(n) for e in range(4))
    return f"#define {heading} asm volatile({instruction} : {outputs} : {inputs})\n"
