"""The CPU optimiser: simplify, split into stages, fuse, lay out, write C, and link each stage into one kernel."""
