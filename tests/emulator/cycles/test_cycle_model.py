"""The model on kernels small enough to time by hand."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles import calibration, constants
from tbe_ops.emulator.cycles.model import built, time_launch
from tbe_ops.emulator.emulation import emulate

MIB = 2**20
PIECE = 16384  # float16 values: 1024 blocks, 128 repeats


@contextmanager
def kernel(soc="Ascend910B2", cores=1, size=PIECE):
    """Inside, `k.t` is the Tik of one core. Afterwards `k.time()` times it."""
    with emulate(soc):
        from tbe import tik

        t = tik.Tik()
        k = SimpleNamespace(t=t, buffer=lambda name, scope=tik.scope_ubuf: t.Tensor("float16", [PIECE], scope, name))
        k.tik, k.x, k.y = tik, *(t.Tensor("float16", [size], tik.scope_gm, name) for name in "xy")
        k.ring = t.Tensor("float16", [2 * PIECE], tik.scope_gm, "ring", is_workspace=True)
        k.copy = lambda target, source: t.data_move(target, source, 0, 1, PIECE // 16, 0, 0)
        with t.for_range(0, cores, block_num=cores) as k.core:
            yield k
        t.BuildCCE("k", [k.x], [k.y])
        trace = Trace(built("k"))
    k.time = lambda **options: time_launch(trace, {}, **options)


def test_a_dependent_chain_adds_up():
    with kernel() as k:
        ub = k.buffer("ub")
        k.copy(ub, k.x)
        k.t.vexp(128, ub, ub, 128, 1, 1, 8, 8)
        k.copy(k.y, ub)
    timing = k.time()
    cycles = (235 + 32768 / 55) + (14 + 4 * 128 + 24) + (156 + 32768 / 64)
    assert timing.microseconds == pytest.approx(0.95 + 0.06 + cycles / 1800)
    assert timing.bytes_moved == {"GM>UB": 32768, "UB>GM": 32768}
    assert timing.hbm_bytes == 65536


def test_a_store_pays_one_write_back_even_where_a_load_left_the_packet_in_l2():
    with kernel() as k:
        ub = k.buffer("ub")
        k.copy(ub, k.y)
        k.copy(k.y, ub)
        k.copy(k.y, ub)
    assert k.time().hbm_bytes == 32768 + 32768


def test_nothing_overlaps_a_barrier():
    with kernel(cores=2) as k:
        k.copy(k.buffer("ub"), k.x)
        k.t.block_barrier_all()
        k.copy(k.buffer("l1", k.tik.scope_cbuf), k.x)
    before, *_, after = k.time().events
    assert after.start - before.end == pytest.approx(156 + 235)


def test_a_second_buffer_lets_the_pipes_overlap():
    def time(threads):
        with kernel(size=32 * PIECE) as k, k.t.for_range(0, 32, thread_num=threads) as index:
            ub = k.buffer("ub")
            k.copy(ub, k.x[index * PIECE])
            k.copy(k.y[index * PIECE], ub)
        return k.time()

    single, double = time(1), time(2)
    load, store = single.busy_us["vector MTE2"], single.busy_us["vector MTE3"]
    assert single.microseconds - single.launch_us == pytest.approx(load + store)
    assert double.microseconds - double.launch_us == pytest.approx(load + store / 32)


@pytest.mark.parametrize(("read_at", "overlap", "waits"), [(0, True, True), (PIECE, True, False), (PIECE, False, True)])
def test_the_cube_core_waits_for_the_ring_slot_it_reads(read_at, overlap, waits):
    with kernel() as k:
        k.copy(k.ring, k.buffer("ub"))
        k.copy(k.buffer("l1", k.tik.scope_cbuf), k.ring[read_at])
    store, load = k.time(overlap=overlap).events
    assert (store.pipe, load.pipe) == ("vector MTE3", "cube MTE2")
    assert load.start == (store.end if waits else 0)


def stream(soc, cores, pieces, *, shared, passes=1):
    with kernel(soc, cores, size=pieces * PIECE * (1 if shared else cores)) as k:
        with k.t.for_range(0, passes * pieces, thread_num=2) as index:
            ub = k.buffer("ub")
            k.copy(ub, k.x[(index % pieces + (0 if shared else k.core * pieces)) * PIECE])
        k.copy(k.ring, k.buffer("result"))
    return k.time()


def test_all_vector_cores_share_hbm():
    timing = stream("Ascend910B2", 48, 128, shared=False)
    assert (timing.cores, timing.bottleneck) == (48, "HBM")
    rate = timing.hbm_bytes / (timing.microseconds - timing.launch_us)
    assert rate == pytest.approx(constants.hbm_bytes_per_us(timing.chip), rel=0.01)


def test_cores_that_read_the_same_bytes_fetch_them_once():
    assert stream("Ascend310P3", 8, 256, shared=True).hbm_bytes == 8 * MIB + 8 * 2 * PIECE


@pytest.mark.parametrize(("pieces", "fetched_mib"), [(32, 8), (96, 48)])
def test_a_second_pass_is_free_only_if_l2_holds_the_first(pieces, fetched_mib):
    timing = stream("Ascend310P3", 8, pieces, shared=False, passes=2)
    assert timing.hbm_bytes == fetched_mib * MIB + 8 * 2 * PIECE


def test_blocks_beyond_the_cores_run_in_batches():
    one, two = (stream("Ascend310P3", blocks, 8, shared=False) for blocks in (8, 16))
    assert two.microseconds - two.launch_us == pytest.approx(2 * (one.microseconds - one.launch_us), rel=0.1)


def test_the_busiest_core_is_followed_and_idle_ones_take_no_bandwidth():
    with kernel(cores=8, size=8 * PIECE) as k, k.t.if_scope(k.core < 3), k.t.for_range(0, k.core + 1):
        k.copy(k.y[k.core * PIECE], k.buffer("ub"))
    timing = k.time()
    assert (timing.block, timing.cores, len(timing.events)) == (2, 3, 3)


def test_the_median_error_against_measured_kernels_is_under_a_quarter():
    rows = [row for row in calibration.read() if float(row["microseconds"]) > calibration.LONG_US]
    assert len(rows) > 20
    assert calibration.median_error(calibration.compare(rows)) < 0.25
