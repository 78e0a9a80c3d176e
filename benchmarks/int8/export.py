"""Exports a trained classifier from Hugging Face. It needs torch, timm and transformers, and nothing of ours.

Usage: python export.py resnet50|vit_b FILE
"""

import sys

import timm
import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.ViTForImageClassification.from_pretrained(name, attn_implementation="eager")

    def forward(self, image):
        return self.model(image).logits


name, file = sys.argv[1:]
is_resnet = name == "resnet50"
model = timm.create_model("resnet50.a1_in1k", pretrained=True) if is_resnet else Logits("google/vit-base-patch16-224")
names = {"input_names": ["image"], "output_names": ["logits"]}
torch.onnx.export(model.eval(), torch.zeros(1, 3, 224, 224), file, opset_version=17, dynamo=False, **names)
