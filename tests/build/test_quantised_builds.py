"""A folder of pictures, through real scons."""

import cv2
import numpy as np
import PIL

from support import float_models

BUILD = """
model = env.TinygradModel("m.onnx", precision="int8", inputs="frames", max_error={"features": 0.1, "y1": 0.09},
                          images={"x": {"camera": (12, 12), "mean": 128, "std": 64}})
env.TinygradReport("report.html", model)
"""


def with_pictures(project):
    pictures = np.random.default_rng(0).integers(0, 256, (12, 12, 12, 3), np.uint8)
    (project / "frames").mkdir()
    for number, picture in enumerate(pictures):
        (project / f"frames/{number}.png").write_bytes(cv2.imencode(".png", picture[..., ::-1])[1].tobytes())
    return pictures


def test_pictures_are_in_the_signature_and_give_the_same_artifact_anywhere(project, builder):
    pictures = with_pictures(project.declare(BUILD, m=float_models.vision()))
    project.scons()
    page = (project / "report.html").read_text()
    assert "int8 in 5 of 5 layers" in page and f">{project.manifest()['quantisation']['errors']['y1']:.3g}<" in page
    assert (project / "build/tinygrad/m_tinygrad.pkl/quantised/model.onnx").exists()
    records = (project / "build/tinygrad/m_tinygrad.pkl").glob("*.json")
    assert any(f'"pillow":"{PIL.__version__}"' in "".join(record.read_text().split()) for record in records)

    planes = [{"x": np.float32(picture.transpose(2, 0, 1)[None] - 128.0) / 64} for picture in pictures]
    builder.build(float_models.vision(), images={"x": {"camera": (12, 12), "mean": 128, "std": 64}})
    model, taken = project.load(), iter(pictures)
    expected = float_models.errors(lambda _: model(x=next(taken)), project / "m.onnx", planes)
    found = project.command_json(
        "diff", builder / "m_tinygrad.pkl", "m_tinygrad.pkl", "--inputs", "frames", "--runs", 1
    )
    assert found["frames"] == 12 and np.allclose([*found["error"].values()], [*expected.values()], rtol=1e-3)
    assert not found["beyond_rounding"]

    with_pictures(other := project.sibling("elsewhere"))
    other.scons("m_tinygrad.pkl.parts")
    assert other.artifacts() == project.artifacts()
    (project / "frames/notes.txt").touch()
    assert not project.scons().compiles
    (project / "frames/3.png").write_bytes(b"no picture")
    refusal = project.refusal()
    assert "inputs changed" in refusal and "3.png: this is not a picture. Save it again" in refusal
