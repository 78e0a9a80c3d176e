"""Times one engine's step in a process of its own, and prints the median in seconds.

Usage: python -m benchmarks.timing ours|stock|onnxruntime|openvino|opencv ARTIFACT FILE THREADS
All get the same inputs, from the artifact's manifest, and return numpy arrays. A warp's frames are on the device.
"""

import pickle
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import scons_tinygrad
from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.verify.samples import Sample

from . import openvino_peer


def median_seconds(step, budget=1.0):
    for _ in range(2):
        step()
    times, end = [], time.perf_counter() + budget
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def ours(manifest, inputs, path, threads):
    model = scons_tinygrad.load(path, threads=threads)
    if manifest.warp:
        inputs = {name: array for name, array in inputs.items() if name not in model.state}
        return lambda: model.tensors(inputs)
    return lambda: model(inputs)


def stock(manifest, inputs, path, threads):
    from tinygrad import Tensor

    jit = pickle.loads(Path(path).read_bytes())
    tensors = {spec.name: Tensor(inputs[spec.name], device=spec.device).realize() for spec in manifest.inputs}
    if manifest.warp:
        return lambda: jit(*tensors.values())

    def step():
        outputs = jit(**tensors)
        return [output.numpy() for output in (outputs if isinstance(outputs, list) else [outputs])]

    return step


def onnxruntime(manifest, inputs, path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    halves = {value.name for value in session.get_inputs() if value.type == "tensor(float16)"}
    feed = {name: array.astype(np.float16) if name in halves else array for name, array in inputs.items()}
    return lambda: session.run(None, feed)


def openvino(manifest, inputs, path, threads):
    shapes = {name: array.shape for name, array in inputs.items()}
    request = openvino_peer.compiled(path, threads, shapes).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)


def opencv(manifest, inputs, path, threads):
    """The sampling alone: it deals no planes and keeps no queue."""
    import cv2

    cv2.setNumThreads(threads)
    frame, size = manifest.warp["frame"], (manifest.warp["width"], manifest.warp["height"])
    calls = []
    for prefix in ("", "big_") if "big_M" in inputs else ("",):
        rows = inputs[f"{prefix}frame"][: frame["uv_offset"] + frame["stride"] * frame["height"] // 2].reshape(
            -1, frame["stride"]
        )
        calls.append((rows[: frame["height"], : frame["width"]], inputs[f"{prefix}M"], size))
        if "big_M" in inputs:
            chroma = rows[-frame["height"] // 2 :, : frame["width"]].reshape(frame["height"] // 2, -1, 2)
            calls.append(
                (chroma, inputs[f"{prefix}M"] * [[1, 1, 0.5], [1, 1, 0.5], [2, 2, 1]], (size[0] // 2, size[1] // 2))
            )
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    return lambda: [cv2.warpPerspective(*call, flags=flags, borderMode=cv2.BORDER_REPLICATE) for call in calls]


if __name__ == "__main__":
    engine, artifact, file, count = sys.argv[1:]
    described = manifests.read(Path(artifact))
    prepare = {function.__name__: function for function in (ours, stock, onnxruntime, openvino, opencv)}[engine]
    given = Sample(1).inputs(described.inputs, described.warp)
    given |= {name: np.array(value) for name, value in described.constants.items() if engine != "ours"}
    print(median_seconds(prepare(described, given, file, int(count))))
