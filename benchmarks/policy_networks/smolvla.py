"""SmolVLA: a vision transformer and a language model run once, and an action expert attends to what they leave."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .policy import Policy

VIEWS, PIXELS, PATCH, SHUFFLE = 2, 512, 16, 4
VISION_LAYERS, VISION_WIDTH, VISION_MLP = 12, 768, 3072
LAYERS, HEADS, KEY_HEADS, HEAD = 16, 15, 5, 64
TRUNK_WIDTH, TRUNK_MLP, VOCABULARY, WORDS = 960, 2560, 49280, 48
EXPERT_WIDTH, EXPERT_MLP = 720, 2048
STATE, ACTION, HORIZON = 32, 32, 50
PATCHES = PIXELS // PATCH
IMAGE_TOKENS = VIEWS * (PATCHES // SHUFFLE) ** 2


def split_heads(x: Tensor, head: int = HEAD) -> Tensor:
    return x.unflatten(-1, (-1, head)).transpose(1, 2)


def rotated(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, :, None] / 10000 ** (torch.arange(HEAD // 2, device=x.device) * (2 / HEAD))
    (first, second), cosines, sines = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1).to(x.dtype)


def attention(queries: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor) -> Tensor:
    keys, values = (x[:, :, None].expand(-1, -1, HEADS // KEY_HEADS, -1, -1).flatten(1, 2) for x in (keys, values))
    scores = torch.where(is_visible[:, None], queries @ keys.transpose(2, 3) * HEAD**-0.5, torch.finfo(keys.dtype).min)
    return (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)


class VisionLayer(nn.Module):
    def __init__(self, width: int = VISION_WIDTH, head: int = HEAD, hidden: int = VISION_MLP) -> None:
        super().__init__()
        self.norm, self.head = nn.LayerNorm(width, 1e-6), head
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, 1e-6), nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        heads = [split_heads(projection(normed), self.head) for projection in (self.query, self.key, self.value)]
        x = x + self.output(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Vision(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, VISION_WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(torch.randn(PATCHES**2, VISION_WIDTH) * 0.02)
        self.layers = nn.Sequential(*(VisionLayer() for _ in range(VISION_LAYERS)), nn.LayerNorm(VISION_WIDTH, 1e-6))
        self.connector = nn.Linear(VISION_WIDTH * SHUFFLE**2, TRUNK_WIDTH, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        x = self.layers(self.patches(images * 2 - 1).flatten(2).transpose(1, 2) + self.positions)
        blocks = x.reshape(VIEWS, PATCHES // SHUFFLE, SHUFFLE, PATCHES // SHUFFLE, SHUFFLE * VISION_WIDTH)
        return self.connector(blocks.transpose(2, 3).reshape(1, IMAGE_TOKENS, -1))


class KeysAndValues(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.key, self.value = (nn.Linear(width, KEY_HEADS * HEAD, bias=False) for _ in range(2))

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return rotated(split_heads(self.key(x)), positions), split_heads(self.value(x))


class Mixer(nn.Module):
    """The rest of a layer once its keys and values are known: the attention, and a SwiGLU."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.query, self.output = nn.Linear(width, HEADS * HEAD, bias=False), nn.Linear(HEADS * HEAD, width, bias=False)
        self.norm = nn.RMSNorm(width, 1e-5)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, normed: Tensor, positions: Tensor, *keys_values_and_mask: Tensor) -> Tensor:
        x = x + self.output(attention(rotated(split_heads(self.query(normed)), positions), *keys_values_and_mask))
        normed = self.norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Encoder(nn.Module):
    """Returns which tokens are not padding, and each layer's keys and values. Nothing reads the last layer's result."""

    def __init__(self) -> None:
        super().__init__()
        self.vision, self.state = Vision(), nn.Linear(STATE, TRUNK_WIDTH)
        self.words = nn.Embedding.from_pretrained(torch.randn(VOCABULARY, TRUNK_WIDTH) * 0.02)
        self.norms = nn.ModuleList(nn.RMSNorm(TRUNK_WIDTH, 1e-5) for _ in range(LAYERS))
        self.caches = nn.ModuleList(KeysAndValues(TRUNK_WIDTH) for _ in range(LAYERS))
        self.mixers = nn.ModuleList(Mixer(TRUNK_WIDTH, TRUNK_MLP) for _ in range(LAYERS - 1))

    def forward(self, images: Tensor, words: Tensor, word_mask: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        scale = math.sqrt(TRUNK_WIDTH)
        x = torch.cat([self.vision(images) * scale, self.words(words) * scale, self.state(state)[:, None]], 1)
        is_real = functional.pad(word_mask, (IMAGE_TOKENS, 1), value=True)
        positions = is_real.cumsum(1) - 1
        # The images and the words see each other, and only the state sees the state.
        block = torch.arange(x.shape[1], device=x.device) // (x.shape[1] - 1)
        is_visible = (block[None] <= block[:, None]) & is_real[:, None] & is_real[:, :, None]
        context = [is_real]
        for layer in range(LAYERS):
            normed = self.norms[layer](x)
            context += self.caches[layer](normed, positions)
            if layer < LAYERS - 1:
                x = self.mixers[layer](x, normed, positions, *context[-2:], is_visible)
        return tuple(context)


class SelfAttendingLayer(nn.Module):
    """Each action attends to the trunk's tokens, and to the actions up to itself."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.cache = nn.RMSNorm(EXPERT_WIDTH, 1e-5), KeysAndValues(EXPERT_WIDTH)
        self.mixer = Mixer(EXPERT_WIDTH, EXPERT_MLP)

    def forward(self, x: Tensor, is_real: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        order, normed = torch.arange(HORIZON, device=x.device)[None], self.norm(x)
        positions = is_real.sum(1, keepdim=True) + order
        own_keys, own_values = self.cache(normed, positions)
        is_visible = torch.cat([is_real[:, None].expand(-1, HORIZON, -1), order[:, None] <= order[:, :, None]], 2)
        keys, values = torch.cat([keys, own_keys], 2), torch.cat([values, own_values], 2)
        return self.mixer(x, normed, positions, keys, values, is_visible)


class CrossAttendingLayer(nn.Module):
    """Each action attends to projections of the trunk's keys and values, which are the same at every step."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.mixer = nn.RMSNorm(EXPERT_WIDTH, 1e-5), Mixer(EXPERT_WIDTH, EXPERT_MLP)
        self.key, self.value = (nn.Linear(KEY_HEADS * HEAD, KEY_HEADS * HEAD, bias=False) for _ in range(2))

    def forward(self, x: Tensor, is_real: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys = split_heads(self.key(keys.transpose(1, 2).flatten(2)))
        values = split_heads(self.value(values.transpose(1, 2).flatten(2)))
        return self.mixer(x, self.norm(x), torch.arange(HORIZON, device=x.device)[None], keys, values, is_real[:, None])


class Denoiser(nn.Module):
    """One Euler step along the flow, whose time runs from 1 to 0."""

    def __init__(self) -> None:
        super().__init__()
        self.actions = nn.Linear(ACTION, EXPERT_WIDTH)
        self.with_time = nn.Sequential(
            nn.Linear(2 * EXPERT_WIDTH, EXPERT_WIDTH), nn.SiLU(), nn.Linear(EXPERT_WIDTH, EXPERT_WIDTH)
        )
        self.layers = nn.ModuleList((SelfAttendingLayer, CrossAttendingLayer)[layer % 2]() for layer in range(LAYERS))
        self.velocity = nn.Sequential(nn.RMSNorm(EXPERT_WIDTH, 1e-5), nn.Linear(EXPERT_WIDTH, ACTION))
        self.periods = nn.Buffer(0.004 * 1000 ** torch.linspace(0, 1, EXPERT_WIDTH // 2))

    def forward(self, sample: Tensor, step: Tensor, is_real: Tensor, *cache: Tensor) -> Tensor:
        angles = (1 - step / Policy.steps) * (2 * math.pi / self.periods)
        time = torch.cat([angles.sin(), angles.cos()]).to(sample.dtype).expand(1, HORIZON, -1)
        x = self.with_time(torch.cat([self.actions(sample), time], 2))
        for number, layer in enumerate(self.layers):
            x = layer(x, is_real, cache[2 * number], cache[2 * number + 1])
        return sample - self.velocity(x) / Policy.steps


class SmolVla(Policy):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.denoiser = Encoder(), Denoiser()
        self.observations = {
            "images": torch.rand(VIEWS, 3, PIXELS, PIXELS),
            "words": torch.randint(VOCABULARY, (1, WORDS)),
            "word_mask": torch.arange(WORDS)[None] < 12,
            "state": torch.randn(1, STATE),
        }
        self.noise = torch.randn(1, HORIZON, ACTION)
        self.context_names = ["is_real", *(f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value"))]
