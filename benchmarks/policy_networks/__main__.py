"""Exports a policy with PyTorch's exporter as it comes, and records what PyTorch itself computes.

Usage: python -m benchmarks.policy_networks FOLDER diffusion|smolvla unrolled|loop|parts
FOLDER gets the ONNX files and, last, FORM.npz with the inputs, PyTorch's actions and the bytes of the weights.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .diffusion import DiffusionPolicy
from .policy import Looped, Policy, Unrolled
from .smolvla import SmolVla

POLICIES = {"diffusion": DiffusionPolicy, "smolvla": SmolVla}


def export(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str], path: Path) -> None:
    examples = tuple(inputs.values())
    torch.onnx.export(module.eval(), examples, path, input_names=list(inputs), output_names=outputs, verbose=False)


def export_parts(policy: Policy, folder: Path) -> None:
    export(policy.encoder, policy.observations, [f"seen.{name}" for name in policy.context_names], folder / "see.onnx")
    context = zip((f"context.{name}" for name in policy.context_names), policy.encoder(*policy.observations.values()))
    inputs = {"sample": policy.noise, "step": torch.tensor(0), **dict(context)}
    export(policy.denoiser, inputs, ["denoised"], folder / "act.onnx")


def seeded(name: str) -> Policy:
    torch.manual_seed(0)
    policy = POLICIES[name]().eval().requires_grad_(False)
    # A new norm's weights are all ones and zeros, which a compiler would drop or store once. Trained ones are not.
    for module in policy.modules():
        if isinstance(module, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm):
            for parameter in module.parameters():
                parameter += torch.randn_like(parameter) * 0.1
    return policy


def main(folder: Path, name: str, form: str) -> None:
    policy = seeded(name)
    inputs = {"noise": policy.noise, **policy.observations}
    folder.mkdir(parents=True, exist_ok=True)
    if form == "parts":
        export_parts(policy, folder)
    else:
        export({"unrolled": Unrolled, "loop": Looped}[form](policy), inputs, ["action"], folder / f"{form}.onnx")
    action, weight_bytes = Unrolled(policy)(*inputs.values()), sum(own.nbytes for own in policy.parameters())
    np.savez(folder / f"{form}.npz", **inputs, action=action, weight_bytes=weight_bytes)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]), *sys.argv[2:])
