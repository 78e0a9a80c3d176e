"""What Python adds to the C runtime on an NVIDIA GPU: quick uploads, and other libraries' arrays."""
