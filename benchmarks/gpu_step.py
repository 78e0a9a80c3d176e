"""Times one model's step beside PyTorch's, in one process. It prints "ready", and waits for a line.

Usage: python -m benchmarks.gpu_step ONNX
The line names the artifacts. Each contender has its input on the GPU, and is waited for after each call.
"""

import functools
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._inductor.config

import scons_tinygrad

from . import torch_models, torch_onnx

ROUNDS, CALLS = 7, 60


def under_a_graph(network, inputs):
    """What replays it, and where the result lands."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            network(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = network(*inputs)
    return graph.replay, result


def prepared(path):
    """The network as it is and compiled, and its inputs."""
    if path.stem in torch_models.MODELS:
        network, picture = torch_models.network(path.stem)
        inputs = {"x": picture}
    else:
        network, inputs = torch_onnx.network(path)
    network = network.cuda().to(memory_format=torch.channels_last).eval()
    inputs = {name: x.cuda() for name, x in inputs.items()}
    laid_out = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs.values()]
    networks = {"PyTorch": network, "torch.compile": torch.compile(network)}
    networks["torch.compile"](*laid_out)
    return networks, inputs, laid_out


def captured(networks, inputs):
    """cuDNN times its algorithms here, when the GPU is free. It remembers them by thread, so this needs its own."""
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        return {name: under_a_graph(network, inputs) for name, network in networks.items()}


def median_ms(steps):
    """They take turns, to share the host's noise."""
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            for _ in range(CALLS):
                start = time.perf_counter()
                step()
                torch.cuda.synchronize()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def main():
    torch._inductor.config.freezing = True  # which folds the batch norms, as an exporter does
    torch.set_grad_enabled(False)
    networks, inputs, laid_out = prepared(Path(sys.argv[1]))
    inputs = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    print("ready", flush=True)
    artifacts = json.loads(input())
    graphs = ThreadPoolExecutor(1).submit(captured, networks, laid_out).result()
    steps, expected = {name: replay for name, (replay, _) in graphs.items()}, graphs["PyTorch"][1]
    steps["PyTorch"]()
    models = {name: scons_tinygrad.load(path) for name, path in artifacts.items()}
    (ours,) = models["ours"].tensors(inputs).values()
    difference = (torch.as_tensor(ours, device="cuda") - expected).abs().max() / expected.abs().max()
    for name, model in models.items():
        steps[name] = functools.partial(model.tensors, inputs)
    print(json.dumps(median_ms(steps) | {"difference": difference.item()}), flush=True)


if __name__ == "__main__":
    main()
