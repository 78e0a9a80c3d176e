"""Real builds of a tiny model, which show what works with a tinygrad."""

import base64
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict

from ..formats import manifest as manifests
from ..formats.artifact import manifest_path
from ..host import cores
from ..openpilot.roles import MONITORING_SIZE

_SECONDS = 300
_KEPT = ("TINYGRAD_CC", "TINYGRAD_LOCK_DIR")
_START = """
import scons_tinygrad
DefaultEnvironment(tools=[])
env = Environment(tools=[scons_tinygrad.generate])
"""
_MODEL = "env.TinygradModel('m.pkl', '../tiny.onnx', profile={!r})"
_MONITORING = "../dmonitoring_model_tinygrad.pkl"
_TRIALS = {
    "cpu": _MODEL.format("cpu"),
    "warps": "env.DrivingWarp('m.pkl', camera=(64, 48), size=(16, 8), profile='cpu')",
    "optimize=0": "env['TINYGRAD_OPTIMIZE'] = 0; " + _MODEL.format("cpu"),
    "openpilot's in-place calls": f"env['TINYGRAD_OPTIMIZE'] = 0; env.OpenpilotModels('..', profile='cpu'); "
    f"Default('{_MONITORING}')",
}
_PROFILES = ("null", "cross-qcom", "cross-amd", "cross-cuda", "cross-arm64", "qcom", "usbgpu", "cuda", "metal")
_PIXELS = MONITORING_SIZE[0] * MONITORING_SIZE[1]
_MODELS = {
    "tiny": """
        tiny (float[1, 4, 8, 8] img) => (float[1, 4, 8, 8] y)
        <float[4, 4, 1, 1] w = {1,2,3,4,5,6,7,8,-8,-7,-6,-5,4,3,2,1}> {
            product = Conv(img, w)
            y = Relu(product)
        }""",
    "dmonitoring_model": f"""
        monitoring (uint8[1, {_PIXELS}] input_img, float[1, 3] calib) => (float[1, 3] outputs)
        <int64[3] at = {{0, 5, 9}}> {{
            picked = Gather <axis = 1> (input_img, at)
            pixels = Cast <to = 1> (picked)
            outputs = Add(pixels, calib)
        }}""",
}
_SLICES = base64.b64encode(pickle.dumps({"all": slice(3)})).decode()


class Readiness(TypedDict):
    ok: bool
    detail: str


def run(root: Path, ready: Collection[str]) -> dict[str, Readiness]:
    """`ready` are the profiles that this machine has the tools for."""
    trials = {name: _MODEL.format(name) for name in _PROFILES if name in ready} | _TRIALS
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(cores.count()) as pool:
        _write_models(Path(work))
        folders = [Path(work, str(number)) for number in range(len(trials))]
        return dict(zip(trials, pool.map(_tried, [root] * len(trials), folders, trials.values())))


def _write_models(folder: Path) -> None:
    import onnx.parser

    header = f'<ir_version: 9, opset_import: ["": 17], metadata_props: ["output_slices": "{_SLICES}"]>'
    for name, text in _MODELS.items():
        onnx.save(onnx.parser.parse_model(header + text), folder / f"{name}.onnx")


def _tried(root: Path, folder: Path, build: str) -> Readiness:
    folder.mkdir()
    (folder / "SConstruct").write_text(_START + build)
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TINYGRAD_") or name in _KEPT}
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
    variables = kept | {"TINYGRAD_ROOT": str(root), "TINYGRAD_CACHE": str(folder.parent / "cache"), "PYTHONPATH": path}
    try:
        result = subprocess.run(
            [sys.executable, "-m", "SCons", "-s"],
            cwd=folder,
            env=variables,
            capture_output=True,
            text=True,
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"ok": False, "detail": f"it has not ended after {_SECONDS} s"}
    if result.returncode:
        last = (result.stderr.strip().splitlines() or ["scons failed"])[-1]
        return {"ok": False, "detail": last.partition(".onnx: ")[2].partition(" Log: ")[0] or last}
    notes = [line.removeprefix("scons-tinygrad: ") for line in result.stdout.splitlines()]
    if manifest_path(artifact := folder / "m.pkl").exists():
        notes.insert(0, "our kernels" if manifests.read(artifact).stats["c_kernels"] else "tinygrad's kernels")
    return {"ok": True, "detail": "; ".join(notes)}
