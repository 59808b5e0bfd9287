"""The norms beside the measured times of CANN's built-ins: `python -m tbe_ops.operators.norms.gains [CSV]`.

Our times are modelled. The model is too fast on large Adds, so each gain is also given with our time lengthened by as
much. CSV is another table of measurements, with the columns of the cycle model's measured.csv.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

from tbe_ops.emulator.cycles import calibration
from tbe_ops.emulator.cycles.calibration import LONG_US, MEASURED, Comparison
from tbe_ops.operators.norms.profile import profile

_FUNCTIONS = {"LayerNorm": "layer_norm", "RmsNorm": "rms_norm", "AddRmsNorm": "add_rms_norm"}
_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


def long_rows(ops: Iterable[str], path: Path = MEASURED) -> list[dict[str, str]]:
    return [row for row in calibration.read_all(path) if row["op"] in ops and float(row["microseconds"]) > LONG_US]


def bias() -> float:
    """How many times longer the large Adds took than the model says."""
    return geometric_mean(one.measured_us / one.modelled_us for one in calibration.compare(long_rows(["Add"])))


def compare(rows: Iterable[dict[str, str]]) -> Iterator[Comparison]:
    for row in rows:
        *outer, width = map(int, row["shapes"].split(";")[0].split("x"))
        shape, dtype = (math.prod(outer), width), _DTYPES[row["dtype"]]
        timing = profile(_FUNCTIONS[row["op"]], row["chip"], shape, dtype=dtype, weights="same").timing
        label = f"{row['chip']}, {dtype}, {shape[0]}×{width}"
        yield Comparison(row["op"], label, float(row["microseconds"]), timing.microseconds)


def _main(path: Path) -> None:
    factor, gains = bias(), defaultdict(list)
    print(f"| Operator | Case | Built-in, measured µs | Ours, modelled µs | Gain | If {factor:.2f}× slower |")
    print("|---|---|--:|--:|--:|--:|")
    for one in compare(long_rows(_FUNCTIONS, path)):
        gains[one.op].append(gain := one.measured_us / one.modelled_us)
        times = f"{one.measured_us:.1f} | {one.modelled_us:.1f}"
        print(f"| {one.op} | {one.shapes} | {times} | {gain:.2f}× | {gain / factor:.2f}× |")
    for op, each in gains.items():
        mean = geometric_mean(each)
        print(f"| {op} | geometric mean of {len(each)} | | | {mean:.2f}× | {mean / factor:.2f}× |")


if __name__ == "__main__":
    _main(Path(sys.argv[1]) if sys.argv[1:] else MEASURED)
