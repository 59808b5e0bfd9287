"""A matmul with nothing fused into it, in TIK: the model's yardstick, never an operator.

It stands for a built-in, so it has its operands as it likes them. One that is not row-major lies in panels,
[panel, k1, tile, 16], and so does y, [panel, n1, tile rows, 16], which the Cube stores directly.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tbe_ops.core.chips import Chip
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.costs import FRACTAL
from tbe_ops.emulator.cycles.model import ModelledLaunch, built, time_fastest
from tbe_ops.emulator.emulation import current
from tbe_ops.emulator.tbe.tik.control import PIPE_MTE2
from tbe_ops.emulator.tbe.tik.program import BLOCK, TikProgram, round_up
from tbe_ops.emulator.tbe.tik_support import tik_dtypes
from tbe_ops.emulator.tbe.tvm_api import thread_axis

HALF, FLOAT = 2, 4
TILES_TRIED, SPLITS_TRIED = 4, 2
K_PARTS = (2, 3, 4, 6, 8)


class Product(NamedTuple):
    """x [m, k] times the transpose of w [n, k], both float16."""

    m: int
    k: int
    n: int
    x_row_major: bool = False
    w_row_major: bool = False
    out_dtype: str = "float16"


class Tiling(NamedTuple):
    m: int
    n: int
    l1_k: int
    l0_k: int
    splits: int  # of N, among cores
    resident: bool  # x's panel stays in L1
    k_parts: int = 1  # each is added to a float32 y atomically. Clearing y, and rounding it, are taken to be free
    staged: bool = False  # a tile leaves through UB, as the fused product's do, so that the Cube does not wait for HBM


def fastest(product: Product, *, x_cached: bool = False) -> ModelledLaunch:
    """The best time among the promising tilings. Call it inside `emulate`."""
    return time_fastest(traces(product), {}, cached=["x"] * x_cached)


def traces(product: Product, *, every_trick: bool = False) -> Iterator[Trace]:
    return (Trace(build(product, tiling)) for tiling in tilings(product, every_trick=every_trick))


def tilings(product: Product, *, every_trick: bool) -> list[Tiling]:
    """With `every_trick` it is the fused product's rival, which may split K and stage its tiles."""
    chip = current().chip
    ranked = promising(product, chip)
    if every_trick:
        ranked = [(rank, tiling._replace(staged=_gains_by_staging(product, tiling, chip))) for rank, tiling in ranked]
        counts = [parts for parts in K_PARTS if product.k % (parts * FRACTAL) == 0]
        split = sorted(promising(product, chip, parts)[0] for parts in counts)
        ranked += [each for each in split[:SPLITS_TRIED] if each[0] <= 1.15 * ranked[0][0]]
    return [tiling for _, tiling in ranked]


def _gains_by_staging(product: Product, tiling: Tiling, chip: Chip) -> bool:
    """Only where the next tile waits for the same accumulator. A relay's first use costs as much as a store."""
    tiles = math.ceil(product.m / tiling.m) * math.ceil(product.n / tiling.n)
    has_one_accumulator = 2 * tiling.m * tiling.n * FLOAT > chip.l0c_size
    fits_ub = tiling.m * tiling.n * (HALF if product.out_dtype == "float16" else FLOAT) <= chip.ub_size // 4 * 3
    return has_one_accumulator and fits_ub and tiles > chip.ai_cores * (4 if chip.cube_vector_split else 1)


