"""`OpenpilotModels`, against readers of each contract that use none of our package."""

import json
import pickle
import re
import shutil

import numpy as np
import onnx
import pytest

from models import supercombo
from scons_tinygrad import Error, profiles
from scons_tinygrad.formats import frames, manifest
from scons_tinygrad.formats.manifest import Interface, TensorSpec
from scons_tinygrad.host import machine
from scons_tinygrad.openpilot import roles
from scons_tinygrad.openpilot.contracts import CONTRACTS
from support import devices, graphs, needs, openpilot, warps


def names_in(folder):
    return {path.name for path in folder.iterdir() if not path.name.endswith((".onnx", ".pkl.json"))}


def test_the_sconscript_in_the_docs_for_february(project):
    """In a tree laid out like openpilot's, with its fatal warnings and its ENV without HOME."""
    folder = "selfdrive/modeld/models"
    for name, model in openpilot.models("2026-02", folder).items():
        project.save(name, model)
    text = re.search(r"```python\n(.*?)```", (needs.ROOT / "docs/openpilot.md").read_text(), re.DOTALL)[1]
    text = re.sub(r"cameras=.*\]", f"cameras=[{openpilot.CAMERA}]", text.replace("2026-09", "2026-02"))
    (project / "selfdrive/modeld/SConscript").write_text(text)
    project.copy_tinygrad()
    (project / "SConstruct").write_text(
        "import os, SCons.Warnings\nSCons.Warnings.warningAsException(True)\nDecider('MD5-timestamp')\n"
        "env = Environment(ENV={'PATH': os.environ['PATH']}, tools=['default'])\narch = 'x86_64'\n"
        "CacheDir('cache')\nExport('env', 'arch')\nSConscript('selfdrive/modeld/SConscript')\n"
    )
    assert len(project.scons("-j8", env={"HOME": None}).compiles) == 5
    assert not project.scons(env={"HOME": None}).compiles
    endings = ("_metadata.pkl", "_tinygrad.pkl.parts", "_tinygrad.pkl.data-0001-of-0001")
    models = {name + ending for name in ("driving_vision", "driving_policy", "dmonitoring_model") for ending in endings}
    assert names_in(project / folder) == models | {"warp_320x200_tinygrad.pkl", "dm_warp_320x200_tinygrad.pkl"}
    openpilot.assert_daemons_agree(project, "2026-02", folder=folder)

    (project / "selfdrive/modeld/SConscript").write_text(
        text.replace("contract=", "chunk_style='chunkmanifest', contract=")
    )
    result = project.scons(env={"HOME": None})
    assert not result.compiles and len(result.lines("split")) == 3
    assert (project / folder / "driving_policy_tinygrad.pkl.chunkmanifest").read_text() == "1"


# Like openpilot's SConstruct, this fails after building any node that is too large, though its own limit is 50 MiB.
LIMIT_ON_PRODUCTS = """
def check(target, source, env):
    return any(os.path.isfile(node.abspath) and os.path.getsize(node.abspath) > 300_000 for node in target)

def products(node):
    return [node] * node.has_builder() + [found for child in node.sources for found in products(child)]

AddPostAction(list({found for node in built for found in products(node)}), Action(check, None))
"""


def test_only_products_meet_the_limit_on_size_and_the_release(project):
    """openpilot's release script commits its whole tree with `git add -f .`."""
    openpilot.declare(project, "2026-07", "chunk_bytes=200_000")
    with (project / "SConstruct").open("a") as file:
        file.write(f"\nimport os{LIMIT_ON_PRODUCTS}")
    project.scons()
    model = onnx.load(project / "models/driving_supercombo.onnx")
    model.doc_string = "trained again"
    project.save("models/driving_supercombo", model)
    assert project.scons().compiles and not project.scons().compiles
    assert max(path.stat().st_size for path in (project / "build").rglob("*.pkl") if path.is_file()) > 300_000

    git = needs.program("git")
    project.run(git, "init", "--quiet")
    project.run(git, "add", "-f", ".")
    added = project.run(git, "ls-files").output.splitlines()
    assert {name for name in added if not name.startswith("models/")} == {".sconsign.dblite", "SConstruct"}
    assert not [name for name in added if name.startswith("models/.")]
    shutil.rmtree(project / "build")
    openpilot.assert_daemons_agree(project, "2026-07")


