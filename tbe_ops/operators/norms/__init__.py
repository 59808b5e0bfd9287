"""LayerNorm and RMSNorm, with and without a residual sum."""
