"""Models beside threads and forks, and state beside the host."""

import sys
import textwrap

import pytest

from support import devices, graphs, needs

pytestmark = pytest.mark.xdist_group("sharing")
CPU_MODELS = """
env.TinygradModel('m.onnx')
env.TinygradModel('plain.pkl', 'm.onnx', TINYGRAD_OPTIMIZE=0)
env.TinygradModel('vision.onnx')
"""
PRELUDE = """
import faulthandler, os, signal, sys, threading, traceback, warnings
import numpy as np, scons_tinygrad
from support import graphs
faulthandler.dump_traceback_later(200, exit=True)
warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads

def in_child(function):
    if child := os.fork():
        return lambda: os.waitpid(child, 0)[1] == 0 or sys.exit("the child failed")
    signal.alarm(100)
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)

def in_threads(*functions):
    barrier = threading.Barrier(len(functions))
    threads = [threading.Thread(target=lambda f=f: (barrier.wait(), f())) for f in functions]
    for thread in threads:
        thread.start()
    return lambda: [thread.join() for thread in threads]
"""


def run(project, code, *arguments, prelude="", **options):
    """An exception in any thread or child prints a traceback, which fails the test."""
    return devices.run(project, PRELUDE + prelude + textwrap.dedent(code), *arguments, **options)


@pytest.fixture(scope="module")
def built(module_project):
    module_project.declare(CPU_MODELS, m=graphs.with_state(side=96), vision=graphs.small_vision()).scons("-j2")
    return module_project


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's list of threads")
@pytest.mark.parametrize("artifact", ["m_tinygrad.pkl", "plain.pkl"])
def test_parent_and_child_are_both_right_after_a_fork(built, artifact):
    code = """
        model = scons_tinygrad.load(sys.argv[1], threads=2)
        frames = [graphs.inputs_for(model, seed)["x_img"] for seed in range(41)]
        expected = {start: graphs.steps_with_state("m.onnx", frames[:1] + frames[start::2]) for start in (1, 2)}
        model(x_img=frames[0])
        there, here = os.pipe(), os.pipe()

        def go_on(start, mine, theirs):
            before = len(os.listdir("/proc/self/task"))
            for frame, wanted in zip(frames[start::2], expected[start][1:]):
                results = model.tensors(x_img=frame)
                os.write(theirs[1], b"x")  # both have run before either reads
                os.read(mine[0], 1)
                graphs.assert_close({name: tensor.numpy() for name, tensor in results.items()}, wanted)
            os.write(1, b"%d %d\\n" % (start, len(os.listdir("/proc/self/task")) - before))  # whole, as both write

        wait = in_child(lambda: go_on(1, there, here))
        os.close(here[1])
        go_on(2, here, there)
        wait()
    """
    new_in_the_child = int(artifact != "plain.pkl")
    assert sorted(run(built, code, artifact).splitlines()) == [f"1 {new_in_the_child}", "2 0"]


def test_new_tensors_and_loads_after_a_fork_share_no_memory(built):
    """tinygrad hands out freed buffers again, and the two processes would be given the same ones."""
    code = """
        from tinygrad import Tensor
        inputs = graphs.inputs_for(scons_tinygrad.load("vision_tinygrad.pkl"))
        Tensor(inputs["img"], device="CPU").realize()
        done, go = os.pipe(), os.pipe()

        def prepared(image):
            model, tensor = scons_tinygrad.load("vision_tinygrad.pkl"), Tensor(image, device="CPU").realize()
            return model, tensor, model.tensors(inputs | {"img": tensor})

        wait = in_child(lambda: (os.read(go[0], 1), prepared(255 - inputs["img"])))
        model, tensor, results = prepared(inputs["img"])
        os.write(go[1], b"x")
        wait()
        expected = graphs.reference("vision.onnx", inputs)
        graphs.assert_close({name: result.numpy() for name, result in results.items()}, expected)
        graphs.assert_close(model(inputs | {"img": tensor}), expected)
    """
    assert run(built, code) == ""


