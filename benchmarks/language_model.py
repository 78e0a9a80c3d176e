"""SmolLM2-135M-Instruct with a cache that grows, beside onnxruntime and, with the `peers` extra, OpenVINO.

Usage: python -m benchmarks.language_model MODEL.onnx...
docs/guides/language-model.md says how to export the models. LM_THREADS sets the threads. With GGUF naming the same
model for llama.cpp, its `llama-bench` on PATH is timed too.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from . import openvino_peer
from .harness import project, python, ratio, scons, table

# "Explain how a robot arm picks up a cup.", in the model's chat template.
PROMPT = [1, 4093, 198, 36971, 638, 253, 8085, 5026, 27482, 614, 253, 7118, 30, 2, 198, 1, 520, 9531, 198]
TOKENS, LONGEST_PROMPT, CACHE, THREADS = 100, 256, 2048, int(os.environ.get("LM_THREADS", "2"))
ROUNDS = 3
CACHE_BYTES = 60 * 3 * CACHE * 64 * 4


def resident_bytes():
    """Returns the most that this process has held. It needs Linux."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) << 10


class Ours:
    def __init__(self, path):
        import scons_tinygrad

        self.model = scons_tinygrad.load(path, threads=THREADS)
        self.names, self.reset = set(self.model.inputs), self.model.reset

    def logits(self, inputs):
        return self.model(inputs)["logits"]


class Onnxruntime:
    def __init__(self, path):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = THREADS, 3
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.names = {value.name for value in self.session.get_inputs()}
        self.fed = [value.name.replace("present", "past_key_values") for value in self.session.get_outputs()[1:]]

    def reset(self):
        self.cache = dict.fromkeys(self.fed, np.zeros((1, 3, 0, 64), np.float32))

    def logits(self, inputs):
        logits, *cache = self.session.run(None, inputs | self.cache)
        self.cache = dict(zip(self.fed, cache))
        return logits


class OpenVino(Onnxruntime):
    """It runs the same file, so its cache too is passed in and out."""

    def __init__(self, path):
        model = openvino_peer.compiled(path, THREADS)
        self.request, self.names = model.create_infer_request(), {value.any_name for value in model.inputs}
        self.fed = [name for name in self.names if name.startswith("past_key_values")]

    def logits(self, inputs):
        outputs = self.request.infer(inputs | self.cache, share_inputs=True)
        self.cache = {name: outputs[name.replace("past_key_values", "present")] for name in self.fed}
        return outputs["logits"]


def timed(engine, tokens, before):
    """Returns the likeliest next token, and the milliseconds that it took."""
    inputs = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, before + len(tokens)), np.int64)}
    inputs |= {"position_ids": before + np.arange(len(tokens))[None]} if "position_ids" in engine.names else {}
    start = time.perf_counter()
    logits = engine.logits(inputs)
    return int(logits[0, -1].argmax()), 1e3 * (time.perf_counter() - start)


def generated(engine, prompt, before, count):
    found = [timed(engine, prompt, before)]
    for place in range(count):
        found.append(timed(engine, [found[-1][0]], before + len(prompt) + place))
    tokens, times = zip(*found)
    return list(tokens), times[0], statistics.median(times[1:])


def measure(kind, path):
    """Runs in a process of its own. Its memory counts from before the engine is imported."""
    start = resident_bytes()
    engine, found = {"ours": Ours, "onnxruntime": Onnxruntime, "openvino": OpenVino}[kind](path), {}
    for _ in range(2):
        engine.reset()
        found["tokens"], found["A prompt of 19 (ms)"], found["A token (ms)"] = generated(engine, PROMPT, 0, TOKENS)
    found["Memory after those (MB)"] = (resident_bytes() - start) / 1e6
    engine.reset()
    long = (found["tokens"] * 3)[:LONGEST_PROMPT]
    times = [timed(engine, long, before)[1] for before in range(0, CACHE - LONGEST_PROMPT, LONGEST_PROMPT)]
    found["A prompt of 256 (ms)"], found["The same after 1,536 (ms)"] = times[0], times[-1]
    found["A token after 1,792 (ms)"] = generated(engine, PROMPT[:1], CACHE - LONGEST_PROMPT, 30)[2]
    found["Memory after all (MB)"] = (resident_bytes() - start) / 1e6
    print(json.dumps(found))


