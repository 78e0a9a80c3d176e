"""ACT: a ResNet-18 on two views, a transformer's encoder, and one decoder layer with a query for each action."""

import torch
import torchvision
from torch import Tensor, nn

VIEWS, HEIGHT, WIDTH_IN_PIXELS = 2, 480, 640
WIDTH, HEADS, HIDDEN, LAYERS, QUERIES, JOINTS = 512, 8, 3200, 4, 100, 14
TOKENS = 2 + VIEWS * (HEIGHT // 32) * (WIDTH_IN_PIXELS // 32)


class Attending(nn.Module):
    """Positions are added to the queries and the keys, and the norm comes after."""

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(WIDTH, HEADS), nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, positions: Tensor, source: Tensor, source_positions: Tensor) -> Tensor:
        return self.norm(x + self.attention(x + positions, source + source_positions, source, need_weights=False)[0])


class Feeding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.mlp(x))


class Act(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(*[*torchvision.models.resnet18().children()][:-2], nn.Conv2d(512, WIDTH, 1))
        self.state, self.action = nn.Linear(JOINTS, WIDTH), nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, JOINTS))
        self.latent, self.positions, self.queries = (
            nn.Parameter(torch.randn(n, 1, WIDTH)) for n in (1, TOKENS, QUERIES)
        )
        self.attending = nn.ModuleList(Attending() for _ in range(LAYERS + 2))
        self.feeding = nn.ModuleList(Feeding() for _ in range(LAYERS + 1))

    def forward(self, images: Tensor, state: Tensor) -> Tensor:
        pixels = self.backbone(images).permute(0, 2, 3, 1).reshape(-1, 1, WIDTH)
        x = torch.cat([self.latent, self.state(state)[None], pixels])
        for layer in range(LAYERS):
            x = self.feeding[layer](self.attending[layer](x, self.positions, x, self.positions))
        start = torch.zeros_like(self.queries)
        actions = self.attending[-2](start, self.queries, start, self.queries)
        return self.action(self.feeding[-1](self.attending[-1](actions, self.queries, x, self.positions)))
