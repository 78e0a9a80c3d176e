"""ONNX models and camera warps, each as a Graph."""
