"""Tiny models with the inputs of openpilot's, a clip, and what each time's daemons should make of it."""

import sys

import numpy as np
import onnx
from onnx import TensorProto

from models import supercombo
from models.layers import Network
from scons_tinygrad.host import toolchain

from . import devices, graphs, warps

CAMERA, LAYOUT = (320, 200), (384, 384 * 224, 413696)  # stride, start of chroma, size
HIDDEN = supercombo.SLICES["hidden_state"]


def _mixed(net, parts, width):
    flat = net.op("Concat", *(net.reshape(x, 1, -1) for x, _ in parts), axis=1)
    return net.linear(net.op("Tanh", net.linear(flat, sum(size for _, size in parts), 16)), 16, width)


def _seen(net, img, big_img):
    return net.conv(net.pixels(net.op("Concat", img, big_img, axis=1)), 24, 4, 3, stride=16), 4 * 8 * 16


def _loud(net, x, size, gain):
    return net.op("Mul", x, net.constant(gain)), size


def core(net, img, big_img, desire, traffic, action, past):
    small = [_loud(net, x, size, 30) for x, size in ((desire, 200), (traffic, 2), (action, 2))]
    return _mixed(
        net, [_loud(net, *_seen(net, img, big_img), 3), *small, _loud(net, past, 24 * 512, 3)], supercombo.WIDTH
    )


def monitoring():
    net = Network("dmonitoring_model")
    x = net.reshape(net.pixels(net.input("input_img", (1, 1440 * 960), TensorProto.UINT8)), 1, 1, 960, 1440)
    seen = net.conv(x, 1, 2, 3, stride=80), 2 * 12 * 18
    return net.finish(
        _mixed(net, [seen, _loud(net, net.input("calib", (1, 3)), 3, 9)], 553), 553, {"all": slice(0, 553)}
    )


def vision():
    net = Network("driving_vision")
    seen = _seen(net, *(net.input(name, (1, 12, 128, 256), TensorProto.UINT8) for name in ("img", "big_img")))
    return net.finish(_mixed(net, [seen], 1576), 1576, {"hidden_state": HIDDEN})


def policy():
    net = Network("driving_policy")
    shapes = {"desire_pulse": (1, 25, 8), "traffic_convention": (1, 2), "features_buffer": (1, 25, 512)}
    parts = [_loud(net, net.input(name, shape), int(np.prod(shape)), 9) for name, shape in shapes.items()]
    return net.finish(_mixed(net, parts, 1000), 1000, {"plan": slice(0, 990)})


def models(contract, folder="models"):
    if contract == "2026-02":
        found = {"driving_vision": vision(), "driving_policy": policy()}
    elif contract == "2026-07":
        found = {"driving_supercombo": supercombo.july(core)}
    else:
        found = {"driving_supercombo": supercombo.september(core, TensorProto.FLOAT16)}
    return {f"{folder}/{name}": model for name, model in (found | {"dmonitoring_model": monitoring()}).items()}


def declare(project, contract, arguments=""):
    line = f"built = env.OpenpilotModels('models', cameras=[{CAMERA}], contract={contract!r}, {arguments})"
    return project.declare(line, **models(contract))


def clip(steps, camera=CAMERA, layout=LAYOUT):
    """Matrices of few bits, so that float32 and float64 pick the same pixels. Monitoring looks past the edge."""
    for step in range(steps):
        random, scale = np.random.default_rng(step), camera[0] // 20 / 32
        frames = [warps.frame(2 * step + row, camera, *layout) for row in range(2)]
        views = [[[scale, 0.125, 3 + row], [0, scale, step % 7], [0, 0, 1]] for row in range(2)]
        arrays = {
            "frames": np.stack([data for data, _ in frames]),
            "matrices": np.array(views, np.float32),
            "dm_matrix": np.array([[scale / 2, 0, -40], [0, scale / 2, -40], [0, 0, 1]], np.float32),
            "desire": np.eye(8, dtype=np.float32)[1 + step % 7] * (step % 3 == 0),
            "traffic": np.eye(2, dtype=np.float32)[None, step % 2],
            **{
                name: random.integers(0, 16, (1, size)).astype(np.float32) / 16
                for name, size in (("action", 2), ("calib", 3))
            },
        }
        yield arrays, [planes for _, planes in frames]


def expected(folder, contract, steps):
    """From numpy's queues and onnxruntime."""
    frames, desires = np.zeros((2, 5, 6, 128, 256), np.uint8), np.zeros((100, 8), np.float32)
    features, driving, monitored = np.zeros((100, 512), np.float32), [], []
    state = {"state_img_q": frames, "state_desire_q": desires[:, None], "state_feat_q": features[4:, None]}

    def run(name, inputs):
        return graphs.reference(folder / f"{name}.onnx", inputs)

    for step, planes in steps:
        new_img = np.stack([warps.driving(*view, (512, 256)) for view in zip(planes, step["matrices"])])
        frames, desires = np.concatenate([frames[:, 1:], new_img[:, None]], 1), np.vstack([desires[1:], step["desire"]])
        images = dict(zip(("img", "big_img"), frames[:, ::4].reshape(2, 1, 12, 128, 256)))
        history = {"desire_pulse": desires.reshape(1, 25, 4, 8).max(2), "traffic_convention": step["traffic"]}
        if contract == "2026-02":
            seen = run("driving_vision", images)["outputs"]
            features = np.vstack([features[1:], seen[:, HIDDEN]])
            outputs = np.hstack(
                [seen, run("driving_policy", history | {"features_buffer": features[None, 3::4]})["outputs"]]
            )
        elif contract == "2026-07":
            past = {"features_buffer": features[None, 4::4], "action_t": step["action"]}
            outputs = run("driving_supercombo", images | history | past)["outputs"]
            features = np.vstack([features[1:], outputs[:, HIDDEN]])
        else:
            given = {"desire": step["desire"], "traffic_convention": step["traffic"], "action_t": step["action"]}
            results = run("driving_supercombo", {"new_img": new_img, **given, **state})
            outputs, state = results["outputs"], {name: results[f"next_{name}"] for name in state}
        luma = warps.sample(planes[0][0], step["dm_matrix"], (1440, 960), None if contract == "2026-02" else 16)
        monitored.append(
            run("dmonitoring_model", {"input_img": luma.reshape(1, -1), "calib": step["calib"]})["outputs"]
        )
        driving.append(outputs)
    return {"driving": np.array(driving), "monitoring": np.array(monitored)}


def assert_daemons_agree(project, contract, *, folder="models", prefix="", env=None):
    steps = list(clip(10))
    np.savez(project / "clip.npz", camera=CAMERA, **{name: [step[name] for step, _ in steps] for name in steps[0][0]})
    variables = {"DEV": "CPU", "CC": toolchain.clang_script(toolchain.find_clang(None), project.path)}
    script = devices.TESTS / "support/daemons.py"
    project.run(sys.executable, "-P", script, contract, folder, prefix, env=variables | (env or {}))
    graphs.assert_close(dict(np.load(project / "results.npz")), expected(project / folder, contract, steps), 1e-2)


def changed(model, name, shape=None, dtype=None, new_name=None):
    """Only the declaration of one input."""
    (value,) = (value for value in model.graph.input if value.name == name)
    tensor = value.type.tensor_type
    sizes = shape or [dim.dim_value for dim in tensor.shape.dim]
    value.CopyFrom(onnx.helper.make_tensor_value_info(new_name or name, dtype or tensor.elem_type, sizes))
    return model


def names_in(folder):
    return {path.name for path in folder.iterdir() if not path.name.endswith((".onnx", ".pkl.json"))}
