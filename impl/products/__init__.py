"""The Cube product, and the activation in front of it."""
