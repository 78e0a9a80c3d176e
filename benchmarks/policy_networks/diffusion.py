"""A diffusion policy for the PushT task: ResNet-18 and a spatial softmax, then a 1-D U-Net under ten DDIM steps."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .policy import Policy

FRAMES, PIXELS, KEYPOINTS = 2, 96, 32
STATE, ACTION, HORIZON = 2, 2, 64
WIDTHS, KERNEL, GROUPS, TIME_WIDTH = (512, 1024, 2048), 5, 8, 128
CONDITION = TIME_WIDTH + FRAMES * (2 * KEYPOINTS + STATE)
TRAINING_STEPS = 100


def normalised_conv2d(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(outputs // 16, outputs))


class ResNetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = normalised_conv2d(inputs, outputs, 3, stride)
        self.second = normalised_conv2d(outputs, outputs, 3, 1)
        self.shortcut = normalised_conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        blocks = itertools.starmap(ResNetBlock, itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
        self.backbone = nn.Sequential(normalised_conv2d(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks)
        self.heat_maps = nn.Conv2d(512, KEYPOINTS, 1)
        self.output = nn.Linear(2 * KEYPOINTS, 2 * KEYPOINTS)
        side = torch.linspace(-1, 1, PIXELS // 32)
        self.grid = nn.Buffer(torch.cartesian_prod(side, side))

    def forward(self, images: Tensor, state: Tensor) -> tuple[Tensor]:
        keypoints = self.heat_maps(self.backbone(images)).flatten(2).softmax(-1) @ self.grid
        features = self.output(keypoints.flatten(1)).relu()
        return (torch.cat([state, features], 1).reshape(1, -1),)


def conv1d_block(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv1d(inputs, outputs, KERNEL, padding=KERNEL // 2)
    return nn.Sequential(conv, nn.GroupNorm(GROUPS, outputs), nn.Mish())


class FilmBlock(nn.Module):
    """Two convolutions, between which the condition scales and shifts each channel."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = conv1d_block(inputs, outputs), conv1d_block(outputs, outputs)
        self.film = nn.Linear(CONDITION, 2 * outputs)
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.film(functional.mish(condition))[..., None].chunk(2, 1)
        return self.second(self.first(x) * scale + shift) + self.shortcut(x)


class Level(nn.Module):
    def __init__(self, inputs: int, outputs: int, resample: nn.Module) -> None:
        super().__init__()
        self.first, self.second, self.resample = FilmBlock(inputs, outputs), FilmBlock(outputs, outputs), resample

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        """Returns its result after the resampling, and before it."""
        x = self.second(self.first(x, condition), condition)
        return self.resample(x), x


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(
            nn.Linear(TIME_WIDTH, 4 * TIME_WIDTH), nn.Mish(), nn.Linear(4 * TIME_WIDTH, TIME_WIDTH)
        )
        pairs = list(itertools.pairwise((ACTION, *WIDTHS)))
        self.down = nn.ModuleList(
            Level(narrow, wide, nn.Conv1d(wide, wide, 3, 2, 1) if wide < WIDTHS[-1] else nn.Identity())
            for narrow, wide in pairs
        )
        self.middle = Level(WIDTHS[-1], WIDTHS[-1], nn.Identity())
        self.up = nn.ModuleList(
            Level(2 * wide, narrow, nn.ConvTranspose1d(narrow, narrow, 4, 2, 1)) for narrow, wide in pairs[:0:-1]
        )
        self.output = nn.Sequential(conv1d_block(WIDTHS[0], WIDTHS[0]), nn.Conv1d(WIDTHS[0], ACTION, 1))

    def forward(self, sample: Tensor, time: Tensor, context: Tensor) -> Tensor:
        half = TIME_WIDTH // 2
        angles = time[:, None] * torch.exp(torch.arange(half, device=time.device) * (-math.log(10000) / (half - 1)))
        condition = torch.cat([self.time(torch.cat([angles.sin(), angles.cos()], 1).to(sample.dtype)), context], 1)
        x, skips = sample.transpose(1, 2), []
        for level in self.down:
            x, skip = level(x, condition)
            skips.append(skip)
        x, _ = self.middle(x, condition)
        for level in self.up:
            x, _ = level(torch.cat([x, skips.pop()], 1), condition)
        return self.output(x).transpose(1, 2)


class Denoiser(nn.Module):
    """One step of DDIM under the squared-cosine schedule, which clips its estimate of the actions."""

    def __init__(self) -> None:
        super().__init__()
        self.network = UNet()
        times = torch.arange(Policy.steps - 1, -1, -1.0) * (TRAINING_STEPS // Policy.steps)
        signal = torch.cos(((times + 1) / TRAINING_STEPS + 0.008) / 1.008 * math.pi / 2) ** 2
        self.schedule = nn.Buffer(torch.stack([times, signal, torch.cat([signal[1:], torch.ones(1)])], 1))

    def forward(self, sample: Tensor, step: Tensor, context: Tensor) -> Tensor:
        time, signal, next_signal = self.schedule.index_select(0, step.reshape(1)).unbind(1)
        noise = self.network(sample, time, context)
        actions = ((sample - (1 - signal).sqrt() * noise) / signal.sqrt()).clamp(-1, 1)
        return next_signal.sqrt() * actions + (1 - next_signal).sqrt() * noise


class DiffusionPolicy(Policy):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.denoiser = Encoder(), Denoiser()
        self.observations = {"images": torch.rand(FRAMES, 3, PIXELS, PIXELS), "state": torch.randn(FRAMES, STATE)}
        self.noise, self.context_names = torch.randn(1, HORIZON, ACTION), ["features"]
