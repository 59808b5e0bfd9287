"""The CPU backend: an operator's compute, scheduled by its graph pattern and compiled to native code."""
