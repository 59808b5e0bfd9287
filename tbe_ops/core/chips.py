"""The emulated chips, with the figures of CANN 8.1's platform configuration. Sizes are bytes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import MappingProxyType

from tbe_ops.core.errors import ArgumentError

KIB = 1024
MIB = 1024 * KIB

# The kinds of core, by CANN's AIC_version. Chips of one kind have the same buffers and take the same kernels.
C100, C220, M200, M300 = "AIC-C-100", "AIC-C-220", "AIC-M-200", "AIC-M-300"


@dataclass(frozen=True)
class MemoryRates:
    """Bytes per cycle for one core. A rate is listed even where the chip lacks the path."""

    ddr_read: int
    ddr_write: int
    l2_read: int
    l2_write: int
    l0c_to_ub: int
    ub_to_l2: int
    ub_to_ddr: int
    ub_to_l1: int
    l1_to_l0a: int = 512
    l1_to_l0b: int = 256
    l1_to_ub: int = 128


@dataclass(frozen=True)
class Chip:
    name: str
    short_name: str  # the family, by which a package files its op info
    core: str
    ai_cores: int
    vector_cores: int  # beside the AI Cores, or the vector halves of them where cube_vector_split is set
    clock_mhz: int
    ub_size: int
    l1_size: int
    l0c_size: int
    l2_size: int
    rates: MemoryRates
    l0a_size: int = 64 * KIB
    l0b_size: int = 64 * KIB
    cube_vector_split: bool = False

    @property
    def intrinsics(self) -> Mapping[str, frozenset[str]]:
        """Instruction name, without `Intrinsic_`, to its dtypes (or conversions, such as `f162f32`)."""
        return _dtype_table("intrinsic_dtypes.json", self.core)

    @property
    def dsl_dtypes(self) -> Mapping[str, frozenset[str]]:
        """`tbe.dsl` call to the dtypes that it takes under the unified scheduler."""
        return _dtype_table("dsl_dtypes.json", self.short_name)


@cache
def _dtype_table(file_name: str, key: str) -> Mapping[str, frozenset[str]]:
    """An entry with "like" lists only where it differs from the entry of that name."""
    table = json.loads((Path(__file__).parent / "tables" / file_name).read_text(encoding="utf-8"))
    base = table.get(table[key].pop("like", None), {})
    return MappingProxyType({name: frozenset(dtypes.split()) for name, dtypes in (base | table[key]).items()})


_RATES_910 = MemoryRates(
    ddr_read=32, ddr_write=32, l2_read=110, l2_write=86, l0c_to_ub=256, ub_to_l2=64, ub_to_ddr=64, ub_to_l1=128
)
_RATES_310P = MemoryRates(
    ddr_read=17, ddr_write=17, l2_read=114, l2_write=114, l0c_to_ub=512, ub_to_l2=114, ub_to_ddr=17, ub_to_l1=256
)
_RATES_310B = MemoryRates(
    ddr_read=17, ddr_write=17, l2_read=256, l2_write=128, l0c_to_ub=128, ub_to_l2=128, ub_to_ddr=128, ub_to_l1=128
)
_910B1 = Chip(
    name="Ascend910B1",
    short_name="Ascend910B",
    core=C220,
    ai_cores=24,
    vector_cores=48,
    clock_mhz=1850,
    ub_size=192 * KIB,
    l1_size=512 * KIB,
    l0c_size=128 * KIB,
    l2_size=192 * MIB,
    rates=_RATES_910,
    cube_vector_split=True,
)
_910A = Chip(
    name="Ascend910A",
    short_name="Ascend910",
    core=C100,
    ai_cores=32,
    vector_cores=0,
    clock_mhz=1000,
    ub_size=256 * KIB,
    l1_size=MIB,
    l0c_size=256 * KIB,
    l2_size=32 * MIB,
    rates=_RATES_910,
)
_310P3 = Chip(
    name="Ascend310P3",
    short_name="Ascend310P",
    core=M200,
    ai_cores=8,
    vector_cores=7,
    clock_mhz=1060,
    ub_size=256 * KIB,
    l1_size=MIB,
    l0c_size=256 * KIB,
    l2_size=16 * MIB,
    rates=_RATES_310P,
)
_310B1 = Chip(
    name="Ascend310B1",
    short_name="Ascend310B",
    core=M300,
    ai_cores=1,
    vector_cores=1,
    clock_mhz=1224,
    ub_size=248 * KIB,
    l1_size=MIB,
    l0c_size=128 * KIB,
    l2_size=4 * MIB,
    rates=_RATES_310B,
)
_910B2 = replace(_910B1, name="Ascend910B2", clock_mhz=1800)
_910B3 = replace(_910B2, name="Ascend910B3", ai_cores=20, vector_cores=40)
_910B4_1 = replace(_910B3, name="Ascend910B4-1", clock_mhz=1500, l2_size=168 * MIB)
_ATLAS_A3_TWINS = {"9362": _910B4_1, "9372": _910B3, "9381": _910B2, "9382": _910B2, "9391": _910B1, "9392": _910B1}

ONE_CHIP_PER_CORE = (_910B1, _910A, _310P3, _310B1)
CHIPS: Mapping[str, Chip] = MappingProxyType(
    {
        chip.name: chip
        for chip in (
            _910B1,
            _910B2,
            replace(_910B2, name="Ascend910B2C"),
            _910B3,
            replace(_910B4_1, name="Ascend910B4", l2_size=96 * MIB),
            _910B4_1,
            *(
                replace(twin, name=f"Ascend910_{model}", short_name="Ascend910_93")
                for model, twin in _ATLAS_A3_TWINS.items()
            ),
            _910A,
            replace(_910A, name="Ascend910B", ai_cores=30, clock_mhz=900),  # of the first generation: see find_chip
            replace(_910A, name="Ascend910ProA", clock_mhz=1100),
            replace(_910A, name="Ascend910ProB", ai_cores=30, clock_mhz=1150),
            replace(_910A, name="Ascend910PremiumA", clock_mhz=1220),
            replace(_310P3, name="Ascend310P1", ai_cores=10, vector_cores=8),
            _310P3,
            replace(_310P3, name="Ascend310P5", clock_mhz=800),
            replace(_310P3, name="Ascend310P7", clock_mhz=550),
            _310B1,
            replace(_310B1, name="Ascend310B2"),
            replace(_310B1, name="Ascend310B3"),
            replace(
                _310B1,
                name="Ascend310B4",
                clock_mhz=500,
                rates=replace(_RATES_310B, ddr_read=8, ddr_write=8, ub_to_ddr=64),
            ),
        )
    }
)
_BY_MODEL = {name.lower().removeprefix("ascend"): chip for name, chip in CHIPS.items() if name != "Ascend910B"}


def find_chip(name: str) -> Chip:
    """The chip called `name`, in any letter case and with or without "Ascend"."""
    model = name.lower().removeprefix("ascend") if isinstance(name, str) else None
    if model in _BY_MODEL:
        return _BY_MODEL[model]
    if family := ", ".join(chip.name for chip in _BY_MODEL.values() if chip.short_name.lower() == f"ascend{model}"):
        uses = "a family and for a first-generation chip" if model == "910b" else "a family"
        raise ArgumentError(f"soc {name!r} is ambiguous: CANN uses it for {uses}; choose one of {family}")
    known = ", ".join(chip.name for chip in _BY_MODEL.values())
    raise ArgumentError(f"soc {name!r} is not a known chip; choose one of {known}")
