"""Each guide's commands, with what they print checked beside onnxruntime or PyTorch."""

import json
import re
import shlex
import shutil

import cv2
import numpy as np
import pytest

from support import cameras, decoders, devices, graphs, guides, needs, openpilot
from support.control_flow import with_weights
from support.project import Project


@pytest.fixture
def project(tmp_path):
    """colcon's own scripts break on a path with a space."""
    return Project(tmp_path / "robot")


def first_targets():
    inputs = {"obs": np.zeros((1, 48), np.float32)}
    return graphs.reference(needs.shared_model("go1_policy"), inputs)["continuous_actions"][0]


def assert_walks(output):
    np.testing.assert_allclose(json.loads(re.search(r"targets: (.*)", output)[1]), first_targets(), atol=1e-5)


def test_every_guide_has_a_test():
    pages = {path.stem.replace("-", "_") for path in (needs.ROOT / "docs/guides").iterdir()}
    assert {f"test_{name}" for name in pages} <= globals().keys()


def test_first_model(project):
    output = guides.follow(project, "first-model", lambda text: re.sub(r'(p99_ms(=|": ))20', r"\g<1>2000", text))
    assert_walks(output)
    assert output.count("compile go1") == 2 and "at 500 Hz" in output and "within its deadline" in output


def test_exporting(project):
    needs.package("torch")
    assert "The artifact agrees with PyTorch." in guides.follow(project, "exporting")


def test_policy(project):
    needs.package("torch")
    assert "Both agree with PyTorch." in guides.follow(project, "policy")
    assert project.manifest("libpolicy.a")["target"]["platform"] == "arm64-linux"


def test_detector(project):
    picture = np.full((480, 640, 3), 128, np.uint8)
    picture[80:400, :320], picture[140:340, 335:635] = (
        cameras.photograph((320, 320)),
        cameras.photograph((300, 200), "chelsea"),
    )
    cv2.imwrite(str(project / "photo.jpg"), picture[..., ::-1])
    found = re.findall(r"class (\d+), score \S+ box (.*)", guides.follow(project, "detector"))
    person, cat = (json.loads(dict(found)[label]) for label in ("0", "15"))
    assert person[0] + person[2] < 340 and 315 < cat[0] < cat[0] + cat[2] < 655 and 120 < cat[1] < 240


def test_int8(project):
    (project / "frames").mkdir()
    photograph, random = cameras.photograph((900, 700)), np.random.default_rng(0)
    for number, (top, left) in enumerate(random.integers(0, 220, (16, 2))):
        cv2.imwrite(str(project / f"frames/{number}.jpg"), photograph[top : top + 480, left : left + 640, ::-1])
    output = guides.follow(project, "int8")
    errors = [float(error) for error in re.findall(r"error over 16 frames +\S+ +(\S+)", output)]
    assert "int8 in" in output and len(errors) == 12 and 0 < max(errors) < 0.12


def test_language_model(project):
    """A small decoder with the export's names stands in for it, since the exporter takes minutes to install and run."""
    needs.package("tokenizers")
    from tokenizers import Tokenizer

    model = decoders.plain()
    tables = with_weights("(float[1] x) => (y) { y = Neg(x) }", table=(49152, 32), head=(32, 49152)).graph.initializer
    for weights in model.graph.initializer:
        weights.CopyFrom(next((own for own in tables if own.name == weights.name), weights))
    names = {"ids": "input_ids", "mask": "attention_mask"}
    for side in ("key", "value"):
        names |= {f"past.{side}": f"past_key_values.0.{side}", f"present.{side}": f"present.0.{side}"}
    project.save("smol/model", decoders.renamed(model, names))
    shutil.copy(needs.hub_file("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"), project / "smol")

    def for_the_small_one(text):
        return (
            "" if "optimum-cli" in text else text.replace("3, range(2049), 64", "2, range(129), 8").replace("257", "33")
        )

    output = guides.follow(project, "language-model", for_the_small_one)
    tokenizer, empty = Tokenizer.from_file(project / "smol/tokenizer.json").compile(), np.zeros((1, 2, 0, 8), "f")
    tokens = tokenizer.encode("<|im_start|>user\nWhat is a robot?<|im_end|>\n<|im_start|>assistant\n").ids
    for _ in range(5):
        inputs = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        inputs |= {f"past_key_values.0.{side}": empty for side in ("key", "value")}
        tokens.append(int(graphs.reference(project / "smol/model.onnx", inputs)["logits"][0, -1].argmax()))
    assert tokenizer.decode(tokens) in output


