"""Deciding whether an artifact is right: samples, references, and the limits between them."""
