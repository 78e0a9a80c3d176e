"""`OpenpilotModels` in a tree like openpilot's, and what it refuses."""

import re

import pytest

from support import devices, needs, openpilot


def test_the_sconscript_in_the_docs_for_february(project):
    """In a tree laid out like openpilot's, with its fatal warnings and its ENV without HOME."""
    folder = "selfdrive/modeld/models"
    for name, model in openpilot.models("2026-02", folder).items():
        project.save(name, model)
    text = re.search(r"```python\n(.*?)```", (needs.ROOT / "docs/guides/openpilot.md").read_text(), re.DOTALL)[1]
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
    assert openpilot.names_in(project / folder) == models | {
        "warp_320x200_tinygrad.pkl",
        "dm_warp_320x200_tinygrad.pkl",
    }
    openpilot.assert_daemons_agree(project, "2026-02", folder=folder)

    (project / "selfdrive/modeld/SConscript").write_text(
        text.replace("contract=", "chunk_style='chunkmanifest', contract=")
    )
    result = project.scons(env={"HOME": None})
    assert not result.compiles and len(result.lines("split")) == 3
    assert (project / folder / "driving_policy_tinygrad.pkl.chunkmanifest").read_text() == "1"


def test_a_model_of_another_time_is_refused(project):
    project.declare("env.OpenpilotModels('models', contract='2026-09')", **openpilot.models("2026-07"))
    assert re.search(
        "driving_supercombo.onnx: it does not fit contract 2026-09: it has no input 'new_img', but img, big_img",
        project.refusal("models/driving_tinygrad.pkl"),
    )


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
