"""Rewrites a float ONNX model with integer layers, and chooses the layers that must keep a higher precision."""
