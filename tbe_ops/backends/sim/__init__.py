"""`backend="sim"`: an operator's CANN entry function, built for a chip on the stand-in, and run on simulated cores."""
