"""The kernel of rotary position embedding."""
