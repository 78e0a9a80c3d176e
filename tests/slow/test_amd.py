"""Our GPU kernels on AMD: checked on the host as every cross-build is, and on tinygrad's emulator."""

import contextlib
import json

import numpy as np
import pytest
from tinygrad.renderer.amd import decode_inst
from tinygrad.runtime.support.elf import elf_loader

from scons_tinygrad import Error
from scons_tinygrad.backends.compiling import Workshop
from scons_tinygrad.backends.gpu import tiles
from scons_tinygrad.backends.gpu.compilers import Compilers
from scons_tinygrad.backends.gpu.gpu import Gpu
from scons_tinygrad.backends.gpu.kernel import PRELUDE_GOES_HERE
from scons_tinygrad.cache.kernels import KernelCache
from scons_tinygrad.host import toolchain
from support import devices, graphs, needs
from support.gpu_networks import HALF, Halves, attention, convolutions, rows, windows

GENERATIONS = ["gfx1100", "gfx1200"]
PROFILES = """
env["TINYGRAD_PROFILES"] = {
    "ours": {"base": "cross-amd", "optimize": True},
    "emulated": {"base": "usbgpu", "interface": "MOCKKFD", "hash_all_of_tinygrad": True},
}
"""
MODEL = PROFILES + "env.TinygradModel('m.onnx')\n"
RUN = """
    import numpy, scons_tinygrad
    from support import graphs, idle_lanes
    model = scons_tinygrad.load("m_tinygrad.pkl")
    for seed in range(2):
        inputs = graphs.inputs_for(model, seed)
        graphs.assert_close(model(inputs), graphs.reference("exact.onnx", inputs), {tolerance})
"""


def products(net):
    """With packed weights, and with a right operand that lies either way."""
    x = net.input((19, 40), dtype=net.dtype)
    net.output(net.conv(net.input((1, 3, 5, 6), dtype=net.dtype), 37, 3, 3, 3, pads=[1] * 4))
    net.output(net.op("MatMul", x, net.input((40, 5), dtype=net.dtype)))
    net.output(net.op("Gemm", x, net.input((21, 40), dtype=net.dtype), transB=1))


def declare(project, write, dtype=HALF):
    nets = {kind: Halves(kind) for kind in (dtype, np.float32)}
    for net in nets.values():
        write(net)
    return project.declare(MODEL, m=nets[dtype].model(), exact=nets[np.float32].model())


def is_ours(project):
    return project.manifest()["stats"]["c_kernels"] > 0


def record_tiles(project, generation, entries):
    artifacts = {"m_tinygrad.pkl": {f"AMD:{generation}": entries}}
    (project / "tuning.json").write_text(json.dumps({"format": 1, "artifacts": artifacts}))


def compiled(generation, text):
    workshop = Workshop(KernelCache(None, ""), lambda _: contextlib.nullcontext(0), lambda *_: None)
    compilers = Compilers(toolchain.find_clang(None), Gpu(int(generation[3:5]), 16, is_amd=True), workshop)
    source = f"#define THREADS 32\n{PRELUDE_GOES_HERE}float elsewhere(float);\nKERNEL(odd, float *out) {{ {text} }}"
    return compilers.for_amd(generation, [source])[source]


def run_on_the_emulator(project, generation, tolerance):
    building, env = devices.amd_emulator(project, generation)
    project.scons(f"profile=ours:{generation}", env=building)
    assert is_ours(project)
    devices.run(project, RUN.format(tolerance=tolerance), env=env)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_profile_can_ask_for_our_kernels(project, generation):
    needs.llvm_for_amd()
    declare(project, products).scons(f"profile=ours:{generation}")
    verification = project.manifest()["verification"]
    assert is_ours(project) and verification["checked_on_host"] and not verification["unchecked"]
    assert max(verification["errors"].values()) < 2e-3


def test_who_keeps_the_kernels_of_tinygrad(project):
    needs.llvm_for_amd()
    declare(project, lambda net: net.output(net.op("Relu", net.input((4,), dtype=net.dtype))))
    record_tiles(project, "gfx1200", {"model_0123456789abcdef": {"optimize": True}})
    for profile, env in (("cross-amd", {}), ("ours", {"TINYGRAD_OPTIMIZE": 0}), ("ours:gfx942", {})):
        output = project.scons(f"profile=null:{profile}", env=env).output
        assert json.loads((project / "m_tinygrad.pkl.report.json").read_text())["c_kernels"] == 0
        assert ("has changed since it was tuned" in output) == (profile == "cross-amd")
    record_tiles(project, "gfx1200", {"model_0123456789abcdef": {"optimize": "no"}})
    assert "not a valid tuning record (optimize 'no')" in project.refusal("profile=cross-amd")


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        ("out[0] = elsewhere(out[1]);", "a library's function"),
        ("static const float table[] = {3, 1, 4, 1, 5}; out[0] = table[(int)out[1]];", "a table"),
        ("out[0] = *(const float *)__builtin_amdgcn_queue_ptr();", "more at its launch"),
    ],
)
def test_a_kernel_that_tinygrad_would_launch_wrongly_is_refused(text, lacking):
    with pytest.raises(Error, match=f"needs {lacking}"):
        compiled("gfx1200", text)


