"""Ways to make a real build go wrong. Each returns the variables to run scons with."""

import shlex

from scons_tinygrad.host import toolchain

NO_ONNXRUNTIME = "import sys; sys.modules['onnxruntime'] = None\n"
NO_EVALUATOR = "import sys; sys.modules['onnx.reference'] = None\n"
IN_WORKER = "import sys\nif 'scons_tinygrad.worker' in sys.orig_argv:\n    "


def faulty_compiler(project, edit):
    script = project / "faulty-cc"
    script.write_text(f'#!/bin/sh\nsed {shlex.quote(edit)} | exec {shlex.join(toolchain.find_clang(None))} "$@"\n')
    script.chmod(0o755)
    return {"TINYGRAD_CC": script}


def miscompiled_as(project, mutant, also=""):
    """The compiler gets this model in place of the real one, which only the reference sees."""
    project.save("mutant", mutant)
    swap = (
        "import onnx; from scons_tinygrad.compiler.frontend import onnx_source; "
        f"onnx_source.parse = lambda _: onnx.load({str(project / 'mutant.onnx')!r})"
    )
    return project.hook(also + IN_WORKER + swap)