@pytest.mark.parametrize("artifact", ["m_tinygrad.pkl", "plain.pkl"])
def test_a_fork_while_other_threads_call_and_load(built, artifact):
    code = """
        model, stop = scons_tinygrad.load(sys.argv[1]), threading.Event()
        frame = graphs.inputs_for(model)["x_img"]

        def repeat(function):
            return lambda: [function() and None for _ in iter(stop.is_set, True)]

        def check():
            for each in (model, scons_tinygrad.load(sys.argv[1])):
                before = each(x_img=frame)
                state = {"a": before["next_a"], "b": before["next_b"]}
                graphs.assert_close(each(x_img=frame), graphs.reference("m.onnx", {"x_img": frame, **state}))

        join = in_threads(repeat(lambda: model(x_img=frame)), repeat(lambda: scons_tinygrad.load(sys.argv[1])))
        try:
            for _ in range(8):
                in_child(check)()
        finally:
            stop.set()
            join()
    """
    assert run(built, code, artifact) == ""


@pytest.mark.parametrize("artifact", ["m_tinygrad.pkl", "m.thneed"])
def test_a_gpu_model_is_refused_in_a_forked_child(project, artifact):
    needs.opencl()
    builder = "Thneed" if artifact == "m.thneed" else "TinygradModel"
    project.declare(f"env.{builder}('m.onnx')", m=graphs.with_state()).scons("profile=opencl")
    code = """
        in_child(lambda: graphs.assert_follows_state(scons_tinygrad.load(sys.argv[1]), "m.onnx"))()
        model = scons_tinygrad.load(sys.argv[1])

        def attempts():
            inputs = graphs.inputs_for(model)
            for attempt in (lambda: model(inputs), model.reset, lambda: scons_tinygrad.load(sys.argv[1])):
                try:
                    attempt()
                except scons_tinygrad.Error as error:
                    print(error)

        in_child(attempts)()
        graphs.assert_follows_state(model, "m.onnx")
    """
    refusal = f"{artifact}: this process was forked after its parent opened the CL device"
    assert run(project, code, artifact).count(refusal) == 3


@pytest.mark.parametrize(("version", "survives"), [("0.12.0", False), ("0.12.0", True), ("0.13.0", True)])
def test_a_fork_with_an_older_tinygrad(project, version, survives):
    """Their CPU runs kernels on a thread. Our own kernels do without it."""
    root = needs.test_tool(f"tinygrad-{version}")
    project.declare("env.TinygradModel('m.onnx')", m=graphs.with_state())
    project.scons(env={"TINYGRAD_ROOT": root, "TINYGRAD_OPTIMIZE": int(survives)})
    code = """
        model = scons_tinygrad.load("m_tinygrad.pkl")

        def attempt():
            try:
                graphs.assert_follows_state(model, "m.onnx")
                print("right", flush=True)
            except scons_tinygrad.Error as error:
                print(error)

        wait = in_child(attempt)
        attempt()
        wait()
    """
    output = run(project, code, env={"PYTHONPATH": root})
    assert (output.count("right"), output.count("does not survive a fork")) == ((2, 0) if survives else (1, 1))


def test_threads_load_at_once(built):
    """The second starts just as the first has begun to open the device."""
    code = """
        from tinygrad.runtime import ops_cpu
        construct, opening, opened = ops_cpu.CPUDevice.__init__, threading.Event(), []

        def slowly(*arguments):
            opened.append(1)
            opening.set()
            threading.Event().wait(0.5 * len(opened))
            construct(*arguments)

        ops_cpu.CPUDevice.__init__ = slowly
        in_threads(
            lambda: graphs.assert_follows_state(scons_tinygrad.load("plain.pkl"), "m.onnx"),
            lambda: (opening.wait(), graphs.assert_matches(scons_tinygrad.load("vision_tinygrad.pkl"), "vision.onnx")),
        )()
        print(len(opened))
    """
    assert run(built, code, env={"PATH": ""}) == "1\n"


