"""Steps on the CPU beside onnxruntime and OpenVINO, in float and in int8.

STEP_THREADS="4 8" picks other counts, and PEER_MODELS="act depth" some of the models.
"""

import importlib.util
import os
import statistics

from scons_tinygrad.formats import manifest as manifests

from . import networks, peaks
from .harness import REAL_MODELS, SHAPES, Failed, geometric_mean, project, scons, step_ms, table

FLOAT = [*REAL_MODELS, "silero_vad", "aliked_gridsample", "superpoint_tail", "whisper_encoder", *networks.FLOAT]
# Each with the model that it was made from.
INT8 = {
    **{f"{name}_qdq": name for name in ("yolox_nano", "resnet18", "resnet50", "mobilenet_v3")},
    **{"yolox_nano_qoperator": "yolox_nano", "minilm_dynamic": "minilm"},
}
ROUNDS = 3


def measure(work, name, peers, counts):
    """The engines take turns, each in a process of its own. A peer that cannot run the model is left out."""
    source = networks.file_of(name, work)
    arguments = f"shapes={SHAPES.get(INT8.get(name, name))}" + ", constants={'sr': 16000}" * (name == "silero_vad")
    scons(folder := project(work / name, f"env.TinygradModel('m.pkl', {str(source)!r}, {arguments})"))
    artifact, times = folder / "m.pkl", {(engine, threads): [] for threads in counts for engine in ("ours", *peers)}
    machine, rates = peaks.Peaks(work), []
    for _ in range(ROUNDS):
        rates.append(machine.per_second("floats"))
        for engine, threads in list(times):
            try:
                times[engine, threads].append(
                    step_ms(engine, artifact, artifact if engine == "ours" else source, threads)
                )
            except Failed:
                if engine == "ours":
                    raise
                del times[engine, threads]
    sizes = {"onnx": source.stat().st_size, "artifact": manifests.read(artifact).file.size}
    floor = {"at the peak": 1e3 * peaks.operations_in(manifests.read(artifact).kernels) / statistics.median(rates)}
    return {key: statistics.median(spans) for key, spans in times.items()} | sizes | floor


def with_means(rows, columns):
    means = (geometric_mean(row[place] for row in rows) if place in columns else "" for place in range(1, len(rows[0])))
    return [*rows, ["geometric mean", *means]]


def run(work):
    counts = [int(word) for word in os.environ.get("STEP_THREADS", "1 2").split()]
    peers = ["onnxruntime", *["openvino"] * bool(importlib.util.find_spec("openvino"))]
    chosen = os.environ.get("PEER_MODELS", "").split() or [*FLOAT, *INT8]
    found = {name: measure(work, name, peers, counts) for name in FLOAT if name in chosen}
    rows = [[name] for name in found]
    for threads in counts:
        for row, times in zip(rows, found.values()):
            theirs = [times.get((peer, threads)) for peer in peers]
            row += [times["ours", threads], *theirs, times["ours", threads] / min(filter(None, theirs))]
    headings = [heading for threads in counts for heading in (f"Ours, {threads}", *peers, "Ratio")]
    ratios = range(len(peers) + 2, len(headings) + 1, len(peers) + 2)
    for row, times in zip(rows, found.values()):
        row.append(f"{times['at the peak'] / counts[0] / times['ours', counts[0]]:.0%}")
    headings.append(f"Share of the peak, {counts[0]}")
    table("fp32 (ms), by threads. A ratio is to the faster peer", ["Model", *headings], with_means(rows, ratios))
    rows = []
    for name, plain in INT8.items():
        if name not in chosen or plain not in found:
            continue
        times = measure(work, name, peers[:1], counts[:1])
        ours, theirs = (times[engine, counts[0]] for engine in ("ours", "onnxruntime"))
        rows.append(
            [
                name,
                ours,
                theirs,
                ours / theirs,
                ours / found[plain]["ours", counts[0]],
                times["artifact"] / times["onnx"],
            ]
        )
    headings = ["Model", "Ours", "onnxruntime", "Ratio", "Ours / our fp32", "Artifact / ONNX"]
    if rows:
        table(f"int8 (ms), on {counts[0]} thread(s)", headings, with_means(rows, (3, 4)))
