"""Puts faults into real models, one at a time, and counts those that verification catches."""
