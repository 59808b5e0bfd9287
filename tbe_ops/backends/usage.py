"""Counts of what this process has run."""

from collections import defaultdict
from typing import Any

import numpy as np

from tbe_ops.backends.cpu.kernels import compilation_count

# Calls, rows and nanoseconds, by operator. The launcher adds to them in place.
counters: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(3, np.int64))


def stats() -> dict[str, Any]:
    """Kernels compiled by this process, and the calls of each operator it has used.

    The latency covers allocating the results and running the kernel, not compiling it.
    """
    operators = {}
    for name, totals in sorted(counters.copy().items()):
        calls, rows, nanoseconds = totals.tolist()
        if calls:
            operators[name] = {"calls": calls, "mean_rows": rows / calls, "mean_latency_us": nanoseconds / calls / 1e3}
    return {"compilations": compilation_count(), "operators": operators}
