"""Rewrites from a Graph to a Graph that computes the same. One file for each."""
