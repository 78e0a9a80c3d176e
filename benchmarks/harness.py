"""Running and measuring commands, and printing Markdown tables."""

import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download

from scons_tinygrad.host import toolchain

ROOT = Path(__file__).parent.parent
HEADER = "import scons_tinygrad\nDefaultEnvironment(tools=[])\nenv = Environment(tools=[scons_tinygrad.generate])\n"
# The float models that build, of ../shared/models and Hugging Face.
REAL_MODELS = (
    *("dtln_lstm_1", "go1_policy", "openpilot_0.8.9_dmonitoring_model", "ppocr_det", "squeezenet_fp16", "vittrack"),
    *("yolox_nano", "yunet_n_320_320", "yunet_s_dynamic", "minilm"),
)
SHAPES = {
    "yunet_s_dynamic": {"input": (1, 3, 320, 320)},
    "ppocr_det": {"x": (1, 3, 320, 320)},
    "silero_vad": {"input": (1, 576), "state": (2, 1, 128)},
    "minilm": {"input_ids": (1, 32)},
    "whisper_encoder": {"input_features": (1, 80, 3000)},
}
# A child's peak memory starts from its parent's size, so a small process stands between this one and the command.
RELAY = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_maxrss, time.perf_counter() - start, sep="\\n")
sys.exit(bool(status))
"""


@dataclass
class Measured:
    seconds: float
    peak_bytes: int  # of the largest process
    output: str


class Failed(Exception):
    pass


def python(*arguments, cwd=ROOT, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("TINYGRAD_", "PYTHONDONT"))}
    env |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", RELAY, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if result.returncode:
        raise Failed(result.stdout + result.stderr)
    *lines, peak, seconds = result.stdout.splitlines()
    return Measured(float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024), "\n".join(lines))


def scons(folder, *arguments, **variables):
    return python(
        "-m", "SCons", "-Q", "-j8", *arguments, cwd=folder, **{"TINYGRAD_CACHE": folder / "kernels", **variables}
    )


def no_op(folder, work):
    """In turns with an empty SConstruct."""
    (empty := work / "empty").mkdir(exist_ok=True)
    (empty / "SConstruct").touch()
    turns = [[scons(own).seconds for own in (folder, empty)] for _ in range(15)]
    seconds, times = statistics.median(own for own, _ in turns), statistics.median(own / other for own, other in turns)
    return f"{seconds:.2f} s, which is {times:.2f}x an empty SConstruct."


def real_model(name):
    if name == "minilm":
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return ROOT.parent / "shared/models" / f"{name}.onnx"


def project(folder, body):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "SConstruct").write_text(HEADER + body)
    return folder


def checkout(folder):
    """A fresh copy of the monorepo."""
    folder.mkdir()
    for name in ("SConstruct", "SConscript"):
        shutil.copy(ROOT / name, folder)
    for name in ("site_scons", "modeld"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "models").mkdir()
    for path in (ROOT / "models").glob("*.py"):
        shutil.copy(path, folder / "models")
    return folder


def stock_variables(work, device="CPU:LLVM"):
    """All the stock runs share one disk cache, as they would on a developer's machine."""
    script = toolchain.clang_script(toolchain.find_clang(None), work)
    return {"DEV": device, "CC": script, "LLVM_PATH": toolchain.find_llvm(), "CACHEDB": work / "stock.db"}


def step_ms(engine, artifact, file, threads=1, **variables):
    return 1e3 * float(
        python("-m", "benchmarks.timing", engine, artifact, file, threads, **variables).output.split()[-1]
    )


def number(value):
    return (
        value if isinstance(value, str) else "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    )


def table(title, headings, rows):
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
    for row in rows:
        print(f"| {' | '.join(map(number, row))} |", flush=True)


def ratio(numerator, denominator):
    return numerator and denominator and numerator / denominator


def geometric_mean(values):
    return statistics.geometric_mean([value for value in values if value])