def test_loads_and_calls_while_another_thread_compiles_for_its_tensors(built):
    code = """
        from tinygrad import Tensor
        from tinygrad.runtime.support.compiler_cpu import ClangCompiler
        from scons_tinygrad.host import toolchain
        from pathlib import Path
        os.environ["CC"] = str(toolchain.clang_script(toolchain.find_clang(None), Path.cwd()))
        first = scons_tinygrad.load("plain.pkl")
        compile_, compiling, done = ClangCompiler.compile, threading.Event(), threading.Event()
        ClangCompiler.compile = lambda *arguments: (compiling.set(), done.wait(), compile_(*arguments))[-1]

        def ours():
            compiling.wait()
            try:
                for model in (first, scons_tinygrad.load("plain.pkl"), scons_tinygrad.load("m_tinygrad.pkl")):
                    graphs.assert_follows_state(model, "m.onnx")
            finally:
                done.set()

        in_threads(ours, lambda: print((Tensor([1, 2]) * 3).tolist()))()
    """
    assert run(built, code, env={"DEV": "CPU", "CACHELEVEL": 0}) == "[3, 6]\n"


@pytest.mark.parametrize("device", ["opencl", "qcom"])
def test_threads_load_and_call_on_one_gpu(project, device):
    profile, prelude = devices.stand_in(device)
    project.declare("env.TinygradModel('m.onnx')", m=graphs.with_state()).scons(f"profile={profile}")
    code = """
        sys.setswitchinterval(1e-5)

        def work():
            model = scons_tinygrad.load("m_tinygrad.pkl")
            for _ in range(3):
                graphs.assert_follows_state(model, "m.onnx", 1e-2)
            print("right\\n", end="")

        in_threads(work, work, work)()
    """
    assert run(project, code, prelude=prelude, env={"CACHEDB": project / "cache.db"}) == "right\n" * 3


@pytest.mark.parametrize("device", ["opencl", "qcom"])
def test_state_stays_on_the_device(project, device):
    profile, prelude = devices.stand_in(device)
    project.declare("env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", m=graphs.with_state()).scons(
        f"profile={profile}"
    )
    no_compiler = {"PATH": "", "CC": "/absent", "LLVM_PATH": "/absent"} if device == "qcom" else {}
    devices.assert_state_stays(project, "import sys; sys.modules['tinymesa'] = None\n" + prelude, no_compiler)


@needs.tinygrad_checkout
def test_state_stays_on_a_usb_gpu(project):
    """USB itself is not emulated, which would download firmware. The GPU is, with transfers off as they are there."""
    building, running = devices.amd_emulator(project, "gfx1200")
    project.declare("env.TinygradModel('m.onnx')", m=graphs.with_state()).scons("profile=cross-amd", env=building)
    prelude = "from tinygrad import Device; Device['AMD'].allocator.supports_transfer = False\n"
    devices.assert_state_stays(project, prelude, running)


def test_a_warps_queues_on_qcom(project):
    profile, prelude = devices.stand_in("qcom")
    project.declare("env.DrivingWarp('w.pkl', camera=(32, 16), size=(8, 4), layout='packed', frame_skip=2)")
    project.scons(f"profile={profile}")
    code = """
        from support import warps
        model, matrix = scons_tinygrad.load("w.pkl"), np.diag([3, 3, 1]).astype(np.float32)
        seen = [np.zeros((6, 2, 4))] * 2
        for seed in range(5):
            frame, planes = warps.frame(seed, (32, 16), 32, 32 * 16, 32 * 24)
            seen.append(warps.driving(planes, matrix, (8, 4)))
            pair = model(frame=frame, M=matrix, big_frame=frame, big_M=matrix)["big_pair"]
            print(np.array_equal(pair[0], np.concatenate([seen[-3], seen[-1]])))
    """
    assert run(project, code, prelude=prelude) == "True\n" * 5
