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
from .policy_networks import language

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
        network, inputs = torch_models.network(path.stem)
    else:
        network, inputs = torch_onnx.network(path)
    network = network.cuda().to(memory_format=torch.channels_last).eval()
    inputs = {name: x.cuda() for name, x in inputs.items()}
    laid_out = [as_pytorch_likes(name, x) for name, x in inputs.items()]
    language.Layer.has_room = path.stem == "decoder_token"
    networks = {"PyTorch": network}
    if path.stem not in torch_models.POLICIES:
        networks["torch.compile"] = torch.compile(network)
        networks["torch.compile"](*laid_out)
    return networks, inputs, laid_out


def as_pytorch_likes(name, x):
    if name.startswith("past."):
        return torch.nn.functional.pad(x, (0, 0, 0, 1))
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def step_of(model, inputs):
    """Returns what calls an artifact, and its first result. A cache stays inside it, and grows with each call.

    That starts so much shorter than PyTorch's that it is equally long at the middle call.
    """
    if not (cache := {name: x.half().cpu().numpy() for name, x in inputs.items() if name in model.state}):
        first, *_ = model.tensors(inputs).values()
        return functools.partial(model.tensors, inputs), torch.as_tensor(first, device="cuda")
    given = {"tokens": inputs["tokens"].cpu().numpy()}
    result = torch.as_tensor(model(given | cache)["y"], device="cuda")
    model(given | {name: x[:, :, ROUNDS * CALLS // 2 :].copy() for name, x in cache.items()})
    return functools.partial(model.tensors, given), result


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
    torch._dynamo.config.recompile_limit = 64  # if it gave up on a decoder's later layers, they would run uncompiled
    torch.set_grad_enabled(False)
    networks, inputs, laid_out = prepared(Path(sys.argv[1]))
    inputs = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    print("ready", flush=True)
    artifacts = json.loads(input())
    graphs = ThreadPoolExecutor(1).submit(captured, networks, laid_out).result()
    steps, expected = {name: replay for name, (replay, _) in graphs.items()}, graphs["PyTorch"][1]
    steps["PyTorch"]()
    expected = expected[0] if isinstance(expected, tuple) else expected
    calls = {name: step_of(scons_tinygrad.load(path), inputs) for name, path in artifacts.items()}
    difference = (calls["ours"][1] - expected).abs().max() / expected.abs().max()
    steps |= {name: step for name, (step, _) in calls.items()}
    print(json.dumps(median_ms(steps) | {"difference": difference.item()}), flush=True)


if __name__ == "__main__":
    main()
