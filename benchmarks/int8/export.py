"""Exports a trained classifier from Hugging Face. It needs torch and transformers, and nothing of ours.

Usage: python export.py resnet50|vit_b FILE
"""

import sys

import torch
import transformers

REPOSITORIES = {"resnet50": "microsoft/resnet-50", "vit_b": "google/vit-base-patch16-224"}


class Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager")

    def forward(self, image):
        return self.model(image).logits


name, file = sys.argv[1:]
names = {"input_names": ["image"], "output_names": ["logits"]}
model = Logits(REPOSITORIES[name]).eval()
torch.onnx.export(model, torch.zeros(1, 3, 224, 224), file, opset_version=17, dynamo=False, **names)
