import configparser
import os
from dataclasses import asdict
from pathlib import Path

import pytest

from tbe_ops.core.chips import CHIPS, ONE_CHIP_PER_CORE, find_chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.deploy.cases import chip_cases
from tbe_ops.emulator import emulate


@pytest.mark.parametrize("name", ["Ascend910B2", "ascend910b2", "910B2"])
def test_spellings_of_a_chip(name):
    assert find_chip(name) is CHIPS["Ascend910B2"]


@pytest.mark.parametrize("name", ["Ascend910B", "910b"])
def test_the_bare_910b_is_ambiguous(name):
    with pytest.raises(ArgumentError, match=r"ambiguous.*first-generation.*of Ascend910B1, .*, Ascend910B4-1$"):
        find_chip(name)


@pytest.mark.parametrize(("name", "member"), [("Ascend910_93", "Ascend910_9391"), ("310p", "Ascend310P3")])
def test_a_family_lists_its_chips(name, member):
    with pytest.raises(ArgumentError, match=f"ambiguous.*{member}"):
        find_chip(name)


@pytest.mark.parametrize("name", ["Ascend950", "", None, 910])
def test_an_unknown_chip_lists_the_known_ones(name):
    with pytest.raises(ArgumentError, match="Ascend310P3"), emulate(name):
        pass


@pytest.mark.parametrize(
    ("soc", "short_name", "cores", "ub_size", "has_bfloat16"),
    [
        ("910B1", "Ascend910B", 24, 196608, True),
        ("910B3", "Ascend910B", 20, 196608, True),
        ("910_9391", "Ascend910_93", 24, 196608, True),
        ("910A", "Ascend910", 32, 262144, False),
        ("310P3", "Ascend310P", 8, 262144, False),
        ("310B1", "Ascend310B", 1, 253952, True),
    ],
)
def test_platform_describes_the_chip(soc, short_name, cores, ub_size, has_bfloat16):
    with emulate(soc):
        from tbe.common import platform

        keys = platform.SHORT_SOC_VERSION, platform.CORE_NUM, platform.UB_SIZE
        assert [platform.get_soc_spec(key) for key in keys] == [short_name, cores, ub_size]
        assert platform.intrinsic_check_support("Intrinsic_vconv", "bf162f32") is has_bfloat16
        assert platform.api_check_support("tbe.dsl.broadcast", "bfloat16") is has_bfloat16
        assert platform.api_check_support("tbe.dsl.vexp", "float32")
        assert not platform.api_check_support("tbe.dsl.vadd", "bfloat16")
        assert not platform.intrinsic_check_support("Intrinsic_vtanh")


def test_setting_the_chip_lasts_for_the_block():
    with emulate():
        from tbe.common.platform import get_soc_spec, set_current_compile_soc_info

        with emulate() as inner:
            set_current_compile_soc_info("Ascend910B4", "VectorCore")
            assert (inner.chip.name, get_soc_spec("CORE_NUM")) == ("Ascend910B4", 40)
        assert get_soc_spec("CORE_NUM") == 24
        for arguments in [("910b1",), ("Ascend910A", "VectorCore"), ("Ascend910A", "AiCore", 33)]:
            with pytest.raises(RuntimeError):
                set_current_compile_soc_info(*arguments)
        with pytest.raises(RuntimeError, match="no key 'UB'"):
            get_soc_spec("UB")


def test_the_first_generation_910b_has_cases_when_its_driver_names_it():
    assert len(chip_cases(CHIPS["Ascend910B"])) == len(chip_cases(CHIPS["Ascend910A"])) > 0


def test_the_default_chips_cover_each_kind_of_core_once():
    assert sorted(chip.core for chip in ONE_CHIP_PER_CORE) == sorted({chip.core for chip in CHIPS.values()})


@pytest.fixture(scope="module")
def platform_files():
    """CANN 8.1's description of each chip in our families, by the chip's name."""
    if "CANN_ROOT" not in os.environ:
        pytest.skip("needs CANN 8.1: set CANN_ROOT to the toolkit's folder")
    files = {}
    for path in Path(os.environ["CANN_ROOT"]).glob("*/data/platform_config/Ascend[39]10*.ini"):
        file = configparser.ConfigParser(strict=False, interpolation=None)
        file.read(path, encoding="utf-8")
        if file["version"]["Short_SoC_version"] in {chip.short_name for chip in CHIPS.values()}:
            files[path.stem] = file
    return files


def test_every_chip_of_a_family_is_served(platform_files):
    assert set(platform_files) == set(CHIPS)


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_a_chips_figures_are_those_of_its_platform_file(platform_files, chip):
    version, soc, core, rates = (
        platform_files[chip.name][section] for section in ("version", "SoCInfo", "AICoreSpec", "AICoreMemoryRates")
    )

    def spelled(field):
        return field.replace("l0", "l0_")

    assert asdict(chip) == {
        "name": version["SoC_version"],
        "short_name": version["Short_SoC_version"],
        "core": version["AIC_version"],
        "ai_cores": soc.getint("ai_core_cnt"),
        "vector_cores": soc.getint("vector_core_cnt"),
        "clock_mhz": core.getint("cube_freq"),
        "l2_size": soc.getint("l2_size"),
        "cube_vector_split": soc.get("cube_vector_combine") == "split",
        "rates": {path: rates.getint(f"{spelled(path)}_rate") for path in asdict(chip.rates)},
        **{size: core.getint(spelled(size)) for size in ("ub_size", "l1_size", "l0a_size", "l0b_size", "l0c_size")},
    }


@pytest.mark.parametrize("chip", ONE_CHIP_PER_CORE, ids=lambda chip: chip.core)
def test_a_core_has_the_instructions_that_all_its_chips_have(platform_files, chip):
    def listed(file):
        entries = (entry.partition("|") for entry in file["AICoreintrinsicDtypeMap"].values())
        return {(name, dtype) for name, _, dtypes in entries for dtype in dtypes.split(",") if dtype}

    files = [file for file in platform_files.values() if file["version"]["AIC_version"] == chip.core]
    ours = {(f"Intrinsic_{name}", dtype) for name, dtypes in chip.intrinsics.items() for dtype in dtypes}
    assert ours == set.intersection(*map(listed, files))
