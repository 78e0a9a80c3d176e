"""`OpenpilotModels`, against readers of each contract that use none of our package."""

import json
import pickle
import re
import shutil

import numpy as np
import onnx
import pytest

from scons_tinygrad import Error
from scons_tinygrad.formats import manifest
from support import devices, graphs, needs, openpilot, warps
from support.faults import IN_WORKER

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
    assert {name.partition(".chunk")[0] for name in openpilot.names_in(project / "models")} == {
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
    assert openpilot.names_in(project / "robot/current/models") == openpilot.names_in(project / "models")
    assert project.command("verify", "robot/current/models").count("ok ") == 4
    project.scons("-c")
    assert not openpilot.names_in(project / "models") and not (project / "build").exists()


@pytest.mark.parametrize("optimize", [1, 0])
def test_september(project, optimize):
    """Its features are halves, and stay so in the daemon's state."""
    openpilot.declare(project, "2026-09", f"TINYGRAD_OPTIMIZE={optimize}").scons("-j2")
    stems = ("driving", "dmonitoring_model", "driving_warp_320x200", "dm_warp_320x200")
    assert openpilot.names_in(project / "models") == {f"{stem}_tinygrad.pkl" for stem in stems}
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


def test_september_skips_a_usb_gpu_whose_link_stays_down(project):
    openpilot.declare(project, "2026-09")
    stale = project / "models/big_driving_warp_320x200_tinygrad.pkl"
    stale.write_bytes(pickle.dumps("of another tinygrad"))
    needs.llvm_for_amd()
    link_down = devices.usb(project, "add1", "0001", "custom 1-CLEAN") + (
        "import sys\n"
        "if 'scons_tinygrad.worker' in sys.orig_argv:\n"
        "    from scons_tinygrad.backends.tinygrad import session\n"
        "    def down(*_): raise session.Error('the link is down')\n"
        "    session.USB_LINK_SECONDS, session.device_probe.generation = 0, down\n"
    )
    assert "is skipped: the USB GPU's link is down" in project.scons(stale, env=project.hook(link_down)).output
    assert not stale.exists()


# Each leaves the last of the daemon's queues as it was, in a Program and in a TinyJit.
FORGETFUL = {
    1: """
        from scons_tinygrad.runtime.program_jit import ProgramJit
        step = ProgramJit._step
        ProgramJit._step = lambda jit, inputs, targets: step(jit, inputs, dict(list(targets.items())[:-1]))
    """,
    0: """
        from scons_tinygrad.adapter import wrapping
        wrapped = wrapping.wrapped
        wrapping.wrapped = lambda *given: wrapped(*given[:4], given[4][:-1], given[5])
    """,
}


@pytest.mark.parametrize("optimize", FORGETFUL)
def test_a_daemon_that_would_get_stale_state_fails_the_build(project, optimize):
    openpilot.declare(project, "2026-07", f"TINYGRAD_OPTIMIZE={optimize}")
    target = "build/tinygrad/.git/models/driving_tinygrad.pkl/driving_tinygrad.pkl.json"
    assert "output 'next_desire_q'" in project.refusal(target, env=project.hook(IN_WORKER + FORGETFUL[optimize]))
