"""This repository's own build files and frame loop, and the package as other projects get it."""

import json
import pickle
import re
import shutil
import sys
import zipfile

import numpy as np

from modeld import cameras
from modeld.history import History
from support import graphs, needs, warps


def test_the_whole_monorepo(project):
    project.copy_monorepo()
    real = needs.shared_model("openpilot_0.8.9_dmonitoring_model")
    project.save("models/real", real)
    assert "TINYGRAD_REMOTE_CACHE" in project.scons("-h").output
    assert "unknown option 'profil'" in project.refusal("profil=cpu")
    result = project.scons("-j8", "USBGPU=1", "report", "bundle")
    assert (
        result.output.count("UNTRAINED") == 3 and result.output.count("no USB GPU") == 1 and len(result.compiles) == 8
    )
    assert not project.scons("-j8").compiles
    graphs.assert_matches(project.load("models/real"), real)
    assert len(project.manifest("models/driving_vision_tinygrad.pkl")["chunks"]) == 2
    metadata = pickle.loads((project / "models/driving_vision_metadata.pkl").read_bytes())
    assert metadata["model_checkpoint"].startswith("untrained") and metadata["output_slices"]["hidden_state"] == slice(
        1064, 1576
    )
    page = (project / "build/report.html").read_text()
    assert page.count("data:image/png") == 8 and "conv_" in page and not re.search(r"https?://", page)

    # The loop, from an installed bundle, against the same steps in numpy and onnxruntime.
    camera, features = (1344, 760), np.zeros((1, 25, 512), np.float32)
    clip = [warps.frame(seed, camera, 1344, 1344 * 760, 1344 * 1140) for seed in range(5)]
    (project / "clip.nv12").write_bytes(b"".join(data.tobytes() for data, _ in clip))
    project.command("install", *project.path.glob("build/*.tar"), "robot")
    code = "import os, runpy; os.chdir('robot/current'); runpy.run_module('modeld', run_name='__main__')"
    report = json.loads(project.python(code, project / "clip.nv12", "--camera", "1344x760", "--json", env={"PATH": ""}))
    for index, row in ((0, -2), (4, -1)):
        images = {}
        for name, share in (("img", 0.5), ("big_img", 1)):
            oldest, newest = (
                warps.driving(clip[step][1], cameras.centred_view(camera, (512, 256), share), (512, 256))
                for step in (0, index)
            )
            images[name] = np.concatenate([oldest * bool(index), newest])[None]
        features[0, row] = graphs.reference(project / "build/reference/driving_vision.onnx", images)["outputs"][
            0, 1064:
        ]
    inputs = {
        "features_buffer": features,
        "desire_pulse": np.zeros((1, 25, 8), np.float32),
        "traffic_convention": np.array([[1, 0]], np.float32),
    }
    plan = graphs.reference(project / "build/reference/driving_policy.onnx", inputs)["outputs"][0, :990]
    expected = {"vision.hidden_state": features[0, -1], "policy.plan": plan}
    graphs.assert_close({name: np.array(report["outputs"][name]) for name in expected}, expected, 1e-2)
    assert report["frames"] == 5 and len(report["untrained"]) == 3

    project.scons("-c")
    assert (
        not (project / "build/tinygrad").exists()
        and not project.artifacts("models")
        and (project / "models/real.onnx").exists()
    )
    assert not [path for path in (project / "build").rglob("*") if path.is_file()]


def test_several_targets_side_by_side_with_the_users_own_models(project):
    project.copy_monorepo()
    for name in ("driving_vision", "driving_policy", "dmonitoring_model"):
        project.save(f"models/{name}", graphs.dense())
    targets = [f"build/{folder}/models/driving_policy_tinygrad.pkl" for folder in ("cross-arm64", "cross-cuda-sm_90")]
    result = project.scons("-j2", "profile=cross-arm64,cross-cuda:sm_90", *(f"{target}.parts" for target in targets))
    assert "UNTRAINED" not in result.output
    assert [project.manifest(target)["target"]["arch"] for target in targets] == ["arm64,generic", "sm_90"]


def test_history_rows():
    history = History()
    for step in range(1, 104):
        past = history.push(np.full(512, step), np.eye(8)[3] * (step == 97))
    assert past["features_buffer"][0, :, 0].tolist() == list(range(7, 104, 4))
    assert np.argwhere(past["desire_pulse"][0]).tolist() == [[23, 3]]


def test_a_wheel_builds_a_model_in_another_project(project, tmp_path):
    source = tmp_path / "source"
    for name in ("site_scons", "modeld"):
        shutil.copytree(needs.ROOT / name, source / name, ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(needs.ROOT / name, source)
    project.run(
        sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", tmp_path, source
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info" not in name}
        wheel.extractall(tmp_path / "site")
    assert names == {
        str(path.relative_to(source / "site_scons"))
        for path in (source / "site_scons/scons_tinygrad").rglob("*")
        if path.is_file()
    }
    project.declare("print(scons_tinygrad.__file__); env.TinygradModel('m.onnx')", m=graphs.dense())
    assert str(tmp_path / "site") in project.scons(env={"PYTHONPATH": tmp_path / "site"}).output
    graphs.assert_matches(project.load(), project / "m.onnx")
