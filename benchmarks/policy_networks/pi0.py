"""pi0 with an empty prompt: SigLIP and Gemma run once, and a smaller Gemma attends to what they leave."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .language import Layer, RmsNorm, angles_at
from .policy import Policy
from .smolvla import VisionLayer

VIEWS, PIXELS, PATCH = 3, 224, 14
VISION_LAYERS, VISION_WIDTH, VISION_HEAD, VISION_MLP = 27, 1152, 72, 4304
LAYERS, HEADS = 18, (8, 1, 256)
TRUNK_WIDTH, TRUNK_MLP, EXPERT_WIDTH, EXPERT_MLP = 2048, 16384, 1024, 4096
STATE, ACTION, HORIZON = 32, 32, 50
PATCHES = (PIXELS // PATCH) ** 2
GELU = functools.partial(functional.gelu, approximate="tanh")


class Encoder(nn.Module):
    """Returns the state's token, and each layer's keys and values. Nothing reads the last layer's result."""

    def __init__(self, vision_layers: int, layers: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, VISION_WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(torch.randn(PATCHES, VISION_WIDTH) * 0.02)
        blocks = (VisionLayer(VISION_WIDTH, VISION_HEAD, VISION_MLP) for _ in range(vision_layers))
        self.vision = nn.Sequential(*blocks, nn.LayerNorm(VISION_WIDTH, 1e-6), nn.Linear(VISION_WIDTH, TRUNK_WIDTH))
        self.layers = nn.ModuleList(Layer(TRUNK_WIDTH, TRUNK_MLP, HEADS, GELU) for _ in range(layers))
        self.state = nn.Linear(STATE, EXPERT_WIDTH)

    def forward(self, images: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        x = self.vision(self.patches(images * 2 - 1).flatten(2).transpose(1, 2) + self.positions)
        x = x.reshape(1, VIEWS * PATCHES, TRUNK_WIDTH)
        angles = angles_at(torch.arange(VIEWS * PATCHES, device=x.device), HEADS[2], x.dtype)
        context = [self.state(state)[:, None]]
        for layer in self.layers:
            x, cache = layer(x, angles)
            context += cache
        return tuple(context)


class Denoiser(nn.Module):
    """One Euler step. The state sees the images and itself, and the actions see everything."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.actions = nn.Linear(ACTION, EXPERT_WIDTH)
        self.with_time = nn.Sequential(
            nn.Linear(2 * EXPERT_WIDTH, EXPERT_WIDTH), nn.SiLU(), nn.Linear(EXPERT_WIDTH, EXPERT_WIDTH)
        )
        self.layers = nn.ModuleList(Layer(EXPERT_WIDTH, EXPERT_MLP, HEADS, GELU) for _ in range(layers))
        self.velocity = nn.Sequential(RmsNorm(EXPERT_WIDTH), nn.Linear(EXPERT_WIDTH, ACTION))

    def forward(self, sample: Tensor, step: Tensor, state: Tensor, *cache: Tensor) -> Tensor:
        periods = 0.004 * 1000 ** torch.linspace(0, 1, EXPERT_WIDTH // 2, device=sample.device)
        phases = (1 - step / Policy.steps) * (2 * math.pi / periods)
        time = torch.cat([phases.sin(), phases.cos()]).to(sample.dtype).expand(1, HORIZON, -1)
        x = torch.cat([state, self.with_time(torch.cat([self.actions(sample), time], 2))], 1)
        seen = VIEWS * PATCHES
        places = torch.arange(seen + 1 + HORIZON, device=x.device)
        angles, mask = angles_at(places[seen:], HEADS[2], x.dtype), (places <= seen) | (places[seen:, None] > seen)
        for number, layer in enumerate(self.layers):
            x = layer(x, angles, mask, cache[2 * number : 2 * number + 2])[0]
        return sample - self.velocity(x[:, 1:]) / Policy.steps


class Pi0(Policy):
    def __init__(self, vision_layers: int = VISION_LAYERS, layers: int = LAYERS) -> None:
        super().__init__()
        self.encoder, self.denoiser = Encoder(vision_layers, layers), Denoiser(layers)
        self.observations = {"images": torch.rand(VIEWS, 3, PIXELS, PIXELS), "state": torch.randn(1, STATE)}
        self.noise = torch.randn(1, HORIZON, ACTION)
        self.context_names = ["state", *(f"{layer}.{part}" for layer in range(layers) for part in ("key", "value"))]
