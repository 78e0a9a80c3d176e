"""Public networks from timm and torchvision, with seeded weights, for PyTorch to run and to export.

Usage: python -m benchmarks.torch_models FOLDER NAME...
"""

import sys
from pathlib import Path

import timm
import torch
import torchvision

# Each with the side of its picture.
MODELS = {
    "resnet18": 224,
    "resnet50": 224,
    "mobilenetv3_large_100": 224,
    "fastvit_t8": 256,
    "vit_small_patch16_224": 224,
    "convnext_tiny": 224,
    "lraspp": 512,
}


class Segmenter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def forward(self, image):
        return self.network(image)["out"]


def network(name):
    """As it would be deployed. Its batch norms have seen some pictures, so that no layer's values fade or overflow."""
    torch.manual_seed(0)
    made, side = Segmenter() if name == "lraspp" else timm.create_model(name), MODELS.get(name, 224)
    for layer in made.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            torch.nn.init.uniform_(layer.weight, 0.2, 0.6)  # some start at zero, which would switch their branch off
    with torch.no_grad():
        made.train()(torch.randn(2, 3, side, side))
    return timm.utils.reparameterize_model(made.eval()).half(), torch.randn(1, 3, side, side).half()


def export(name, path):
    made, picture = network(name)
    if torch.cuda.is_available():
        made, picture = made.cuda(), picture.cuda()
    torch.onnx.export(made, (picture,), path, input_names=["x"], output_names=["y"], opset_version=17, dynamo=False)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1], f"{name}.onnx"))
