"""Reads and runs each contract's files as the specification has them, with pickle and tinygrad alone.

Usage: python daemons.py CONTRACT FOLDER PREFIX, where clip.npz has the inputs. It writes results.npz.
"""

import base64
import hashlib
import io
import json
import math
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
from tinygrad import Device, Tensor, dtypes

sys.modules["scons_tinygrad"] = None
CONTRACT, FOLDER, PREFIX = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
CLIP = dict(np.load("clip.npz"))
CAMERA = tuple(CLIP.pop("camera").tolist())
SIZE = "{}x{}".format(*CAMERA)
STEPS = [dict(zip(CLIP, values)) for values in zip(*CLIP.values())]


def whole(name):
    return pickle.loads((FOLDER / name).read_bytes())


def chunked(name):
    if (index := FOLDER / f"{name}.parts").exists():
        digest, *names = index.read_text().splitlines()
        data = b"".join((FOLDER / part).read_bytes() for part in names)
        assert hashlib.sha256(data).hexdigest() == digest
        return data
    count = int((FOLDER / f"{name}.chunkmanifest").read_text())
    return b"".join((FOLDER / f"{name}.chunk{n + 1:02d}of{count:02d}").read_bytes() for n in range(count))


def counted(data):
    """The block that a length stands before, and what follows it."""
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], data[end:]


def tensor(array, device=None):
    return Tensor(np.array(array), device=device).realize()


def monitor_by_position(device=None):
    warp, model = whole(f"dm_warp_{SIZE}_tinygrad.pkl"), pickle.loads(chunked("dmonitoring_model_tinygrad.pkl"))
    assert whole("dmonitoring_model_metadata.pkl")["input_shapes"]["calib"] == (1, 3)
    for step in STEPS:
        luma = warp(tensor(step["frames"][0], device), tensor(step["dm_matrix"], "NPY"))
        yield model(input_img=luma, calib=tensor(step["calib"], "NPY")).numpy()


def february():
    warp = whole(f"warp_{SIZE}_tinygrad.pkl")
    vision, policy = (pickle.loads(chunked(f"driving_{name}_tinygrad.pkl")) for name in ("vision", "policy"))
    hidden = whole("driving_vision_metadata.pkl")["output_slices"]["hidden_state"]
    queues = [tensor(np.zeros((30, 128, 256), np.uint8)) for _ in range(2)]
    features, desires, driving = np.zeros((100, 512), np.float32), np.zeros((100, 8), np.float32), []
    for step in STEPS:
        views = zip(queues, step["frames"], step["matrices"])
        queue, img, big_queue, big_img = warp(*(x for q, f, m in views for x in (q, tensor(f), tensor(m, "NPY"))))
        seen = vision(img=img, big_img=big_img).numpy()
        queues = [queue, big_queue]
        features, desires = np.vstack([features[1:], seen[:, hidden]]), np.vstack([desires[1:], step["desire"]])
        past = {"features_buffer": features[None, 3::4], "desire_pulse": desires.reshape(1, 25, 4, 8).max(2)}
        given = {name: tensor(array, "NPY") for name, array in (past | {"traffic_convention": step["traffic"]}).items()}
        driving.append(np.hstack([seen, policy(**given).numpy()]))
    return driving, list(monitor_by_position())


def july():
    devices = json.loads((FOLDER / "tg_input_devices.json").read_text())
    own = devices["openpilot.selfdrive.modeld.modeld"]["usbgpu" if PREFIX else "default"]
    opcodes, rest = counted(chunked(f"{PREFIX}driving_tinygrad.pkl"))
    buffers = []
    while rest:
        block, rest = counted(rest)
        buffers.append(pickle.PickleBuffer(bytearray(block)))
    jits = pickle.loads(opcodes, buffers=(unused := iter(buffers)))
    assert buffers and next(unused, None) is None
    assert list(jits["metadata"]) == ["model_checkpoint", "output_slices", "input_shapes", "output_shapes"]
    assert jits["metadata"]["input_shapes"]["features_buffer"] == (1, 24, 512)
    queues = {name: np.zeros((5, 6, 128, 256), np.uint8) for name in ("img_q", "big_img_q")}
    queues |= {"feat_q": np.zeros((96, 1, 512), np.float32), "desire_q": np.zeros((100, 1, 8), np.float32)}
    queues = {name: tensor(array, own["QUEUE_DEV"]) for name, array in queues.items()}
    last, driving = np.zeros(512, np.float32), []
    for step in STEPS:
        frames = {name: tensor(x, own["WARP_DEV"]) for name, x in zip(("frame", "big_frame"), step["frames"])}
        matrices = {name: tensor(x, "NPY") for name, x in zip(("tfm", "big_tfm"), step["matrices"])}
        packed = tensor(np.concatenate([step["desire"], step["traffic"][0], step["action"][0], last]), "NPY")
        (outputs,) = jits["run_policy"](warped=jits[CAMERA](**frames, **matrices), packed_npy_inputs=packed, **queues)
        driving.append(outputs.numpy().copy())
        last = driving[-1][0, jits["metadata"]["output_slices"]["hidden_state"]]
    return driving, list(monitor_by_position(devices["openpilot.selfdrive.modeld.dmonitoringmodeld"]["default"]["DEV"]))


