"""Finding, in cells that others wrote, what the operators compute."""