def test_july_with_a_big_model_on_another_device(project):
    needs.opencl()
    openpilot.declare(project, "2026-07", "big_profile='opencl', chunk_bytes=400_000")
    (project / "models/big_driving_supercombo.onnx").symlink_to("driving_supercombo.onnx")
    with (project / "SConstruct").open("a") as file:
        file.write("\nenv.TinygradBundle('all.tar', built); env.TinygradReport('report.html', built)")
    assert len(project.scons("-j2").compiles) == 5
    assert project.scons().output == "scons: `.' is up to date.\n"
    assert {name.partition(".chunk")[0] for name in names_in(project / "models")} == {
        *("driving_tinygrad.pkl", "big_driving_tinygrad.pkl", "dmonitoring_model_tinygrad.pkl"),
        *("dmonitoring_model_metadata.pkl", "dm_warp_320x200_tinygrad.pkl", "tg_input_devices.json"),
    }
    assert len(project.manifest("models/driving_tinygrad.pkl")["chunks"]) > 1
    for prefix in ("", "big_"):
        openpilot.assert_daemons_agree(project, "2026-07", prefix=prefix)

    steps, path = list(openpilot.clip(6)), "models/driving_tinygrad.pkl"
    model, warping, last, found = project.load(path), project.load(path, part="320x200"), np.zeros(512, np.float32), []
    for step, _ in steps:
        warped = warping(dict(zip(("frame", "big_frame", "tfm", "big_tfm"), (*step["frames"], *step["matrices"]))))
        packed = np.concatenate([step["desire"], step["traffic"][0], step["action"][0], last])
        found.append(model(warped, packed_npy_inputs=packed)["outputs"])
        last = found[-1][0, model.slices["hidden_state"]]
    expected = openpilot.expected(project / "models", "2026-07", steps)["driving"]
    graphs.assert_close({"outputs": np.array(found)}, {"outputs": expected}, 1e-2)
    with pytest.raises(Error, match=r"no warp '320x240'.*320x200"):
        project.load(path, part="320x240")
    assert project.command("verify", path, "--onnx", "models/driving_supercombo.onnx").startswith("ok")
    assert "queues/" in project.command("layers", path, "--onnx", "models/driving_supercombo.onnx")
    assert re.search(r"2026-07/driving\nwarp +320x200", project.command("inspect", path))
    assert "warped" in project.command("profile", path, "--part", "320x200", "--runs", 1)
    assert (project / "report.html").read_text().count("data:image/png") == 4

    project.command("install", "all.tar", "robot")
    assert names_in(project / "robot/current/models") == names_in(project / "models")
    assert project.command("verify", "robot/current/models").count("ok ") == 4
    project.scons("-c")
    assert not names_in(project / "models") and not (project / "build").exists()


@pytest.mark.parametrize("optimize", [1, 0])
def test_september(project, optimize):
    """Its features are halves, and stay so in the daemon's state."""
    openpilot.declare(project, "2026-09", f"TINYGRAD_OPTIMIZE={optimize}").scons("-j2")
    stems = ("driving", "dmonitoring_model", "driving_warp_320x200", "dm_warp_320x200")
    assert names_in(project / "models") == {f"{stem}_tinygrad.pkl" for stem in stems}
    openpilot.assert_daemons_agree(project, "2026-09")
    assert project.command("verify", "models").count("ok ") == 4
    step, planes = next(openpilot.clip(1))
    frames = step["frames"][:, : 384 * (224 + 112)]
    warped = project.load("models/driving_warp_320x200")(input_frame=frames, M_inv=step["matrices"])["warped"]
    assert np.array_equal(warped, [warps.driving(*view, (512, 256)) for view in zip(planes, step["matrices"])])