def promising(product: Product, chip: Chip, k_parts: int = 1) -> list[tuple[float, Tiling]]:
    """The best tiles, each with its best splits of N, and the rough estimate that chose them."""
    m, k, n = (round_up(size, FRACTAL) for size in (product.m, product.k // k_parts, product.n))

    def estimate(tiling: Tiling) -> float:
        """Cycles for each k. It only has to rank."""
        group = math.ceil(math.ceil(n / tiling.n) / tiling.splits)
        tiles_a_core = math.ceil(math.ceil(m / tiling.m) * tiling.splits * k_parts / chip.ai_cores) * group / k_parts
        open_panels = min(math.ceil(m / tiling.m), math.ceil(chip.ai_cores / tiling.splits))
        keeps_x = tiling.resident or open_panels * tiling.m * k * HALF <= chip.l2_size // 3
        keeps_w = n * k * HALF <= chip.l2_size // 2
        from_l2 = tiling.n + tiling.m / (group if tiling.resident else 1)
        from_hbm = tiling.m / tiling.splits / (group if keeps_x else 1) + (0 if keeps_w else tiling.n / open_panels)
        load = HALF * max(from_l2 / chip.rates.l2_read, from_hbm / chip.rates.ddr_read)
        return tiles_a_core * (max(tiling.m * tiling.n / FRACTAL**3, load) + load / 8 + 16 / tiling.l0_k)

    families = set()
    for tile_m, tile_n, resident in itertools.product((32, 64, 96, 128, 256), range(32, 257, 32), (False, True)):
        tile_m, tile_n = min(tile_m, m), min(tile_n, n)
        room = (chip.l1_size - resident * tile_m * k * HALF) // (2 * HALF * (tile_n if resident else tile_m + tile_n))
        l0_k = 128 if 2 * HALF * 128 * max(tile_m, tile_n) <= chip.l0b_size else 64
        l1_k = min(1024, room // 128 * 128, round_up(k // 2, 128))  # whole packets of a row-major operand
        if l1_k > 0 and tile_m * tile_n * FLOAT <= chip.l0c_size:
            splits = range(1, min(math.ceil(n / tile_n), 2 * chip.ai_cores) + 1)
            family = (Tiling(tile_m, tile_n, l1_k, l0_k, count, resident, k_parts) for count in splits)
            families.add(tuple(sorted(family, key=estimate)[:SPLITS_TRIED]))
    best = sorted(families, key=lambda family: (estimate(family[0]), family))[:TILES_TRIED]
    ranked = [(estimate(tiling), tiling) for family in best for tiling in family]
    return [each for each in ranked if each[0] <= 1.15 * ranked[0][0]]


def build(product: Product, tiling: Tiling) -> TikProgram:
    return _Kernel(product, tiling).build()


class _Kernel:
    def __init__(self, product: Product, tiling: Tiling) -> None:
        from tbe import tik

        self.tik, self.kernel, self.chip = tik, tik.Tik(), current().chip
        if tiling.k_parts > 1:
            product = product._replace(out_dtype="float32")
        self.product, self.tiling = product, tiling
        self.padded_k, self.padded_n = round_up(product.k, FRACTAL), round_up(product.n, FRACTAL)
        self.part_k = product.k // tiling.k_parts
        self.x = self._operand("x", product.m, tiling.m, product.x_row_major)
        self.w = self._operand("w", product.n, tiling.n, product.w_row_major)
        self.y = self.kernel.Tensor(
            product.out_dtype,
            (round_up(product.m, tiling.m) * self.padded_n,),
            tik.scope_gm,
            "y",
            is_atomic_add=tiling.k_parts > 1,
        )

    def _operand(self, name: str, rows: int, tile: int, row_major: bool) -> Any:
        size = rows * self.product.k if row_major else round_up(rows, tile) * self.padded_k
        return self.kernel.Tensor("float16", (size,), self.tik.scope_gm, name)

    def build(self) -> TikProgram:
        kernel, tiling = self.kernel, self.tiling
        columns = math.ceil(self.product.n / tiling.n)
        group = math.ceil(columns / tiling.splits)
        items = math.ceil(self.product.m / tiling.m) * tiling.splits * tiling.k_parts
        cores = min(items, self.chip.ai_cores)
        if tiling.staged and self.chip.cube_vector_split:
            size = (cores * tiling.m * tiling.n,)
            self.relay = kernel.Tensor(self.product.out_dtype, size, self.tik.scope_gm, "relay", is_workspace=True)
        with kernel.for_range(0, cores, block_num=cores, dtype="int64") as core:
            self.core = core
            self._allocate()
            if tiling.k_parts > 1:
                kernel.set_atomic_add(self.product.out_dtype)
            with kernel.for_range(0, (items - core + cores - 1) // cores, dtype="int64") as turn:
                part, item = (number := turn * cores + core) % tiling.k_parts, number // tiling.k_parts
                self.first_k = part * self.part_k
                panel, first = item // tiling.splits, item % tiling.splits * group
                with kernel.for_range(0, group, dtype="int64") as step, kernel.if_scope(first + step < columns):
                    self.has_more = self.tik.any(
                        number + cores < items, self.tik.all(step + 1 < group, first + step + 1 < columns)
                    )
                    self._sized(panel, self.product.m, tiling.m, lambda m: self._tiles(panel, m, first + step, step))
        kernel.BuildCCE("plain_matmul", [self.x, self.w], [self.y])
        return built("plain_matmul")

    def _allocate(self) -> None:
        kernel, tik, tiling = self.kernel, self.tik, self.tiling
        x_size = tiling.m * (round_up(self.part_k, FRACTAL) if tiling.resident else 2 * tiling.l1_k)
        self.sum_slots = min(2, self.chip.l0c_size // (tiling.m * tiling.n * FLOAT))
        self.x_l1 = kernel.Tensor("float16", (x_size,), tik.scope_cbuf, "x_l1")
        self.w_l1 = kernel.Tensor("float16", (2 * tiling.n * tiling.l1_k,), tik.scope_cbuf, "w_l1")
        self.x_l0 = kernel.Tensor("float16", (2 * tiling.m * tiling.l0_k,), tik.scope_ca, "x_l0")
        self.w_l0 = kernel.Tensor("float16", (2 * tiling.n * tiling.l0_k,), tik.scope_cb, "w_l0")
        self.sums = kernel.Tensor("float32", (self.sum_slots * tiling.m * tiling.n,), tik.scope_cc, "sums")
        if tiling.staged:
            self.y_ub = kernel.Tensor(self.product.out_dtype, (tiling.m * tiling.n,), tik.scope_ubuf, "y_ub")
        self.l1_slot, self.l0_slot, self.sum_slot = (kernel.Scalar("int64", init_value=0) for _ in range(3))

    def _sized(self, index: Any, total: int, step: int, body: Callable[[int], None]) -> None:
        """Emit `body` with the size of piece `index` as a constant."""
        whole, tail = divmod(total, step)
        if not (whole and tail):
            body(tail or step)
            return
        with self.kernel.if_scope(index < whole):
            body(step)
        with self.kernel.else_scope():
            body(tail)

    def _tiles(self, panel: Any, m: int, column: Any, step: Any) -> None:
        self._sized(column, self.product.n, self.tiling.n, lambda n: self._tile(panel, m, column, n, step))

    def _tile(self, panel: Any, m: int, column: Any, n: int, step: Any) -> None:
        kernel, product, tiling = self.kernel, self.product, self.tiling
        rows, columns = round_up(m, FRACTAL), round_up(n, FRACTAL)
        sums = self.sums[self.sum_slot * tiling.m * tiling.n]

        def chunk(index: Any, k: int) -> None:
            start = index * tiling.l1_k
            x_at = start * rows if tiling.resident else self.l1_slot * tiling.m * tiling.l1_k
            w_at = self.l1_slot * tiling.n * tiling.l1_k
            with kernel.if_scope(step * int(tiling.resident) == 0):
                self._load(self.x_l1[x_at], self.x, product.x_row_major, panel, tiling.m, m, start, k)
            self._load(self.w_l1[w_at], self.w, product.w_row_major, column, tiling.n, n, start, k)
            with kernel.for_range(0, math.ceil(k / tiling.l0_k), dtype="int64") as part:
                offset = part * tiling.l0_k
                x, w = self.x_l1[x_at + offset * rows], self.w_l1[w_at + offset * columns]
                self._sized(part, k, tiling.l0_k, lambda k: self._multiply(sums, x, w, m, k, n, start + offset == 0))
            self.l1_slot.set_as(1 - self.l1_slot)

        with kernel.for_range(0, math.ceil(self.part_k / tiling.l1_k), dtype="int64") as index:
            self._sized(index, self.part_k, tiling.l1_k, lambda k: chunk(index, k))

        self._store(self.y[(panel * self.padded_n + column * tiling.n) * tiling.m], sums, rows, columns // FRACTAL)
        self.sum_slot.set_as((self.sum_slot + 1) % self.sum_slots)

    def _store(self, y: Any, sums: Any, rows: int, strips: int) -> None:
        kernel, tiling, narrow = self.kernel, self.tiling, self.product.out_dtype == "float16"
        row_blocks = FRACTAL * (HALF if narrow else FLOAT) // BLOCK
        gap = (tiling.m - rows) * row_blocks

        def drain(target: Any, gap: int) -> None:
            options = {"quantize_params": {"mode": "fp322fp16", "mode_param": None}} if narrow else None
            kernel.fixpipe(target, sums, strips, rows * FRACTAL * FLOAT // BLOCK, gap, 0, options)

        if not tiling.staged:
            drain(y, gap)
            return
        with kernel.if_scope(self.has_more):
            if self.chip.cube_vector_split:
                drain(relay := self.relay[self.core * tiling.m * tiling.n], 0)
                kernel.data_move(self.y_ub, relay, 0, 1, strips * rows * row_blocks, 0, 0)
            else:
                kernel.tensor_mov(self.y_ub, sums, "m", 1, strips * rows // FRACTAL, 0, 0)
            kernel.data_move(y, self.y_ub, 0, strips, rows * row_blocks, 0, gap)
        with kernel.else_scope():
            drain(y, gap)

    def _load(self, l1: Any, gm: Any, row_major: bool, panel: Any, tile: int, count: int, start: Any, k: int) -> None:
        """`count` rows of a panel, from column `start`, to [k1, rows, 16]."""
        rows, pitch, start = round_up(count, FRACTAL), self.product.k, self.first_k + start
        if row_major:
            source = gm[panel * tile * pitch + start]
            with self.kernel.new_stmt_scope():
                self.kernel.scope_attr(thread_axis("cce"), "coproc_scope", PIPE_MTE2)
                self.kernel.data_move_multi_nd2nz(l1, source, 1, count, k, 0, pitch, rows, 1, rows * FRACTAL)
        else:
            source = gm[(panel * self.padded_k + start) * tile]
            self.kernel.data_move(l1, source, 0, math.ceil(k / FRACTAL), rows, tile - rows, 0)

    def _multiply(self, sums: Any, x: Any, w: Any, m: int, k: int, n: int, is_first: Any) -> None:
        kernel, tiling = self.kernel, self.tiling
        m1, k1, n1 = (math.ceil(size / FRACTAL) for size in (m, k, n))
        x_at = self.l0_slot * tiling.m * tiling.l0_k
        w_l0 = self.w_l0[self.l0_slot * tiling.n * tiling.l0_k]
        if not tik_dtypes(self.chip, "load2dv2"):  # the first version has no gap in the destination
            for row in range(m1):
                kernel.load2dv1(self.x_l0[x_at + row * k1 * FRACTAL**2], x, row, k1, m1, 0)
            kernel.load2dv1(w_l0, w, 0, k1 * n1, 1, 0)
        else:
            for strip in range(k1):
                kernel.load2dv2(self.x_l0[x_at + strip * FRACTAL**2], x, strip * m1, m1, k1 - 1, 1, 0)
            kernel.load2dv2(w_l0, w, 0, k1 * n1, 0, 1, 0)
        with kernel.if_scope(is_first):
            kernel.mmad(sums, self.x_l0[x_at], w_l0, max(m, 2), k, n, 0)  # with m = 1 the Cube reads another layout
        with kernel.else_scope():
            kernel.mmad(sums, self.x_l0[x_at], w_l0, max(m, 2), k, n, 1)
        self.l0_slot.set_as(1 - self.l0_slot)
