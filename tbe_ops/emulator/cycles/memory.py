"""What the cores share: bandwidth, and the L2 cache."""

from bisect import bisect_right

import numpy as np


class Channel:
    """One core's share of a shared link. Earlier bookings keep their place; later ones fill the gaps."""

    def __init__(self, bytes_per_cycle: float) -> None:
        self.bytes_per_cycle = bytes_per_cycle
        self.bytes = 0.0
        self._starts: list[float] = []  # busy spans, in order and disjoint
        self._ends: list[float] = []

    def book(self, start: float, size: float) -> float:
        """When `size` bytes, offered at `start`, have passed."""
        if not size:
            return start
        self.bytes += size
        needed = size / self.bytes_per_cycle
        first = last = bisect_right(self._ends, start)
        now = start
        while last < len(self._starts) and self._starts[last] < now + needed:
            needed -= max(0.0, self._starts[last] - now)
            start, now = min(start, self._starts[last]), self._ends[last]
            last += 1
        self._starts[first:last] = [start]
        self._ends[first:last] = [now + needed]
        return now + needed


class Cache:
    """A least-recently-used L2, seen from one core whose neighbours do as it does."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._last_use: dict[str, np.ndarray] = {}  # for each packet of a tensor, the number of an access; 0 is never
        self._dirty: dict[str, np.ndarray] = {}
        self._footprints: dict[str, float] = {}
        self._held = [0.0]  # by access: the bytes that it was the last to use
        self._oldest = 1
        self._used = 0.0

    def add(self, tensor: str, packets: int, footprint: float) -> None:
        """Each packet that this core touches stands for `footprint` bytes of L2, its neighbours' included."""
        self._last_use[tensor] = np.zeros(packets, np.int32)
        self._dirty[tensor] = np.zeros(packets, bool)
        self._footprints[tensor] = footprint

    def touch(self, tensor: str, packets: np.ndarray, writes: bool = False) -> int:
        """Use distinct packets of a tensor. Return how many must be fetched or, for a store, newly written back."""
        last_use, footprint = self._last_use[tensor], self._footprints[tensor]
        before = last_use[packets]
        present = before[before >= self._oldest]
        if present.size:
            for access, count in zip(*np.unique(present, return_counts=True), strict=True):
                self._held[access] -= int(count) * footprint
        absent = packets.size - present.size
        was_dirty = self._dirty[tensor][packets] & (before >= self._oldest)
        self._dirty[tensor][packets] = was_dirty | writes
        last_use[packets] = len(self._held)
        self._held.append(packets.size * footprint)
        self._used += absent * footprint
        while self._used > self._capacity and self._oldest < len(self._held):
            self._used -= self._held[self._oldest]
            self._oldest += 1
        return packets.size - int(was_dirty.sum()) if writes else absent
