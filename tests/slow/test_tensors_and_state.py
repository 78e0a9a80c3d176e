"""A Program's memory is shared with tinygrad's Tensors and with its own files, and its state outlasts a failure."""

import os

import numpy as np
import pytest

from scons_tinygrad import Error
from scons_tinygrad.formats import parts
from scons_tinygrad.host import toolchain
from scons_tinygrad.runtime import mapping
from support import devices, fake_cuda, graphs, needs
from support.project import Project, flip_byte

# Up to July 2026, tinygrad runs its CPU kernels on a thread. `keep_it_busy` delays the next one that is queued.
BUSY_TINYGRAD = """
import gc, pathlib, pickle, numpy as np, scons_tinygrad
from tinygrad import Tensor
square = Tensor(np.ones((700, 700), np.float32)).realize()
def keep_it_busy():
    return (square @ square).realize()
def full(number):
    return np.full((200, 200), number, np.float32)
def unpickled():
    return pickle.loads(pathlib.Path("m_tinygrad.pkl.data-0001-of-0001").read_bytes())
"""


@pytest.fixture(scope="module")
def negating(tmp_path_factory):
    graph = graphs.Graph()
    graph.output(graph.op("Neg", graph.input((200, 200), "x")), "y")
    project = Project(tmp_path_factory.mktemp("negating") / "robot")
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons()
    return project


def run_with_tinygrad(project, root, code):
    compiler = toolchain.clang_script(toolchain.find_clang(None), project.path)
    return devices.run(project, BUSY_TINYGRAD + code, env={"PYTHONPATH": root, "DEV": "CPU", "CC": compiler})


@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
@pytest.mark.parametrize("then", ["model.tensors(x=full(9))", "model(x=full(9))", "del model, y; gc.collect()"])
def test_queued_tensor_work_reads_the_results_that_it_was_given(negating, version, then):
    code = f"""
for number in range(3):
    model = scons_tinygrad.load("m_tinygrad.pkl")
    y = model.tensors(x=full(number))["y"]
    busy, later = keep_it_busy(), (y + 1).realize()
    {then}
    reusing_freed_memory = [np.full(size, 7, np.uint8) for size in range(300_000, 340_000, 1000)]
    np.testing.assert_array_equal(later.numpy(), full(1 - number))
"""
    run_with_tinygrad(negating, needs.test_tool(f"tinygrad-{version}"), code)


def test_a_half_is_delivered_after_the_kernel_that_first_fills_its_buffer(negating):
    code = """
from scons_tinygrad.runtime.program_jit import ProgramJit
jit = unpickled()
form = jit._form | {"call": "fills", "outputs": {"y": ((200, 200), "float16", "CPU")}, "shown": []}
variant = {"call_form": form, "inputs": jit._input_ports, "outputs": jit._ports}
filling = ProgramJit(jit._instance, 0, variant, jit._bridge, jit._lock, jit._device)
for number in range(3):
    target = ((square @ square).relu().contiguous()[:200, :200] + 1).cast("half").contiguous()
    filling(x=Tensor(full(number), device="NPY"), output_buffers={"y": target})
    np.testing.assert_array_equal(target.numpy(), full(-number))
"""
    run_with_tinygrad(negating, needs.test_tool("tinygrad-0.13.0"), code)


def test_a_write_to_a_slice_that_is_still_pending_reaches_the_kernels(negating):
    code = """
# This makes 0.12 keep such writes aside until the whole is realized, as tinygrad did from 9 to 26 February 2026.
pending, assign, realize = [], Tensor.assign, Tensor.realize
def assign_later(view, value):
    pending.append((view.uop.base, assign(view, value)))
    return view
def realize_with_pending(tensor, *others, **options):
    for entry in [entry for entry in pending if entry[0] is tensor.uop.base]:
        pending[:] = [other for other in pending if other is not entry]
        realize(entry[1])
    return realize(tensor, *others, **options)
Tensor.assign, Tensor.realize = assign_later, realize_with_pending

model, jit, expected = scons_tinygrad.load("m_tinygrad.pkl"), unpickled(), full(-1)
expected[:2] = -5
for call in (lambda x: model(x=x)["y"], lambda x: jit(x=x).numpy()):
    x = Tensor(full(1)).realize()
    x[:2].assign(Tensor(full(5)[:2]))
    np.testing.assert_array_equal(call(x), expected)
"""
    run_with_tinygrad(negating, needs.test_tool("tinygrad-0.12.0"), code)


