"""The graph after each pass and each kernel's source, as files."""

import onnx.parser
import pytest

from scons_tinygrad.backends import cpu, gpu
from scons_tinygrad.backends.cpu.clang import Machine
from scons_tinygrad.backends.gpu.gpu import Gpu
from scons_tinygrad.compiler import dumping, interface, pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.passes.fuse import fuse
from scons_tinygrad.formats.precision import Halves
from support import graphs, quantised
from support.operator_cases import FAMILIES, Cases

MACHINE = Machine("x86_64", ("avx",))
COMMON = ["imported", "set_boundary", "widen_halves", "keep_encoded", "precompute_iterations", "merge_repeats"]
COMMON += ["skip_unread_rows", "keep_levels", "fold_scales", "split_long_products"]


@pytest.fixture(autouse=True)
def _stop_afterwards(monkeypatch):
    monkeypatch.setattr(dumping, "_folder", None)


def compiled(model, back_end=cpu, target=MACHINE):
    imported = onnx_model.load(model, None, {})
    graph = pipeline.optimised(imported.graph, Halves.NOWHERE)
    program = back_end.compile_graph(graph, interface.of_model(imported, {}, "CPU"), target)
    dumping.kernels(program)
    return program


def test_a_graph_as_text():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
        g (float[2, 3] x) => (float[2, 2] y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}, float[2] b = {0.5, 2}> {
            [product] p = MatMul(x, w)   [bias] s = Add(p, b)   [swap] y = Transpose(s)
        }""")
    assert dumping.text_of(fuse(onnx_model.load(model, None, {}).graph)).splitlines() == [
        "%0: float32[2, 3] = input 'x'",
        "%1: float32[2, 2] = Fused  # product, bias",
        "    t0 = MatMul(%0, <float32[3, 2]>)",
        "    t1 = add(t0, <float32[2] 0.5 2.0>)",
        "%2: float32[2, 2] = Transpose(%1, axes=(1, 0))  # swap",
        "output 'y' = %2",
    ]


@pytest.mark.parametrize(
    ("back_end", "target", "own"),
    [
        (cpu, MACHINE, ["find_attention", "sink_views", "allow_winograd"]),
        (gpu, Gpu(87, 8), ["dissolve_pads", "find_attention", "split_rotations", "sink_views"]),
    ],
)
def test_every_pass_and_kernel_has_a_file_in_order(tmp_path, back_end, target, own):
    dumping.start(folder := tmp_path / "new" / "dump")
    launches = compiled(graphs.small_vision(), back_end, target).kernels
    passes = [*COMMON, "spell_out_pictures", "skip_untaken", *own, "fuse"]
    assert sorted(path.name for path in folder.glob("*.txt")) == [f"{n:02}_{name}.txt" for n, name in enumerate(passes)]
    found = [(path.name, path.read_text()) for path in sorted(folder.glob("kernels/*"))]
    assert found == [(f"{n:03}_{launch.name}.c", launch.source) for n, launch in enumerate(launches)]


def test_nothing_is_printed_until_it_is_asked_for(monkeypatch):
    monkeypatch.delattr(dumping, "text_of")
    compiled(graphs.dense())


def test_loops_integers_and_detection_print_the_same_every_time(tmp_path):
    cases = Cases()
    for family in ("control_flow", "indices", "only_our_kernels"):
        FAMILIES[family](cases)
    dumping.start(tmp_path)
    compiled(cases.model())
    compiled(quantised.model(0, 1))
    text = "".join(path.read_text() for path in tmp_path.glob("*.txt"))
    assert "\n    %" in text and "= input 'iteration'" in text
    assert " at 0x" not in text
