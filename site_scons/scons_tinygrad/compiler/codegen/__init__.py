"""What the back ends share in writing C: expressions, and the types that kernels compute in."""
