"""The loader. It needs numpy and tinygrad (for a thneed, pyopencl), and never SCons, onnx or a compiler."""
