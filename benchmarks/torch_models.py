"""Public networks with seeded weights, in float16 or bfloat16, for PyTorch to run and to export.

Usage: python -m benchmarks.torch_models FOLDER NAME...
"""

import functools
import sys
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional

from .policy_networks import act, diffusion, language, pi0, smolvla
from .policy_networks.policy import Looped, Unrolled


class Segmenter(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.network = getattr(torchvision.models.segmentation, name)(weights_backbone=None)

    def forward(self, image):
        return self.network(image)["out"]


class Depth(nn.Module):
    """Has the sizes of Depth Anything's small model: DINOv2, and a head that merges four of its layers."""

    def __init__(self):
        super().__init__()
        self.backbone = timm.create_model("vit_small_patch14_dinov2", init_values=0.5)
        resizing = nn.ConvTranspose2d(48, 48, 4, 4), nn.ConvTranspose2d(96, 96, 2, 2), nn.Identity(), conv(384, 384, 2)
        self.levels = nn.ModuleList(
            nn.Sequential(nn.Conv2d(384, width, 1), resize, conv(width, 64))
            for width, resize in zip((48, 96, 192, 384), resizing)
        )
        self.units = nn.ModuleList(nn.Sequential(nn.ReLU(), conv(64, 64), nn.ReLU(), conv(64, 64)) for _ in range(7))
        self.mixing, self.narrowing = nn.ModuleList(nn.Conv2d(64, 64, 1) for _ in range(4)), conv(64, 32)
        self.head = nn.Sequential(conv(32, 32), nn.ReLU(), nn.Conv2d(32, 1, 1))

    def forward(self, image):
        found = self.backbone.forward_intermediates(image, indices=[2, 5, 8, 11], norm=True, intermediates_only=True)
        levels, resized = [level(x) for level, x in zip(self.levels, found)], functional.interpolate
        x = levels[3]
        for number, side in enumerate((37, 74, 148, 296)):
            x = x + levels[3 - number] + self.units[3 + number](levels[3 - number]) if number else x
            x = self.mixing[number](resized(x + self.units[number](x), side, mode="bilinear", align_corners=True))
        return self.head(resized(self.narrowing(x), 518, mode="bilinear", align_corners=True))


class WhisperEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.start = nn.Sequential(nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1), nn.GELU())
        self.positions = nn.Parameter(torch.randn(1500, 384) * 0.1)
        self.layers = nn.Sequential(*(smolvla.VisionLayer(384, 64, 1536) for _ in range(4)), nn.LayerNorm(384))

    def forward(self, sound):
        return self.layers(self.start(sound).transpose(1, 2) + self.positions)


def conv(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, 1)


def on_a_picture(make, side):
    return lambda: (make(), {"x": torch.randn(1, 3, side, side)})


def from_timm(name, side, **settings):
    return on_a_picture(functools.partial(timm.create_model, name, **settings), side)


def whole(policy):
    return Unrolled(policy), {"noise": policy.noise, **policy.observations}


def decoder(tokens, cached, **sizes):
    made = language.Decoder(**sizes)
    cache = {f"past.{number}": torch.randn(1, 8, cached, 64) for number in range(2 * len(made.layers) * bool(cached))}
    return made, {"tokens": torch.randint(1000, (1, tokens)), **cache}


SMALL = {
    **{name: from_timm(name, 224) for name in ("resnet18", "resnet50", "mobilenetv3_large_100")},
    "fastvit_t8": from_timm("fastvit_t8", 256),
    **{name: from_timm(name, 224) for name in ("vit_small_patch16_224", "convnext_tiny")},
    "lraspp": on_a_picture(functools.partial(Segmenter, "lraspp_mobilenet_v3_large"), 512),
}
LARGE = {
    "act": lambda: (act.Act(), {"images": torch.rand(act.VIEWS, 3, 480, 640), "state": torch.randn(1, act.JOINTS)}),
    "diffusion": lambda: whole(diffusion.DiffusionPolicy()),
    "depth": on_a_picture(Depth, 518),
    "whisper_encoder": lambda: (WhisperEncoder(), {"sound": torch.randn(1, 80, 3000)}),
    "vit_base_512": from_timm("vit_base_patch16_224", 512, img_size=512),
    "fcn_resnet50": on_a_picture(functools.partial(Segmenter, "fcn_resnet50"), 512),
    "decoder_prefill": functools.partial(decoder, 512, 0),
    "decoder_token": functools.partial(decoder, 1, 511),
}
# torch.compile would take many minutes for these, so only plain PyTorch is timed beside them.
POLICIES = {"smolvla": lambda: whole(smolvla.SmolVla()), "pi0": lambda: whole(pi0.Pi0())}
POLICIES |= {f"{name}_bf16": make for name, make in POLICIES.items()}
MODELS = SMALL | LARGE | POLICIES


def network(name):
    """As it would be deployed. Its batch norms have seen some pictures, so that no layer's values fade or overflow."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        made, inputs = MODELS[name]()
    batch_norms = [layer for layer in made.modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in batch_norms:
        layer.momentum = None
        nn.init.uniform_(layer.weight, 0.2, 0.6)  # some start at zero, which would switch their branch off
    with torch.no_grad():
        if batch_norms:
            made.train()(*(torch.cat([x, torch.randn_like(x)]) if len(inputs) == 1 else x for x in inputs.values()))
        # A new norm's weights are all ones and zeros, which a compiler would drop. Trained ones are not.
        for layer in made.modules():
            for parameter in layer.parameters() if isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.RMSNorm) else ():
                parameter += torch.randn_like(parameter) * 0.1
    dtype = torch.bfloat16 if name.endswith("_bf16") else torch.float16
    made = timm.utils.reparameterize_model(made.eval(), inplace=True).to(dtype).requires_grad_(False)
    return made, {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}


def export(name, path):
    made, inputs = network(name)
    if name not in SMALL:  # the newer exporter computes nothing, and a loop's counter is on the CPU
        made, inputs = made.cpu(), {key: x.cpu() for key, x in inputs.items()}
    settings = {"opset_version": 17, "dynamo": False} if name in SMALL else {"verbose": False}
    if cache := [key for key in inputs if key.startswith("past.")]:
        settings["dynamic_shapes"] = (None, ({2: torch.export.Dim("cached", max=4096)},) * len(cache))
    made = Looped(made.policy).eval() if isinstance(made, Unrolled) else made  # which is ten times as quick to export
    names = {"input_names": list(inputs), "output_names": ["y", *(key.replace("past", "present") for key in cache)]}
    torch.onnx.export(made, tuple(inputs.values()), path, **names, **settings)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1], f"{name}.onnx"))
