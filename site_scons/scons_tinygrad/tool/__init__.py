"""The SCons side. It never imports tinygrad, numpy or onnx, so that reading a build file stays fast."""