def test_july_cross_built_for_an_adreno_and_a_usb_gpu(project):
    needs.package("tinymesa"), needs.llvm_for_amd()
    openpilot.declare(project, "2026-07", "big_profile='cross-amd'")
    (project / "models/big_driving_supercombo.onnx").symlink_to("driving_supercombo.onnx")
    project.scons(
        "-j2", "profile=cross-qcom", "models/big_driving_tinygrad.pkl.chunkmanifest", "models/tg_input_devices.json"
    )
    big = manifest.read(project / "models/big_driving_tinygrad.pkl")
    assert [(item.target.device, item.verification["checked_on_host"]) for item in (big, big.of_warp("320x200"))] == [
        ("AMD", True),
        ("QCOM", True),
    ]
    listed = json.loads((project / "models/tg_input_devices.json").read_text())["openpilot.selfdrive.modeld.modeld"]
    assert listed["usbgpu"] == {"WARP_DEV": "QCOM", "QUEUE_DEV": "AMD"}


def test_a_daemon_that_would_get_stale_state_fails_the_build(project):
    openpilot.declare(project, "2026-07")
    forgetful = """
        import sys
        if "scons_tinygrad.worker" in sys.orig_argv:
            from scons_tinygrad.adapter import wrapping
            wrapped = wrapping.wrapped
            wrapping.wrapped = lambda *given: wrapped(*given[:4], given[4][:-1], given[5])
    """
    refusal = project.refusal(
        "build/tinygrad/.git/models/driving_tinygrad.pkl/driving_tinygrad.pkl.json", env=project.hook(forgetful)
    )
    assert "output 'next_desire_q'" in refusal


def test_a_model_of_another_time_is_refused(project):
    project.declare("env.OpenpilotModels('models', contract='2026-09')", **openpilot.models("2026-07"))
    assert re.search(
        "driving_supercombo.onnx: it does not fit contract 2026-09: it has no input 'new_img', but img, big_img",
        project.refusal("models/driving_tinygrad.pkl"),
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "img", "shape": (1, 12, 64, 256)}, r"'img' is uint8 \(1, 12, 64, 256\).* uint8 \(1, any, 128, 256\)"),
        ({"name": "big_img", "dtype": onnx.TensorProto.FLOAT}, "'big_img' is float32"),
        ({"name": "big_img", "shape": (1, 18, 128, 256)}, "not the same number of frames"),
        ({"name": "desire_pulse", "shape": (1, "rows", 8)}, r"'desire_pulse' is float16 \(1, \?, 8\)"),
        ({"name": "action_t", "new_name": "delay"}, "no input 'action_t'"),
    ],
)
def test_the_input_that_differs_is_named(change, cause):
    with pytest.raises(Error, match=cause):
        roles.JULY_DRIVING.fit(openpilot.changed(supercombo.july(openpilot.core), **change).graph)


def test_what_the_daemon_would_not_give_or_see_is_refused():
    model = supercombo.september(openpilot.core)
    del model.graph.output[-1]
    with pytest.raises(Error, match="does not give its input 'state_feat_q'"):
        roles.SEPTEMBER_DRIVING.fit(model.graph)
    interface = Interface((TensorSpec("feat_q", (96, 1, 512), "float32"),), (TensorSpec("y", (1, 600), "float32"),), {})
    for slices, cause in (
        ({}, "no output_slices"),
        ({"a": slice(1)}, "no 'hidden_state'"),
        ({"hidden_state": slice(9)}, "rows of 512"),
    ):
        with pytest.raises(Error, match=cause):
            roles.JULY_DRIVING.placed(interface, slices, "CPU")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("contract='2026-9'", "Did you mean '2026-09'"),
        ("cameras=(1928, 1208)", "Give a list of (width, height)"),
        ("chunk_style='parts'", "contract 2026-09 has no chunk_style 'parts'"),
        ("options={'driving': {}}", "Known: driving_supercombo"),
        ("options={'dmonitoring_model': {'shapes': {}}}", "unknown option 'shapes'"),
        ("profile='cross-qcom', big_profile='usbgpu'", "cannot go with"),
    ],
)
def test_wrong_arguments(project, arguments, cause):
    assert cause in project.declare(f"env.OpenpilotModels('models', {arguments})").refusal()


