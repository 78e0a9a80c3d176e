"""The graph, its primitives, and the expression trees of elementwise work."""
