"""The model's error against other people's measurements: `python -m tbe_ops.emulator.cycles.calibration [CSV]`.

A measured time is that of CANN's built-in, and a modelled one that of our plain kernel, so the error includes the
difference between the two kernels. TIK's Cube has no bfloat16: float16 stands in for it.
"""

import csv
import math
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tbe_ops.emulator.cycles import plain_matmul, plain_vector
from tbe_ops.emulator.emulation import emulate

MEASURED = Path(__file__).with_name("measured.csv")
LONG_US = 20  # shorter kernels are mostly launch


class Comparison(NamedTuple):
    op: str
    shapes: str
    measured_us: float
    modelled_us: float

    @property
    def error(self) -> float:
        return self.modelled_us / self.measured_us - 1


def read_all(path: Path = MEASURED) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read(path: Path = MEASURED) -> list[dict[str, str]]:
    """The rows that a plain kernel can stand for."""
    rows = read_all(path)
    return [row for row in rows if row["op"] in ("Add", "Gelu", "MatMul") and row["dtype"] in ("fp16", "bf16")]


def compare(rows: Iterable[dict[str, str]]) -> Iterator[Comparison]:
    for row in rows:
        first, *others = ([int(size) for size in shape.split("x")] for shape in row["shapes"].split(";"))
        with emulate(row["chip"]):
            if row["op"] == "MatMul":
                timing = plain_matmul.fastest(plain_matmul.Product(first[0], first[1], others[0][0], True, True))
            elif row["op"] == "Add":
                timing = plain_vector.time_add(math.prod(first))
            else:
                timing = plain_vector.fastest_gelu(math.prod(first), row["note"].removeprefix("approximate="))
        yield Comparison(row["op"], row["shapes"], float(row["microseconds"]), timing.microseconds)


def median_error(comparisons: Iterable[Comparison]) -> float:
    return statistics.median(abs(comparison.error) for comparison in comparisons)


def _main(path: Path) -> None:
    comparisons = list(compare(read(path)))
    print("| Operator | Shapes | Measured µs | Modelled µs | Error |\n|---|---|--:|--:|--:|")
    for one in comparisons:
        print(f"| {one.op} | {one.shapes} | {one.measured_us:.1f} | {one.modelled_us:.1f} | {one.error:+.0%} |")
    for label, is_long in (("above", True), ("up to", False)):
        if group := [one for one in comparisons if (one.measured_us > LONG_US) == is_long]:
            print(f"\nMedian error of the {len(group)} cases {label} {LONG_US} µs: {median_error(group):.1%}")


if __name__ == "__main__":
    _main(Path(sys.argv[1]) if sys.argv[1:] else MEASURED)
