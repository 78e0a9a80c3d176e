"""Quantises trained models in the build, beside onnxruntime's static quantiser on the same frames.

INT8_MODELS="yunet resnet50" picks some. ResNet-50 and ViT-B are exported by $TORCH_PYTHON, which needs torch and
transformers, into the folder $INT8_EXPORTS if that is set.
"""

import itertools
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import scons_tinygrad
from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.formats.quantisation import DEFAULT_MAX_ERROR, lowered_share

from ..harness import SHAPES, Failed, project, real_model, scons, table
from ..networks import file_of
from . import frames

GIVEN, UNSEEN, TURNS = 100, 50, 30


def exported(name, work):
    path = Path(os.environ.get("INT8_EXPORTS", work), f"{name}.onnx")
    if not path.exists():
        script = Path(__file__).with_name("export.py")
        subprocess.run([os.environ.get("TORCH_PYTHON", sys.executable), script, name, path], check=True)
    return path


# Each has its file, its inputs and its `shapes`.
MODELS = {
    "yolox_nano": (lambda _: real_model("yolox_nano"), frames.bgr_bytes("images", 416), None),
    "yunet": (lambda _: real_model("yunet_n_320_320"), frames.bgr_bytes("input", 320), None),
    "resnet50": (lambda work: exported("resnet50", work), frames.normalised(), None),
    "vit_b": (lambda work: exported("vit_b", work), frames.normalised(0.5, 0.5), None),
    "minilm": (lambda _: real_model("minilm"), frames.passages, {"input_ids": (1, frames.TOKENS)}),
    "whisper_encoder": (lambda work: file_of("whisper_encoder", work), frames.speech, SHAPES["whisper_encoder"]),
}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self._samples, self._left = samples, iter(samples)

    def __len__(self):
        return len(self._samples)

    def set_range(self, start_index, end_index):
        self._left = iter(self._samples[start_index:end_index])

    def get_next(self):
        return next(self._left, None)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs)))


def their_models(source, given, folder):
    """Yields it with every operator quantised, which is the default, and with only the products, as for transformers.

    Both have its advised preparation, a scale for each channel, and unsigned activations, its fastest on x86.
    """
    model = onnx.load(source)
    if model.opset_import[0].version < 13:  # which a scale for each channel needs
        model = onnx.version_converter.convert_version(model, 13)
    onnx.save(model, folder / "converted.onnx")
    quantization.quant_pre_process(folder / "converted.onnx", folder / "prepared.onnx", skip_symbolic_shape=True)
    for title, operators in (("all", None), ("products", ["Conv", "Gemm", "MatMul"])):
        quantization.quantize_static(
            folder / "prepared.onnx",
            folder / "theirs.onnx",
            Reader(given),
            op_types_to_quantize=operators,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibStridedMinMax": 1},  # or it holds on to memory for every frame
        )
        yield title, session_of(folder / "theirs.onnx")


def errors_of(call, unseen, expected):
    results = list(map(call, unseen))

    def rms(arrays):
        return np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))

    return {
        name: float(rms(own[name] - right[name] for own, right in zip(results, expected)))
        / float(rms(right[name] for right in expected))
        for name in expected[0]
    }


def built(folder, source, **arguments):
    """Returns the artifact, its record, and the seconds of its quantise phase and of the whole build."""
    listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    seconds = scons(project(folder, f"env.TinygradModel('m.pkl', {str(source)!r}, {listed})")).seconds
    compiling = re.search(r'([\d.]+) s +\{"phase": "compile"', next(folder.rglob("log.txt")).read_text())
    record = manifests.read(folder / "m.pkl").quantisation
    return scons_tinygrad.load(folder / "m.pkl", threads=1), record, float(compiling[1]), seconds


def median_ms(calls, inputs):
    """The engines take turns, so that a busy machine slows them alike."""
    times = [[] for _ in calls]
    for _ in range(TURNS):
        for call, own in zip(calls, times):
            call(inputs)
            start = time.perf_counter()
            call(inputs)
            own.append(time.perf_counter() - start)
    return [1e3 * statistics.median(own) for own in times]


def measure(name, work):
    """Returns a row for the default limit, and one for the least error of onnxruntime's models."""
    file_in, inputs_from, shapes = MODELS[name]
    source, inputs = file_in(work), inputs_from(np.random.default_rng(0))
    given, unseen = list(itertools.islice(inputs, GIVEN)), list(itertools.islice(inputs, UNSEEN))
    (work / "frames").mkdir()
    for number, frame in enumerate(given):
        np.savez(work / f"frames/{number}.npz", **frame)
    expected, arguments = list(map(session_of(source), unseen)), {"precision": "int8", "inputs": str(work / "frames")}
    in_float, *_ = built(work / "float", source, shapes=shapes)
    try:
        ours, record, *seconds = built(work / "default", source, shapes=shapes, **arguments)
        errors, times = errors_of(ours, unseen, expected), median_ms([ours, in_float], unseen[0])
        worst = max(record["errors"].values()), max(errors.values())
        row = [name, f"{lowered_share(record):.0%}", *worst, worst[1] / DEFAULT_MAX_ERROR, *times, *seconds]
    except Failed as refusal:
        print(refusal)
        row = [name, "refused", *[None] * 7]
    peers = dict(their_models(source, given, work))
    of_peers = [errors_of(call, unseen, expected) for call in peers.values()]
    limits = {output: min(1, *(errors[output] for errors in of_peers)) for output in expected[0]}
    ours, record, *_ = built(work / "beside", source, shapes=shapes, max_error=limits, **arguments)
    errors, times = errors_of(ours, unseen, expected), median_ms([ours, *peers.values()], unseen[0])
    over = max(errors[output] / limit for output, limit in limits.items())
    worst = max(limits.values()), max(errors.values())
    return row, [name, *worst, over, f"{lowered_share(record):.0%}", *times, times[0] / min(times[1:])]


def run(work):
    rows, beside = [], []
    for name in os.environ.get("INT8_MODELS", " ".join(MODELS)).split():
        (work / name).mkdir()
        # onnxruntime's calibration keeps gigabytes until its process ends.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            row, other = pool.submit(measure, name, work / name).result()
        print(row, other, sep="\n", file=sys.stderr, flush=True)
        rows, beside = [*rows, row], [*beside, other]
    table(
        f"At the default max_error, from {GIVEN} frames. An error is the worst output's, and a step is on one thread",
        [
            *("Model", "Work in int8", "Error, held back", f"On {UNSEEN} unseen", "Unseen / limit"),
            *("Step (ms)", "In fp32", "Quantising (s)", "Whole build (s)"),
        ],
        rows,
    )
    table(
        "With each output's max_error set to the lesser error of onnxruntime's two models. A ratio is to the faster",
        [
            *("Model", "onnxruntime's error", "Ours", "Unseen / limit", "Work in int8"),
            *("Ours (ms)", "onnxruntime, all", "Only products", "Ratio"),
        ],
        beside,
    )
