"""`te`, the older name of `tbe`, which most published operators use."""
