"""GELU and the product after it."""
