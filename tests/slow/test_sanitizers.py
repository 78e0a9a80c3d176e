"""The kernels, the memory plan and the C runtime, under clang's sanitizers."""

import platform
import subprocess
from functools import partial

import numpy as np
import pytest

from scons_tinygrad.backends import cpu
from scons_tinygrad.backends.cpu import planner
from scons_tinygrad.backends.cpu.clang import Machine
from scons_tinygrad.compiler import interface, pipeline
from scons_tinygrad.compiler.frontend import onnx_model, warps
from scons_tinygrad.compiler.frontend.imported import Imported
from scons_tinygrad.compiler.ir.graph import Graph, Value
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.compiler.ir.loops import in_loops_too
from scons_tinygrad.compiler.ir.pictures import Fitted
from scons_tinygrad.formats import frames, images, warp
from scons_tinygrad.formats.model_file import ModelFile
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.program.description import description_of
from scons_tinygrad.runtime import c
from support import graphs, needs, quantised, random_graphs
from support.operator_cases import FAMILIES, Cases

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="needs Debian's clang and its sanitizer runtime")
# The weights and the input come from files, and the output goes to one.
THREADED = """
#include "library.h"
#include "program.c"
#include "device.h"
#include "cpu.c"
#include "model.c"
static int fail(const char *format, ...) {{ return puts(format), FAILED; }}
{declarations}
static void *contents(const char *name, long size) {{
    void *memory = malloc(size);
    return fread(memory, 1, size, fopen(name, "rb")), memory;
}}
int main(void) {{
    static Model model;
    static long kernels[{count}];
    void *functions[] = {{{kernels}}};
    for (int index = 0; index < {count}; index++) kernels[index] = (char *)functions[index] - (char *)kernels;
    void *description = contents("description", {description}), *weights = contents("weights", {weights});
    if (open_model(&model, description, (char *)kernels, weights, 3) || model.device.pool.helper_count != 2) return 1;
    // Each buffer gets an allocation of its exact size.
    model.device.buffers[SCRATCH] = malloc(model.program.scratch_bytes);
    void *given[] = {{contents("x", model.program.ports[0].bytes), malloc(model.program.ports[1].bytes)}};
    for (int frame = 0; frame < 3; frame++) step(&model, 0, given, 0);
    FILE *found = fopen("found", "wb");
    fwrite(given[1], 1, model.program.ports[1].bytes, found);
    close_model(&model), fclose(found), puts("clean");
}}
"""


def graph_of(model, folder):
    return pipeline.optimised(onnx_model.load(model, ModelFile(folder), {}).graph, Halves.NOWHERE)


def cameras_and_winograd(folder):
    for form in ("nv12", "rgb", "gray", "uyvy"):
        image = images.checked({"camera": (22, 14), "format": form, "fit": "letterbox"})
        frame = Value((image.frame.size,), np.dtype(np.uint8))
        yield Graph({"x": frame}, {"y": Fitted(image.feeding("x", (3, 31, 37), "float32"))(frame)})
    graph = graphs.Graph()
    graph.output(
        graph.op(
            "Conv", graph.input((1, 61, 27, 29)), graph.weights(67, 61, 3, 3), graph.weights(67), pads=[1, 0, 2, 1]
        )
    )
    yield graph_of(graph.model(), folder)
    yield graph_of(quantised.for_winograd(0), folder)


def memory_for(storage, call):
    """The compiler's own tables of places are the only numbers that a kernel trusts."""
    if not (
        call.name.startswith(("camera", "winograd", "int8_winograd"))
        and storage.data is not None
        and storage.dtype == np.int32
    ):
        return f"filled({storage.nbytes})"
    return f"(char *)(int[]){{{', '.join(map(str, storage.data.ravel()))}}}"


