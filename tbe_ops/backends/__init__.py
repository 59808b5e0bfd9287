"""From a call to its result: on the CPU, or on a simulated chip."""
