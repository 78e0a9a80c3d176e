"""Times a whole policy, from observations to actions, in a process of its own.

Usage: python -m benchmarks.policy_step ours|onnxruntime EXPORTS FORM ARTIFACT THREADS
It prints the median in seconds, and the largest difference from PyTorch's actions as a share of the largest of those.
"""

import sys
from pathlib import Path

import numpy as np

import scons_tinygrad

from .timing import median_seconds

STEPS = 10


def denoised(act, sample):
    for step in range(STEPS):
        sample = act({"sample": sample, "step": np.array(step)})
    return sample


def ours(exports, form, artifact, threads):
    model = scons_tinygrad.load(artifact, threads=threads)

    def in_parts(noise, **observations):
        model.entries["see"](observations)
        return denoised(lambda inputs: model.entries["act"](inputs)["denoised"], noise)

    return in_parts if form == "parts" else lambda **inputs: model(inputs)["action"]


def onnxruntime(exports, form, artifact, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    sessions = [
        onnxruntime.InferenceSession(exports / f"{name}.onnx", options, ["CPUExecutionProvider"])
        for name in (("see", "act") if form == "parts" else (form,))
    ]

    def in_parts(noise, **observations):
        see, act = sessions
        names = (output.name.replace("seen.", "context.") for output in see.get_outputs())
        context = dict(zip(names, see.run(None, observations)))
        return denoised(lambda inputs: act.run(None, inputs | context)[0], noise)

    return in_parts if form == "parts" else lambda **inputs: sessions[0].run(None, inputs)[0]


def main(engine, exports, form, artifact, threads):
    inputs = dict(np.load(Path(exports, f"{form}.npz")))
    expected, _, found = inputs.pop("action"), inputs.pop("weight_bytes"), []
    policy = {"ours": ours, "onnxruntime": onnxruntime}[engine](Path(exports), form, artifact, int(threads))
    seconds = median_seconds(lambda: found.append(policy(**inputs)))
    print(seconds, np.abs(np.array(found) - expected).max() / np.abs(expected).max())


if __name__ == "__main__":
    main(*sys.argv[1:])