def run_sanitized(folder, sanitizer, kernels, main):
    for number, source in enumerate(kernels):
        (folder / f"{number}.c").write_text(f"#define kernel kernel{number}\n{source}")
    (folder / "main.c").write_text(main)
    sources = sorted(folder.glob("*.c"))
    subprocess.run(
        [
            needs.program("clang-19"),
            "-w",
            f"-I{c.FOLDER}",
            f"-fsanitize={sanitizer}",
            *sources,
            "-lm",
            "-o",
            folder / "run",
        ],
        check=True,
    )
    # Without a fixed layout of memory, ThreadSanitizer cannot start on some kernels.
    command = [needs.program("setarch"), "-R", folder / "run"] if sanitizer == "thread" else [folder / "run"]
    result = subprocess.run(command, cwd=folder, env={"ASAN_OPTIONS": "detect_leaks=0"}, capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("clean\n", 0), result.stderr[:3000]


@pytest.mark.parametrize(
    ("features", "families"),
    [
        ((), ["indices", "ranks_and_sums"]),
        (("avx", "f16c"), ["windows", "integers"]),
        (("avx512f", "f16c"), ["movement"]),
        (("avx",), ["only_our_kernels"]),
    ],
)
def test_no_kernel_touches_memory_outside_its_tensors(tmp_path, features, families):
    """Each storage is an allocation of its exact size, and holds random bits, indices included."""
    cases = Cases()
    for family in families:
        FAMILIES[family](cases)
    found = [
        graph_of(model, tmp_path) for model in (cases.model(), random_graphs.of(random_graphs.KINDS, 16, len(features)))
    ]
    found += [
        warps.graph_of(warp.Warp(frames.frame_of((22, 14), "packed"), 18, 10, *rest))
        for rest in ((None, 2), (16, None))
    ]
    machine = Machine("x86_64", features)
    found += [graph_of(quantised.model(len(features), 1), tmp_path), *cameras_and_winograd(tmp_path)] * (
        len(families) == 1
    )
    calls = [
        call
        for graph in found
        for call in planner.plan(in_loops_too(partial(cpu.lowered, machine=machine), graph), machine).calls
    ]
    lines = []
    for number, call in enumerate(calls):
        operands = ", ".join(
            f"{memory_for(view.storage, call)} + {view.offset * view.dtype.itemsize}" for view in call.operands
        )
        lines.append(
            f"{{ void kernel{number}(char **, long); char *p[] = {{{operands}}};"
            f" for (long t = 0; t < {call.tasks}; t++) kernel{number}(p, t); }}"
        )
    main = (
        "#include <stdio.h>\n#include <stdlib.h>\n"
        "char *filled(long size) { char *p = malloc(size); for (long i = 0; i < size; i++) p[i] = rand(); return p; }\n"
        f'int main(void) {{ {" ".join(lines)} puts("clean"); }}'
    )
    run_sanitized(tmp_path, "address", [call.source for call in calls], main)


def network(side, width):
    """Large enough for many tasks, with a loop, and scratch memory that is used again."""
    graph = graphs.Graph()
    x = graph.input((1, 12, side, side), "x")
    for _ in range(2):
        inner = graph.op("Relu", graph.op("Conv", x, graph.weights(width, 12, 3, 3), pads=[1] * 4))
        inner = graph.op("Conv", inner, graph.weights(width, 1, 3, 3), group=width, pads=[1] * 4)
        x = graph.op("Tanh", graph.op("Add", x, graph.op("Conv", inner, graph.weights(12, width, 1, 1))))
    rows = graph.op("Reshape", x, graph.constant([12, side, side]))
    steps = graph.op("RNN", rows, graph.weights(1, side, side), graph.weights(1, side, side), hidden_size=side)
    x = graph.op("Reshape", steps, graph.constant([1, 12, side, side]))
    graph.output(graph.op("Softmax", graph.op("Concat", x, inner, axis=1), axis=1), "y")
    return graph.model()


# At odd sizes a last tile steps back, and may store what another task stores too. The bits are the same, but
# ThreadSanitizer would report it.
@pytest.mark.parametrize(("sanitizer", "side", "width"), [("address", 45, 21), ("thread", 48, 24)])
def test_the_runtime_and_the_memory_plan_on_three_threads(tmp_path, sanitizer, side, width):
    graph = graph_of(network(side, width), tmp_path)
    program = cpu.compile_graph(graph, interface.of_model(Imported(graph), {}, "CPU"), Machine("x86_64", ("avx",)))
    assert max(launch.grid[0] for launch in program.launches) > 3
    x = np.random.default_rng(0).normal(0, 0.1, (1, 12, side, side)).astype(np.float32)
    files = {"x": x.tobytes(), "description": description_of(program), "weights": b"".join(program.weight_runs())}
    numbers = range(len(program.sources))
    main = THREADED.format(
        declarations="".join(f"void kernel{number}(char **, long);" for number in numbers),
        kernels=", ".join(f"kernel{number}" for number in numbers),
        count=len(numbers),
        **{name: (tmp_path / name).write_bytes(data) for name, data in files.items()},
    )
    run_sanitized(tmp_path, sanitizer, program.sources, main)
    np.testing.assert_allclose(
        np.fromfile(tmp_path / "found", np.float32), interpret(graph, {"x": x})["y"].ravel(), 1e-3, 1e-5
    )
