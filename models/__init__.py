"""The ONNX models: where the build finds them, and stand-ins for those that cannot be shipped."""