@pytest.mark.parametrize(
    ("contract", "usb", "switch", "is_built"),
    [
        ("2026-02", "add1 0001 any", None, False),
        ("2026-02", "add1 0001 any", "1", True),
        ("2026-07", "add1 0001 any", None, True),
        ("2026-07", "3801 0001 any", None, False),
        ("2026-09", "3801 0001 custom 8516b768-CLEAN", None, True),
        ("2026-09", "add1 0001 bootloader", None, False),
    ],
)
def test_each_time_finds_its_usb_gpu(project, contract, usb, switch, is_built):
    project.declare(f"""
        built = env.OpenpilotModels('models', contract={contract!r})
        tasks = [part for node in built for task in [node.attributes.tinygrad_task] for part in (task, *task.made_from)]
        print([(task.label, [str(lock) for lock in task.targets[0].side_effects]) for task in tasks])
        Exit(0)
    """)
    output = project.scons(env=project.hook(devices.usb(project, *usb.split(" ", 2))) | {"USBGPU": switch}).output
    lock = {"2026-02": "'lock'", "2026-07": "models/.usb_gpu.lock", "2026-09": "models/.chestnut.lock"}[contract]
    assert ("big_driving" in output, "[usbgpu]" in output, lock in output) == (is_built,) * 3


def test_september_skips_a_usb_gpu_whose_link_stays_down(project):
    openpilot.declare(project, "2026-09")
    stale = project / "models/big_driving_warp_320x200_tinygrad.pkl"
    stale.write_bytes(pickle.dumps("of another tinygrad"))
    needs.llvm_for_amd()
    link_down = devices.usb(project, "add1", "0001", "custom 1-CLEAN") + (
        "import sys\n"
        "if 'scons_tinygrad.worker' in sys.orig_argv:\n"
        "    from scons_tinygrad.worker import session\n"
        "    def down(*_): raise session.Error('the link is down')\n"
        "    session.USB_LINK_SECONDS, session.probe.generation = 0, down\n"
    )
    assert "is skipped: the USB GPU's link is down" in project.scons(stale, env=project.hook(link_down)).output
    assert not stale.exists()


def test_each_times_flags(monkeypatch, tmp_path):
    def flags(contract, name):
        spelled = profiles.spell(CONTRACTS[contract].with_flags(profiles.BUILT_IN[name]), legacy=False, for_model=True)
        return {f"{key}={value}" for key, value in spelled.items()} - {"IMAGE=0"}

    usb = {"DEV=USB+AMD:LLVM", "FLOAT16=1", "JIT_BATCH_SIZE=0", "GMMU=0"}
    assert flags("2026-07", "usbgpu") == usb
    assert flags("2026-09", "usbgpu") == usb | {"FRAME_DEV=CPU", "TC_OPT=2", "TC_MIN_GLOBALS=32", "OPENPILOT_HACKS=1"}
    assert flags("2026-09", "metal") == {"DEV=METAL", "JIT=2", "OPENPILOT_HACKS=1"}
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev").mkdir(), (tmp_path / "dev/nvidiactl").touch()
    assert [terms.own_profile() for terms in CONTRACTS.values()] == [None, "cuda", None]
    (tmp_path / "dev/nvidiactl").unlink()
    monkeypatch.setattr(machine, "architecture", lambda: "Darwin")
    assert [terms.own_profile() for terms in CONTRACTS.values()] == ["cpu", "cpu", "metal"]


def test_the_copy_sizes_of_the_real_cameras():
    assert [frames.planes_only(frames.frame_of(size)).size for size in ((1928, 1208), (1344, 760))] == [
        3735552,
        1622016,
    ]
