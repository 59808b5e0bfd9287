"""What the four norms share."""
