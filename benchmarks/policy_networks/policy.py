"""What the policies have in common, so that one exporter serves them all."""

import torch
from torch import Tensor, nn


class Policy(nn.Module):
    """An encoder that runs once, and a denoiser that then turns noise into actions in ten steps.

    `encoder` takes the observations and returns a tuple, the context. `denoiser` takes a sample, the step's number as
    an int64 scalar and the context, and returns the next sample.
    """

    steps = 10
    encoder: nn.Module
    denoiser: nn.Module
    observations: dict[str, Tensor]  # an example of each
    noise: Tensor
    context_names: list[str]


class Unrolled(nn.Module):
    """A whole policy with a Python loop, of which the exporter writes out every step."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, sample: Tensor, *observations: Tensor) -> Tensor:
        context = self.policy.encoder(*observations)
        for step in range(self.policy.steps):
            sample = self.policy.denoiser(sample, torch.full((), step, device=sample.device), *context)
        return sample


class Looped(nn.Module):
    """A whole policy with torch.while_loop, which the exporter writes as one Loop node."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, noise: Tensor, *observations: Tensor) -> Tensor:
        context = self.policy.encoder(*observations)

        def has_steps_left(step: Tensor, sample: Tensor) -> Tensor:
            return step < self.policy.steps

        def denoise(step: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
            return step + 1, self.policy.denoiser(sample, step, *context)

        return torch.while_loop(has_steps_left, denoise, (torch.tensor(0), noise))[1]
