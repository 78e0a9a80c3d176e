"""Runs the CUDA back end's artifacts through NVIDIA's driver."""

# Under this key of its extras, such a pickle holds `format`, `overlaps`, and `machine_code` by the hash of its PTX.
EXTRAS_KEY, FORMAT = "cuda", 1
