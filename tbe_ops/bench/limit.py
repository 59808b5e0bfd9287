"""What the machine allows: a memory copy of as many bytes, or the product at the peak FMA rate."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np

from tbe_ops.bench.timing import Formulation
from tbe_ops.core.arrays import aligned


@contextmanager
def copies(traffic: int, threads: int) -> Iterator[list[Formulation]]:
    """Copies that read and write `traffic` bytes in all, into memory that is already mapped."""
    source, target = (aligned(np.ones(traffic // 2, np.uint8), np.dtype(np.uint8)) for _ in range(2))
    own, *others = zip(np.array_split(target, threads), np.array_split(source, threads), strict=True)
    with ThreadPoolExecutor(threads) as pool:

        def in_parallel() -> None:
            jobs = [pool.submit(np.copyto, *part) for part in others]
            np.copyto(*own)
            for job in jobs:
                job.result()

        yield [Formulation("one thread", partial(np.copyto, target, source)), Formulation("all threads", in_parallel)]