def in_chunks(project, width):
    """Returns a chunk that holds only weights."""
    project.declare("env.TinygradModel('m.onnx', chunk_bytes=1 << 18)", m=graphs.dense(width=width)).scons()
    return project / project.manifest()["chunks"][-2]["name"]


def test_a_write_to_a_mapped_chunk_is_seen_even_if_it_keeps_the_date(project, monkeypatch):
    chunk = in_chunks(project, 150_000)
    model, status, hashed = project.load(), chunk.stat(), []
    hash_of = mapping._hash_of
    monkeypatch.setattr(mapping, "_hash_of", lambda descriptor: hashed.append(descriptor) or hash_of(descriptor))
    (project / project.manifest()["chunks"][0]["name"]).unlink()
    graphs.assert_matches(model, project / "m.onnx")
    assert not hashed
    flip_byte(chunk)
    os.utime(chunk, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` does, between two reproducible builds
    with pytest.raises(Error, match="was written to while the model was loaded"):
        model(graphs.inputs_for(model))


@pytest.mark.parametrize("width", [20_000, 150_000], ids=["read", "mapped"])
def test_a_chunk_that_is_written_to_just_after_it_was_hashed_is_refused(project, monkeypatch, width):
    unharmed, sha256_file = [in_chunks(project, width)], parts.sha256_file

    def hash_and_harm(path):
        digest = sha256_file(path)
        if path in unharmed:
            flip_byte(unharmed.pop())
        return digest

    monkeypatch.setattr(parts, "sha256_file", hash_and_harm)
    with pytest.raises(Error, match="damaged"):
        project.load()


def counting():
    """Its state is the sum of the inputs `x`, and a step fails if `i` is over 3."""
    graph = graphs.Graph()
    graph.output(graph.op("Add", graph.input((4,), "sum"), graph.input((4,), "x")), "next_sum")
    index = graph.op("Add", graph.input((1,), "i", np.int64), graph.constant(1, np.int64))
    graph.output(graph.op("Gather", graph.weights(5, 4), index), "row")
    return graph.model()


FAILS_WITH_GIVEN_STATE = """
import sys, numpy as np, pytest, scons_tinygrad
name, has_tensors = {!r}, {}
if not has_tensors:
    sys.modules["tinygrad"] = None
model, ones = scons_tinygrad.load(name), np.ones(4, np.float32)
unaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
unaligned[:] = 50
givens = [lambda results: ones * 100, lambda results: unaligned]
givens += [lambda results: results["row"].reshape(4)] * has_tensors
for steps, given in enumerate(givens):
    call = model.tensors if steps == 2 else model
    results = call(x=ones, i=[0])
    with pytest.raises(scons_tinygrad.Error, match="index beyond"):
        model(x=ones, i=[9], sum=given(results))
    if not has_tensors:
        with pytest.raises(scons_tinygrad.Error, match="Tensors"):
            model.tensors(x=ones, i=[0])
    np.testing.assert_array_equal(model(x=ones * 0, i=[0])["next_sum"], ones * (steps + 1))
"""


@pytest.mark.parametrize(
    ("declared", "name", "has_tensors"),
    [
        ("TinygradModel('m.onnx')", "m_tinygrad.pkl", False),
        ("TinygradModel('m.onnx')", "m_tinygrad.pkl", True),
        ("TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", "m_tinygrad.pkl", True),
        ("ModelLibrary('m.onnx', shared=True)", "libm.so", False),
    ],
)
def test_a_call_that_fails_leaves_the_state_even_if_it_gave_its_own(project, declared, name, has_tensors):
    project.declare(f"env.{declared}", m=counting()).scons()
    project.python(FAILS_WITH_GIVEN_STATE.format(name, has_tensors))


def test_a_call_that_fails_leaves_the_state_on_nvidia(project):
    project.declare("env.TinygradModel('m.onnx')", m=counting()).scons("profile=cuda", env=fake_cuda.variables())
    fake_cuda.run(project, FAILS_WITH_GIVEN_STATE.format("m_tinygrad.pkl", False))
