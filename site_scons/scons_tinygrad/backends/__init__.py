"""Each back end turns an optimised graph into a Program and its kernels. choice.py says which one a target gets."""
