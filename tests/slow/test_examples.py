"""The projects in examples/, built as they are and checked beside onnxruntime."""

import shutil
import sys

import cv2
import numpy as np

from support import cameras, graphs, needs


def build(project, name, model=None):
    needs.program("g++")
    shutil.copytree(needs.ROOT / "examples" / name, project.path, dirs_exist_ok=True)
    project.scons("-j2", *([f"model={needs.shared_model(model)}"] if model else []))


def test_the_detector_finds_a_person_and_a_cat(project):
    build(project, "detector", "yolox_nano")
    picture = np.full((720, 1280, 3), 128, np.uint8)
    picture[100:612, 60:572], picture[250:550, 740:1190] = (
        cameras.photograph((512, 512)),
        cameras.photograph((450, 300), "chelsea"),
    )
    (frame := cameras.encoded(picture, "nv12")).tofile(project / "frame.nv12")
    boxes = np.loadtxt(project.run(project / "detect", "frame.nv12", "boxes.ppm").output.splitlines(), ndmin=2)
    person, cat = (boxes[boxes[:, 0] == label][0] for label in (0, 15))
    assert 40 < person[2] < person[4] < 590 and 720 < cat[2] < cat[4] < 1210 and 230 < cat[3] < cat[5] < 570

    settings = {"camera": (1280, 720), "format": "nv12", "fit": "letterbox", "channels": "bgr"}
    seen = cameras.by_opencv(frame, settings, (416, 416))[None]
    (rows,) = graphs.reference(needs.shared_model("yolox_nano"), {"images": seen})["output"]
    np.testing.assert_allclose([person[1], cat[1]], (rows[:, 4:5] * rows[:, [5, 20]]).max(0), atol=0.03)
    drawn = cv2.imdecode(np.fromfile(project / "boxes.ppm", np.uint8), cv2.IMREAD_COLOR)
    assert drawn[int(cat[3]) + 2, int(cat[2]) + 20].tolist() == [0, 255, 0]
    assert "has 9 bytes" in project.run("sh", "-c", "head -c9 frame.nv12 >x; ./detect x y", status=1).output


def test_the_locomotion_loop_follows_onnxruntime(project):
    build(project, "locomotion", "go1_policy")
    *_, times, targets = project.run(project / "walk", 20).output.splitlines()
    angles, speeds, actions = np.zeros((3, 12))
    for _ in range(20):
        observation = np.float32([[*[0] * 8, -1, *angles, *speeds, *actions, 0.5, 0, 0]])
        (actions,) = graphs.reference(needs.shared_model("go1_policy"), {"obs": observation})["continuous_actions"]
        speeds = 10 * (actions / 2 - angles)
        angles = angles + speeds / 500
    np.testing.assert_allclose(np.float32(targets.split()), actions / 2, atol=1e-3)
    assert times.startswith("20 steps: median")


def test_the_diffusion_policy_passes_the_obstacle_on_either_side_as_onnxruntime_does(project):
    build(project, "diffusion")
    sides = set()
    for seed in range(8):
        path = np.loadtxt(project.run(project / "steer", seed, "log").output.splitlines())
        assert np.hypot(*path.T).min() > 0.4 and np.hypot(*(path[-1] - [0, 1])) < 0.1
        sides.add(np.sign(path[len(path) // 2, 0]))
    assert sides == {-1, 1}
    for record in np.fromfile(project / "log", np.float32).reshape(7, 1, -1):
        position, sample, plan = np.split(record, [2, 34], axis=1)
        context = graphs.reference(project / "encoder.onnx", {"position": position})["features"]
        for time in np.float32(np.arange(10)[:, None] / 10):
            inputs = {"sample": sample, "time": time, "context": context}
            sample = graphs.reference(project / "denoiser.onnx", inputs)["denoised"]
        np.testing.assert_allclose(plan, sample, atol=1e-4)


def test_whisper_writes_down_what_piper_speaks(project):
    needs.program("gcc")
    shutil.copytree(needs.ROOT / "examples/speech", project.path, dirs_exist_ok=True)
    needs.hub_file("Xenova/whisper-tiny", "vocab.json")
    project.run(sys.executable, "prepare.py")
    project.scons("-j2")
    assert project.run(project / "echo").output.strip() == "The robot is picking up the red cup."