def llama_cpp():
    """It brings its own tokens, and computes the logits of only the last token of a prompt."""
    works = {
        "A prompt of 19 (ms)": (len(PROMPT), 0, 0),
        "A token (ms)": (0, TOKENS, len(PROMPT)),
        "A prompt of 256 (ms)": (LONGEST_PROMPT, 0, 0),
        "The same after 1,536 (ms)": (LONGEST_PROMPT, 0, CACHE - 2 * LONGEST_PROMPT),
        "A token after 1,792 (ms)": (0, 30, CACHE - LONGEST_PROMPT),
    }
    found = {}
    for title, (prompt, tokens, before) in works.items():
        flags = f"-t {THREADS} -p {prompt} -n {tokens} -d {before} -r 2 -o json".split()
        (result,) = json.loads(subprocess.check_output(["llama-bench", "-m", os.environ["GGUF"], *flags]))
        found[title] = result["samples_ns"][-1] / 1e6 / max(tokens, 1)
    return found


def compare(model, folder):
    shapes = {"input_ids": (1, range(1, LONGEST_PROMPT + 1)), "past_key_values.0.key": (1, 3, range(CACHE + 1), 64)}
    arguments = f"shapes={shapes}, state={{'past_key_values.*': 'present.*'}}, profile='cpu'"
    build = scons(project(folder, f"env.TinygradModel('m.pkl', {str(model)!r}, {arguments})"))

    def in_a_process(*arguments):
        return json.loads(python("-m", "benchmarks.language_model", "--measure", *arguments).output)

    engines = [partial(in_a_process, "ours", folder / "m.pkl"), partial(in_a_process, "onnxruntime", model)]
    engines.append(llama_cpp if "GGUF" in os.environ else dict)
    engines.append(partial(in_a_process, "openvino", model) if importlib.util.find_spec("openvino") else dict)
    runs = list(zip(*([engine() for engine in engines] for _ in range(ROUNDS))))
    ours, theirs, _, of_openvino = (own[0].pop("tokens", None) for own in runs)
    agreeing = np.cumprod(np.equal(ours, theirs)).sum()
    if of_openvino:
        print(f"OpenVINO's first {np.cumprod(np.equal(of_openvino, theirs)).sum()} tokens are onnxruntime's.")
    ours, *peers = ({key: statistics.median(run[key] for run in own) for key in own[0]} for own in runs)
    rows = [
        [key, own, *(figure for peer in peers for figure in (peer.get(key), ratio(own, peer.get(key))))]
        for key, own in ours.items()
    ]
    table(model, ["", "Ours", "onnxruntime", "Ratio", "llama.cpp", "Ratio", "OpenVINO", "Ratio"], rows)
    size = sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*"))
    artifact = json.loads((folder / "m.pkl.json").read_text())["file"]["size"]
    print(f"\nThe first {agreeing} of {TOKENS + 1} greedy tokens agree. It builds in {build.seconds:.0f} s.")
    print(f"The artifact takes {artifact / size:.2f}x the model's {size / 1e6:.0f} MB.")
    shares = ((own * 1e6 - CACHE_BYTES) / size for key, own in ours.items() if key.startswith("Memory"))
    print("Its memory, less the cache, is {:.2f}x of that after the tokens, and {:.2f}x after all.".format(*shares))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    elif not sys.argv[1:]:
        sys.exit(__doc__)
    else:
        for name in sys.argv[1:]:
            with tempfile.TemporaryDirectory() as work:
                compare(Path(name).resolve(), Path(work))