def test_cpp_and_ros(project):
    for name in ("cmake", "colcon", "aarch64-linux-gnu-g++"):
        needs.program(name)
    output = guides.follow(project, "cpp-and-ros")
    emulator = needs.program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", "-cpu"
    output += project.run(*emulator, "cortex-a76", "out-pi5/walk").output
    found = [float(number) for number in re.findall(r"first target: (\S+)", output)]
    np.testing.assert_allclose(found, [first_targets()[0]] * 3, atol=1e-5)
    assert "lacks" in project.run(*emulator, "cortex-a53", "out-pi5/walk", status=1).output


def test_cross_building(project):
    guides.follow(project, "cross-building")
    robot = Project(project / "robot")
    shutil.copy(project / "robot.tar", robot.path)
    (commands,) = (text for _, text in guides.blocks_of("cross-building") if text.startswith("# On the robot"))
    variables, python = devices.arm64_python("cortex-a76")
    emulated = shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, python)])
    output = guides.shell(robot, f'python3() {{ {emulated} "$@"; }}\n{commands}')
    assert "integrity, test vectors" in output
    assert_walks(output)


def test_openpilot(project):
    """tests/slow/test_any_tinygrad.py tries the guide's install for a device."""
    folder = "selfdrive/modeld/models"
    for name, model in openpilot.models("2026-09", folder).items():
        project.save(name, model)
    project.copy_tinygrad()
    (project / "SConstruct").write_text("env = Environment(); SConscript('selfdrive/modeld/SConscript', exports='env')")
    output = guides.follow(
        project, "openpilot", lambda text: re.sub(r"cameras=.*\]", f"cameras=[{openpilot.CAMERA}]", text)
    )
    assert output.count("test vectors") == 4
    openpilot.assert_daemons_agree(project, "2026-09", folder=folder)


def test_verification_fails(project):
    output = guides.follow(project, "verification-fails")
    assert "continuous_actions" in output.partition("scons: ***")[2].partition("\n")[0]
    assert "inputs.npz" in output and "of its limit" in output and "WRONG" not in output
    assert project.manifest("go1_policy_tinygrad.pkl")["verification"]["known_good"]


def test_the_ros_example_names_a_cat(project):
    needs.program("colcon")
    shutil.copytree(needs.ROOT / "examples/ros2", project.path, dirs_exist_ok=True)
    shutil.copy(needs.shared_model("squeezenet_fp16"), project / "SqueezeNet_fp16.onnx")
    cameras.photograph((640, 480), "chelsea").tofile(project / "frame.rgb")
    section = (needs.ROOT / "examples/README.md").read_text().partition("## A ROS 2 package")[2]
    commands = re.sub(r"ffmpeg .* \|", "cat frame.rgb |", re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1])
    assert 281 <= int(guides.shell(project, commands).split()[-1]) <= 285  # ImageNet's five kinds of cat


def test_the_readmes_example(project):
    readme = (needs.ROOT / "README.md").read_text()
    project.save("policy", needs.shared_model("go1_policy"))
    guides.shell(project, re.search(r"^scons-tinygrad build .*", readme, re.MULTILINE)[0])
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    start, end = "observation = [[0.0] * 48]", "print('targets:', outputs['continuous_actions'][0].tolist())"
    assert_walks(project.python(f"{start}\n{code}{end}"))
