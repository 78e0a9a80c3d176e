"""What the back ends share in planning a graph: views of memory, calls of kernels, and their addresses."""
