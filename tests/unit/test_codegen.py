"""A kernel's expressions and statements, and the C that they print as."""

import numpy as np
import pytest

from scons_tinygrad.backends.gpu.kernel import Kernel
from scons_tinygrad.compiler.codegen.builder import Builder
from scons_tinygrad.compiler.codegen.expr import Conditional, Name, all_of, any_of, cast, offset_terms, pointee, sum_of
from scons_tinygrad.compiler.codegen.statements import Barrier, Jump, MatrixStep, Shuffle, printed

a, b, c = map(Name, "abc")


@pytest.mark.parametrize(
    ("expr", "text"),
    [
        ((a + b) * c - (a - b), "(a + b) * c - (a - b)"),
        (a + (b + c), "a + (b + c)"),
        (a * (b // c) % 4, "a * (b / c) % 4"),
        (0 + a * 1 + 0, "a * 1"),
        (3 - a, "3 - a"),
        (cast("long", a + b) * pointee(c + 1), "(long)(a + b) * *(c + 1)"),
        ((a + 1)[b][c - 1], "(a + 1)[b][c - 1]"),
        (a + Conditional(b < 2, c, 0), "a + (b < 2 ? c : 0)"),
        (all_of(any_of(a, b), (c & 1).equals(0)), "(a || b) && (c & 1) == 0"),
    ],
)
def test_an_expression_prints_with_the_parentheses_that_keep_its_order(expr, text):
    assert str(expr) == text


def test_python_cannot_branch_on_what_only_the_kernel_knows():
    with pytest.raises(TypeError, match="a < 3"):
        bool(a < 3)


@pytest.mark.parametrize("strides", [(12, 4, 1), (1, 2, 6), (0, 4, 1), (4, 0, -1), (0, 0, 0)])
def test_the_offset_of_a_flat_index(strides):
    shape = 2, 3, 4
    text = str(sum_of(*offset_terms(a, shape, strides)))
    python = text.replace("(long)", "").replace("(unsigned)", "").replace("/", "//")
    assert [eval(python, {"a": flat}) for flat in range(24)] == [np.dot(at, strides) for at in np.ndindex(shape)]


def test_statements_nest_as_the_writer_does():
    kernel = Builder("long")
    with kernel.loop("i", start=a, stop=b + 1, step=2, unroll=4) as i:
        kernel.jump_if(i.equals(c), Jump.CONTINUE)
        sums = kernel.array("f32", "sums", 2, 3)
        with kernel.each("j", 3) as j:
            kernel.update(sums[0][j], "+=", kernel.let("at", i * 3 + j))
    kernel.call("done", a)
    assert printed(kernel.body, "").splitlines() == [
        "#pragma unroll 4",
        "for (long i = a; i < b + 1; i += 2) {",
        "    if (i == c) {",
        "        continue;",
        "    }",
        "    f32 sums[2][3];",
        "    EACH(j, 3) {",
        "        long at = i * 3 + j;",
        "        sums[0][j] += at;",
        "    }",
        "}",
        "done(a);",
    ]


@pytest.mark.parametrize("statement", [None, Barrier(), Shuffle("other", a, 1), MatrixStep(1, 2, a, b, c)])
def test_a_gpus_threads_cooperate_only_if_a_statement_makes_them(statement):
    kernel = Kernel(32)
    with kernel.loop("i", 4), kernel.when(a):
        kernel.call("NO_BARRIER")
        if statement is not None:
            kernel.add(statement)
    assert f"#define COOPERATES {int(statement is not None)}\n" in kernel.finish("k", 1, 0).source
