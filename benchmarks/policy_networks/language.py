"""The layers of a Llama or a Gemma, written as Hugging Face's library writes them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) * 0.1)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def angles_at(positions: Tensor, head: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    angles = positions[:, None].float() / 10000 ** (torch.arange(0, head, 2, device=positions.device) / head)
    angles = torch.cat([angles, angles], -1)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotated(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cosines + torch.cat([-x[..., half:], x[..., :half]], -1) * sines


class Layer(nn.Module):
    has_room = False  # the cache's last row is free for a token, so that PyTorch need not copy it

    def __init__(
        self, width: int, hidden: int, heads: tuple[int, int, int], activation: Callable[[Tensor], Tensor]
    ) -> None:
        """`heads` has the number of query heads, that of key heads, and their size."""
        super().__init__()
        (self.heads, self.key_heads, self.head), self.activation = heads, activation
        self.norm, self.mlp_norm = RmsNorm(width), RmsNorm(width)
        self.query = nn.Linear(width, self.heads * self.head, bias=False)
        self.key, self.value = (nn.Linear(width, self.key_heads * self.head, bias=False) for _ in range(2))
        self.output = nn.Linear(self.heads * self.head, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(
        self,
        x: Tensor,
        angles: tuple[Tensor, Tensor],
        mask: Tensor | None = None,
        past: Sequence[Tensor] = (),
        *,
        is_causal: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns all the keys and values too."""
        normed = self.norm(x)
        projected = (projection(normed) for projection in (self.query, self.key, self.value))
        queries, keys, values = (own.unflatten(-1, (-1, self.head)).transpose(1, 2) for own in projected)
        queries, cache = rotated(queries, *angles), [rotated(keys, *angles), values]
        if past:
            cache = [self.joined(old, new) for old, new in zip(past, cache)]
        mixed = functional.scaled_dot_product_attention(queries, *cache, mask, is_causal=is_causal, enable_gqa=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(self.activation(self.gate(normed)) * self.up(normed)), cache

    def joined(self, old: Tensor, new: Tensor) -> Tensor:
        if not self.has_room:
            return torch.cat([old, new], 2)
        old[:, :, -1:] = new
        return old


class Decoder(nn.Module):
    """Has the sizes of Llama 3.2 1B. Returns the next token's logits, and each layer's cache with the new tokens."""

    def __init__(self, layers: int = 16, width: int = 2048, vocabulary: int = 128256) -> None:
        super().__init__()
        self.words = nn.Embedding.from_pretrained(torch.randn(vocabulary, width) * 0.02)
        self.layers = nn.ModuleList(Layer(width, 4 * width, (32, 8, 64), functional.silu) for _ in range(layers))
        self.norm = RmsNorm(width)

    def forward(self, tokens: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        """It takes a prompt and no cache, or one token and a cache."""
        x, cached = self.words(tokens), cache[0].shape[2] - int(self.layers[0].has_room) if cache else 0
        angles, present = angles_at(torch.arange(tokens.shape[1], device=x.device) + cached, 64, x.dtype), []
        for number, layer in enumerate(self.layers):
            x, own = layer(x, angles, past=cache[2 * number : 2 * number + 2], is_causal=not cache)
            present += own
        return functional.linear(self.norm(x[:, -1]), self.words.weight), *present