def from_arena(name):
    if (helpers := Path(sys.modules["tinygrad"].__file__).parents[1] / "examples/openpilot/helpers.py").exists():
        return runpy.run_path(helpers)["load_pickle"](FOLDER / name, out_of_band=True)
    opcodes, data = counted((FOLDER / name).read_bytes())
    arena, unpickler = tensor(np.frombuffer(data, np.uint8)).uop.base.buffer, pickle.Unpickler(io.BytesIO(opcodes))

    def part(place):
        assert place[-1] % 256 == 0
        return arena.view(*place)

    unpickler.persistent_load = part
    model = unpickler.load()
    assert {spec[2] for side in ("input_specs", "output_specs") for spec in model[side].values()} == {Device.DEFAULT}
    return model


def view(buffer, shape, dtype, offset=0):
    from tinygrad.uop.ops import UOp

    return Tensor(UOp.from_buffer(buffer.view(math.prod(shape), dtype, offset).ensure_allocated())).reshape(shape)


def zeros(specs):
    return {name: tensor(np.zeros(shape, dtype), device) for name, (shape, dtype, device) in specs.items()}


def september():
    from tinygrad.device import Buffer
    from tinygrad.engine.realize import lower_and_compile

    model, warp = from_arena("driving_tinygrad.pkl"), whole(f"driving_warp_{SIZE}_tinygrad.pkl")
    for run in (model["run"], warp["run"]):
        run.captured._linear = lower_and_compile(run.captured._linear)
    assert "plan" in pickle.loads(base64.b64decode(model["metadata"]["metadata"]["output_slices"]))
    assert warp["metadata"] == {} and [spec[1] for spec in warp["input_specs"].values()] == ["|u1", "<f4"]
    outputs = zeros(model["output_specs"])
    state = zeros({name: spec for name, spec in model["input_specs"].items() if f"next_{name}" in outputs})
    outputs |= {f"next_{name}": view(x.uop.base.buffer, x.shape, x.dtype) for name, x in state.items()}
    floats = {"M_inv": "matrices", "desire": "desire", "traffic_convention": "traffic", "action_t": "action"}
    frames_shape = warp["input_specs"]["input_frame"][0]
    upload = Buffer(Device.DEFAULT, 128 * len(floats) + math.prod(frames_shape), dtypes.uint8, preallocate=True)
    given = {
        name: view(upload, CLIP[key].shape[1:], dtypes.float32, 128 * n) for n, (name, key) in enumerate(floats.items())
    }
    frames, matrices, driving = view(upload, frames_shape, dtypes.uint8, 128 * len(floats)), given.pop("M_inv"), []
    for step in STEPS:
        data = b"".join(step[key].tobytes().ljust(128, b"\0") for key in floats.values())
        data += step["frames"][:, : frames_shape[1]].tobytes()
        upload.copy_from(tensor(np.frombuffer(data, np.uint8), "NPY").uop.base.buffer)
        new_img = warp["run"](input_frame=frames, M_inv=matrices)
        assert model["run"](output_buffers=outputs, new_img=new_img, **state, **given) is None
        driving.append(outputs["outputs"].numpy().copy())
    model, warp = from_arena("dmonitoring_model_tinygrad.pkl"), whole(f"dm_warp_{SIZE}_tinygrad.pkl")
    outputs, monitoring = zeros(model["output_specs"]), []
    for step in STEPS:
        luma = warp["run"](input_frame=tensor(step["frames"][0]), M_inv=tensor(step["dm_matrix"], "NPY"))
        model["run"](output_buffers=outputs, input_img=luma, calib=tensor(step["calib"]))
        monitoring.append(outputs["outputs"].numpy().copy())
    return driving, monitoring


results = {"2026-02": february, "2026-07": july, "2026-09": september}[CONTRACT]()
np.savez("results.npz", **dict(zip(("driving", "monitoring"), map(np.array, results))))