@pytest.mark.parametrize(("generation", "instructions"), [("gfx1100", "rdna3"), ("gfx1200", "rdna4")])
def test_all_lanes_take_a_matrix_step_whose_sums_only_some_store(generation, instructions):
    """The check on the host cannot see where clang puts an instruction."""
    text = """
        Sums sums[1][2] = {};
        Fragment left[2], right[2];
        EACH(i, 2) left[i] = LOAD_FRAGMENT(out + 16 * LANE + 4 * i);
        EACH(i, 2) right[i] = LOAD_FRAGMENT(out + 16 * LANE + 8 + 4 * i);
        MATRIX_STEP(1, 2, sums, left, right);
        if (LANE < 3) STORE(f32, 8, out + 8 * LANE, sums[0][lane / 4][lane % 4]);
    """
    code = next(section.content for section in elf_loader(compiled(generation, text))[1] if section.name == ".text")
    before_the_branch = []
    while "exec" not in repr(instruction := decode_inst(code, instructions)).partition("(")[0]:
        before_the_branch.append(repr(instruction))
        code = code[instruction.size() :]
    assert any("wmma" in line for line in before_the_branch)


@needs.tinygrad_checkout
@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("write", [products, convolutions, windows, attention, rows])
def test_halves_on_the_emulator(project, write, generation):
    run_on_the_emulator(declare(project, write), generation, 4e-3)


@needs.tinygrad_checkout
@pytest.mark.parametrize("generation", GENERATIONS)
def test_float32_on_the_emulator(project, generation):
    run_on_the_emulator(declare(project, products, np.float32), generation, 2e-6)


@needs.tinygrad_checkout
@pytest.mark.parametrize("generation", GENERATIONS)
def test_each_shape_of_a_warps_tile_on_the_emulator(project, generation):
    """Each product has another depth, and so an entry of its own in the tuning record."""
    gpu, random, record = Gpu(int(generation[3:5]), 16, is_amd=True), np.random.default_rng(0), {}
    shapes = [(m, n) for m in (1, 2, 4) for n in (2, 4, 8) if m * n <= 16]
    depths = range(72, 72 + 8 * len(shapes), 8)
    for depth, shape in zip(depths, shapes):
        found = tiles.candidates(tiles.Problem(1, 70, 43, depth, gpu.unit_for(np.dtype(HALF)), 4, 4), gpu)
        tile = random.choice([tile for tile in found if (tile.m, tile.n) == shape])
        record[f"matmul_70_43_{depth}"] = {"tile": tile.tolist()}

    def write(net):
        for depth in depths:
            net.output(net.op("MatMul", net.input((70, depth), dtype=net.dtype), net.w(depth, 43)))

    record_tiles(declare(project, write), generation, record)
    run_on_the_emulator(project, generation, 2e-3)
    assert {kernel["name"] for kernel in project.manifest()["kernels"]} == set(record)


@needs.tinygrad_checkout
@pytest.mark.parametrize("generation", GENERATIONS)
def test_state_and_warps_on_the_emulator(project, generation):
    building, env = devices.amd_emulator(project, generation)
    warp = "env.DrivingWarp('w.pkl', camera=(32, 16), size=(8, 4), frame_skip=1)"
    project.declare(MODEL + warp, m=graphs.with_state()).scons(f"profile=ours:{generation}", env=building)
    assert is_ours(project) and project.command("verify", "w.pkl", env=env).count("ok  ") == 1
    devices.assert_state_stays(project, "from support import idle_lanes\n", env)


@needs.tinygrad_checkout
@pytest.mark.parametrize("winner", ["ours", "tinygrad"])
def test_tuning_records_the_winner_and_later_builds_follow(project, winner):
    """The emulator's clock says nothing of a GPU's, so one side's kernels are given a second more."""
    building, env = devices.amd_emulator(project, "gfx1100")
    hook = f"""
        import sys
        if "scons_tinygrad.worker" in sys.orig_argv:
            sys.path.append({str(devices.TESTS)!r})
            from scons_tinygrad.adapter.launches import Launch
            from support import idle_lanes
            measured = Launch.seconds
            is_slow = lambda launch: launch.name.startswith("matmul") != {winner == "ours"}
            Launch.seconds = lambda launch: measured(launch) + is_slow(launch)
    """
    declare(project, lambda net: net.output(net.op("MatMul", net.input((2, 4), dtype=net.dtype), net.w(4, 2))))
    tuned = project.scons("profile=emulated", env=building | project.hook(hook) | {"TINYGRAD_TUNE": 1})
    entries = json.loads((project / "tuning.json").read_text())["artifacts"]["m_tinygrad.pkl"]["AMD:gfx1100"]
    assert [entry["optimize"] for entry in entries.values() if "optimize" in entry] == [winner == "ours"]
    assert len(entries.pop("matmul_2_2_4")["tile"]) == 4 and any("beam" in entry for entry in entries.values())
    assert "our kernels take" in tuned.output and is_ours(project) == (winner == "ours")
    crossed = project.scons("profile=cross-amd:gfx1100", env=building)
    assert is_ours(project) == (winner == "ours") and "Tune it again" not in crossed.output + tuned.output
    devices.run(project, RUN.format(tolerance=2e-3), env=env)
    project.scons("profile=cross-amd:gfx1100", env=building | {"TINYGRAD_OPTIMIZE": 0})
    assert not is_ours(project)
