"""A stand-in for CANN's `tbe` package. It may refuse what CANN accepts, never the reverse."""
