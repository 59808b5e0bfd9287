"""Every constant of the cycle model. docs/cycle-model.md has the sources behind the letters:

[C] CANN's platform configuration, [K] mskpp, [M] msopmodeling, [P] a 310P3 owner's measurements.
"""

from dataclasses import dataclass

from tbe_ops.core.chips import C220, M200, Chip

# A near-empty Add takes 1.3 us on 1 core and 3.2 on 32 [M], of which its own instructions are 0.3.
LAUNCH_US = 0.95
LAUNCH_US_PER_BLOCK = 0.06

# [M] calls anything shorter a small packet. Assumed: a burst pays for each packet it touches, and L2 keeps packets.
PACKET_BYTES = 256

# Bytes a microsecond. A chip with no figure of its own is assumed to match the measured chip of its kind of core.
HBM_BY_CHIP = {"Ascend910B4": 1.06e6}  # 40 cores at 26.5 GB/s [M]
HBM_BY_CORE = {
    C220: 1.62e6,  # 48 cores of a 910B1 at 33.7 GB/s [M]
    M200: 0.169e6,  # a 128 MiB copy on a 310P3 [P]
}

MMAD_START_CYCLES = 2  # 8057 of 8192 operations a cycle over 128 fractal products [K]

VECTOR_START_CYCLES = 14  # [M]
VECTOR_RESULT_CYCLES = 18  # until a dependent instruction may start [M]
SLOW_RESULT_CYCLES = {  # [M]
    "vcadd": 32,
    **dict.fromkeys(("vsqrt", "vdiv"), 25),
    **dict.fromkeys(("vcgadd", "vexp"), 24),
    "vcmp": 22,
    **dict.fromkeys(("vcmax", "vcmin"), 21),
}
# Cycles a repeat in (16-bit, 32-bit) [K]; vcadd's 32-bit figure, vmax, vmin and vaxpy are [M]'s. Others take 1.
REPEAT_CYCLES = {
    **dict.fromkeys(("vadd", "vsub", "vmul", "vmax", "vmin", "vaxpy"), (2, 2)),
    **dict.fromkeys(("vexp", "vln", "vsqrt"), (4, 2)),
    "vdiv": (8, 4),
    "vcadd": (7, 7),
    "vcgadd": (7, 1),
    **dict.fromkeys(("vsel", "vcmp"), (2, 2)),  # [M]
    **dict.fromkeys(("vcmax", "vcmin"), (7, 7)),  # [M]'s vcmax
    **dict.fromkeys(("vmla", "vand"), (2, 2)),  # assumed: as other instructions with two sources
    "vcpadd": (7, 1),  # assumed: as vcgadd
    "vnchwconv": (2, 2),  # assumed: its 512 bytes at 256 a cycle
}


@dataclass(frozen=True)
class CopyPath:
    """One core's copy between two memories: `start + bytes / rate` cycles, and no fewer than `least`."""

    start: float
    rate: float
    miss_rate: float | None = None  # for the bytes that L2 has to fetch
    least: float = 0


def hbm_bytes_per_us(chip: Chip) -> float:
    """Reads and writes together, for the whole chip."""
    nominal = chip.rates.ddr_read * chip.ai_cores * chip.clock_mhz  # [C]
    return HBM_BY_CHIP.get(chip.name) or HBM_BY_CORE.get(chip.core, nominal)


def paths(chip: Chip) -> dict[tuple[str, str], CopyPath]:
    """By source and destination. `ND` is GM read through the row-major to fractal converter."""
    rates = chip.rates
    split = chip.cube_vector_split
    # Starts are a 910B1's time for 1 KiB [K], and miss rates are its rates from HBM [M]. No other chip has a source.
    to_l1 = CopyPath(177, 174 if split else rates.l2_read, miss_rate=73)
    to_gm = CopyPath(156, rates.ub_to_l2)
    return {
        ("GM", "UB"): CopyPath(235, 74 if split else rates.l2_read, miss_rate=55),
        ("GM", "L1"): to_l1,
        ("GM", "L0A"): to_l1,
        ("GM", "L0B"): to_l1,
        ("ND", "L1"): CopyPath(447, to_l1.rate, to_l1.miss_rate, least=763),  # [K]
        ("UB", "GM"): to_gm,
        ("L1", "GM"): to_gm,
        ("L0C", "GM"): CopyPath(0, 117 if split else rates.l2_write, least=83),  # [K]
        ("L1", "L0A"): CopyPath(2, 256 if split else rates.l1_to_l0a),  # [K] measures half of [C] on a 910B1
        ("L1", "L0B"): CopyPath(2, 128 if split else rates.l1_to_l0b),
        ("L1", "UB"): CopyPath(VECTOR_START_CYCLES, rates.l1_to_ub),
        ("UB", "L1"): CopyPath(VECTOR_START_CYCLES, rates.ub_to_l1),
        ("L0C", "UB"): CopyPath(VECTOR_START_CYCLES, rates.l0c_to_ub),
        ("UB", "L0C"): CopyPath(VECTOR_START_CYCLES, rates.l0c_to_ub),
        ("UB", "UB"): CopyPath(VECTOR_START_CYCLES, 256),  # one repeat a cycle
    }
