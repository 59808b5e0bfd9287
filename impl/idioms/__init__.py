"""Idioms that the TIK kernels share."""
