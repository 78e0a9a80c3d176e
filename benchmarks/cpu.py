"""Builds and steps on the CPU, beside the stock recipe, and then the whole monorepo."""

import json
import shutil

import numpy as np
import onnx

from modeld.cameras import CAMERAS
from modeld.loop import MODELS
from tests.support.nginx import Nginx

from .harness import (
    REAL_MODELS,
    SHAPES,
    Failed,
    checkout,
    geometric_mean,
    no_op,
    project,
    python,
    ratio,
    real_model,
    scons,
    step_ms,
    stock_variables,
    table,
)


def model_files(work):
    files = {name: real_model(name) for name in REAL_MODELS}
    for name in MODELS:
        files[name] = work / f"{name}.onnx"
        python("-m", "models.reference", files[name])
    return files


def retrain(path):
    model = onnx.load(path)
    in_nodes = (item.t for node in model.graph.node for item in node.attribute if item.HasField("t"))
    for tensor in (*model.graph.initializer, *in_nodes):
        array = onnx.numpy_helper.to_array(tensor)
        if array.dtype.kind == "f" and array.size > 64:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array * np.array(0.99, array.dtype), tensor.name))
    onnx.save(model, path)


def measure_model(work, name, file):
    folder = project(work / name, f"env.TinygradModel('m.onnx', shapes={SHAPES.get(name)})")
    source, artifact, stock = folder / "m.onnx", folder / "m_tinygrad.pkl", folder / "stock.pkl"
    shutil.copyfile(file, source)
    row = dict.fromkeys(("stock cold", "stock again", "stock step")) | {"name": name, "cold": scons(folder).seconds}
    shapes = json.dumps(
        {spec["name"]: spec["shape"] for spec in json.loads(artifact.with_suffix(".pkl.json").read_text())["inputs"]}
    )
    for device in ("CPU:LLVM", "CPU"):
        variables = stock_variables(work, device)
        try:
            row["stock cold"] = python("-m", "benchmarks.stock", "model", source, shapes, stock, **variables).seconds
        except Failed:
            continue
        row["stock step"] = step_ms("stock", artifact, stock, **variables)
        row["name"] += " (stock with clang)" * (device == "CPU")
        break
    for threads in (1, 2):
        row[f"ours {threads}"] = step_ms("ours", artifact, artifact, threads)
    retrain(source)
    row["again"] = scons(folder).seconds
    if row["stock cold"]:
        row["stock again"] = python("-m", "benchmarks.stock", "model", source, shapes, stock, **variables).seconds
    return row


def print_models(rows):
    builds = [
        [
            row["name"],
            *(
                value
                for kind in ("cold", "again")
                for value in (row[f"stock {kind}"], row[kind], ratio(row[f"stock {kind}"], row[kind]))
            ),
        ]
        for row in rows
    ]
    means = [geometric_mean(row[column] for row in builds) for column in (3, 6)]
    headings = ["Model"]
    for kind in ("Cold", "New weights"):
        headings += [f"{kind}, stock (s)", f"{kind}, ours (s)", "Times faster"]
    table("Builds, verification included", headings, [*builds, ["geometric mean", "", "", means[0], "", "", means[1]]])
    steps = [
        [row["name"], row["stock step"], row["ours 1"], row["ours 2"], ratio(row["stock step"], row["ours 1"])]
        for row in rows
    ]
    headings = ["Model", "Stock", "Ours, 1 thread", "Ours, 2 threads", "Stock / ours, 1 thread"]
    table("Steps, ms", headings, [*steps, ["geometric mean", "", "", "", geometric_mean(row[4] for row in steps)]])


def measure_warps(work, monorepo):
    """Returns the seconds that the stock recipe takes to build all four."""
    rows, seconds, variables = [], 0, stock_variables(work)
    for width, height in CAMERAS:
        for kind, prefix in (("driving", ""), ("luma", "dm_")):
            artifact, stock = monorepo / f"models/{prefix}warp_{width}x{height}_tinygrad.pkl", work / "stock_warp.pkl"
            seconds += python("-m", "benchmarks.stock", "warp", kind, width, height, stock, **variables).seconds
            plain, alone = step_ms("stock", artifact, stock, **variables), step_ms("ours", artifact, artifact)
            others = [
                step_ms(engine, artifact, artifact, threads)
                for engine, threads in (("opencv", 1), ("ours", 2), ("opencv", 2))
            ]
            rows.append([f"{kind} {width}x{height}", plain, alone, *others, plain / alone])
    engines = ["Stock", "Ours, 1 thread", "OpenCV, 1 thread", "Ours, 2 threads", "OpenCV, 2 threads"]
    table("Warps, ms", ["Warp", *engines, "Stock / ours, 1 thread"], rows)
    return seconds


def run(work):
    rows = [measure_model(work, name, file) for name, file in model_files(work).items()]
    print_models(rows)
    server = Nginx(shutil.which("nginx") or "/usr/sbin/nginx", work / "nginx").start()
    try:
        local, remote = f"cache_dir={work / 'cache'}", f"TINYGRAD_REMOTE_CACHE={server.url}"
        first = checkout(work / "first")
        cold = scons(first, local, remote, "TINYGRAD_REMOTE_CACHE_WRITE=1").seconds
        fetched = [scons(checkout(work / name), option) for name, option in (("local", local), ("remote", remote))]
    finally:
        server.kill()
    for name, result in zip(("local", "remote"), fetched):
        assert "compile " not in result.output
        assert all(
            path.read_bytes() == (work / name / "models" / path.name).read_bytes()
            for path in first.glob("models/*.pkl*")
        )
    stock = measure_warps(work, first) + sum(row["stock cold"] for row in rows if row["name"].split()[0] in MODELS)
    labels = ("cold", "fresh checkout, warm CacheDir", "fresh checkout, remote cache only")
    times = (cold, *(result.seconds for result in fetched))
    table(
        f"The monorepo; the stock recipe takes {stock:.0f} s",
        ["Build", "Seconds", "Times faster than stock"],
        [[label, time, stock / time] for label, time in zip(labels, times)],
    )
    print(f"\nNo-op build: {no_op(first, work)}")
    rates = [
        json.loads(python("-m", "modeld", "--json", "--threads", threads, cwd=first).output)["frames_per_second"]
        for threads in (1, 2)
    ]
    print(f"python -m modeld: {rates[0]:.1f} frames a second on 1 thread, {rates[1]:.1f} on 2.")
