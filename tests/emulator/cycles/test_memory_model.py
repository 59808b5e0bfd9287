"""Shared links, the L2 model, and how bursts become packets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbe_ops.emulator.cycles.costs import packets
from tbe_ops.emulator.cycles.memory import Cache, Channel
from tbe_ops.emulator.tbe.tik.program import Pattern


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 12)), max_size=20))
def test_a_channel_gives_each_booking_the_first_free_cycles(bookings):
    channel, taken = Channel(bytes_per_cycle=2), set()
    for start, cycles in bookings:
        free = [cycle for cycle in range(start, 400) if cycle not in taken][:cycles]
        taken.update(free)
        assert channel.book(start, 2 * cycles) == free[-1] + 1


@given(st.lists(st.integers(0, 9), max_size=60))
def test_the_cache_evicts_the_least_recently_used(accesses):
    cache, recent = Cache(capacity=4 * 256), []
    cache.add("t", 10, footprint=256)
    for packet in accesses:
        assert cache.touch("t", np.array([packet])) == (packet not in recent)
        recent = [*(other for other in recent if other != packet), packet][-4:]


@pytest.mark.parametrize(("cores", "second_pass_misses"), [(1, 0), (2, 4)])
def test_the_neighbours_data_takes_room_too(cores, second_pass_misses):
    cache = Cache(capacity=6 * 256)
    cache.add("t", 4, footprint=256 * cores)
    misses = [cache.touch("t", np.array([packet % 4])) for packet in range(8)]
    assert sum(misses[4:]) == second_pass_misses


@pytest.mark.parametrize(
    ("run", "steps", "misalignment", "distinct", "requests"),
    [
        (32, ((16, 32),), 0, [0, 1], 2),
        (32, ((8, 64),), 0, [0, 1], 8),
        (256, ((2, 1024),), 0, [0, 4], 2),
        (256, ((2, 1024),), 32, [0, 1, 4, 5], 4),
    ],
)
def test_short_and_misaligned_bursts_pay_for_whole_packets(run, steps, misalignment, distinct, requests):
    found = packets(Pattern(0, 0, run, steps), misalignment)
    assert (found.distinct.tolist(), found.requests) == (distinct, requests)
