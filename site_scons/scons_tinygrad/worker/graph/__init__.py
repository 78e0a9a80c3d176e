"""An ONNX model as a graph with fixed shapes and folded constants."""
