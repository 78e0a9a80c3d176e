"""C programs that link models' libraries, built by the project's own scons."""

import textwrap

from scons_tinygrad.host import toolchain

from . import needs

STRICT = "-Wall -Wextra -Werror -pedantic"
START = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define CHECK(truth) do { if (!(truth)) { printf("line %d fails: %s\\n", __LINE__, #truth); exit(1); } } while (0)
#define LOAD(file, array) CHECK(fread(array, sizeof array, 1, file) == 1)
#define SAVE(file, array) CHECK(fwrite(array, sizeof array, 1, file) == 1)
"""
ONE_STEP = """
    #include "m.h"
    static float x[M_X_SIZE], y[M_Y_SIZE];
    int main(int count, char **arguments) {
        m_model *model = m_open(count > 1 ? atoi(arguments[1]) : 0);
        if (!model) return puts(m_error()), 3;
        m_inputs inputs = {x};
        m_outputs outputs = {y};
        LOAD(fopen("x", "rb"), x);
        if (m_self_test(model)) return puts(m_error()), 4;
        CHECK(!m_run(model, &inputs, &outputs));
        SAVE(fopen("y", "wb"), y);
        m_close(model);
        return 0;
    }
"""


def for_arm64():
    """The settings that cross-compile a program, and the command that runs it, to be followed by a CPU."""
    zig = f"{toolchain.package_folder('ziglang') / 'zig'} cc -target aarch64-linux-gnu"
    variables = {"ZIG_GLOBAL_CACHE_DIR": str(needs.ROOT / "build/zig")}  # its first link takes 20 s
    settings = f"CC={zig!r}, LINKFLAGS='-rtlib=none', ENV={variables}"
    return settings, (needs.program("qemu-aarch64"), "-L", needs.test_tool("arm64") / "root", "-cpu")


def declare(project, libraries, code, *, file="main.c", settings="", **models):
    """`libraries` is an expression for a list of what ModelLibrary returned."""
    needs.program("gcc")
    (project / file).write_text(f"#define _GNU_SOURCE 1\n{START}{textwrap.dedent(code)}")
    body = f"""
        c = Environment(tools=["gcc", "g++", "gnulink"], CPPPATH=["."], CCFLAGS="{STRICT} -O1", CFLAGS="-std=c99")
        c.Append(LINKFLAGS="-pthread", RPATH=[Literal("\\\\$$ORIGIN")])
        c.Replace({settings})
        c.Program("main", ["{file}"] + [library for library, _ in {libraries}])
    """
    return project.declare(body, **models)


def run(project, *arguments, **options):
    return project.run(project / "main", *arguments, **options).output
