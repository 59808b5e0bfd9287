"""How the fake ATC finds vendor packages and their kernels. Sources are as in fake_atc.py."""

import ctypes
import functools
import json
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

# SoC_version -> Short_SoC_version, from CANN 8.1's platform files. Bare Ascend910B is a first-generation 910.
FAMILIES = {
    f"Ascend{stem}{ending}": f"ascend{family}"
    for family, stem, endings in (
        ("310", "310", [""]),
        ("310b", "310B", "1234"),
        ("310p", "310P", "1357"),
        ("910", "910", ["A", "B", "ProA", "ProB", "PremiumA"]),
        ("910b", "910B", ["1", "2", "2C", "3", "4", "4-1"]),
        ("910_93", "910_93", ["62", "72", "81", "82", "91", "92"]),
    )
    for ending in endings
}


class Refusal(Exception):
    pass


def require(condition, code, reason):
    if not condition:
        raise Refusal(f"{code}: {reason}")


class Tensor(NamedTuple):
    dtype: str | None  # None if the parser cannot tell
    format: str | None = None  # None if ATC may choose


class Node(NamedTuple):
    op_type: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    attributes: dict[str, str]  # name -> type, as op info spells it


def vendor_folders():
    """metadef's plugin_manager.cc: the variable's entries, then the vendors on line 1 of config.ini."""
    folders = []
    for entry in filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":")):
        # The fusion engine's configuration.cc and fusion_common.cc
        is_valid = re.fullmatch(r"/[A-Za-z0-9_./-]*", entry) and ".." not in entry and "//" not in entry
        require(is_valid, "E10001", f"{entry} cannot be in ASCEND_CUSTOM_OPP_PATH")
        folders.append(Path(entry))
    vendors = Path(os.environ.get("ASCEND_OPP_PATH") or Path(os.environ["ASCEND_HOME_PATH"], "opp"), "vendors")
    if (vendors / "config.ini").is_file():
        parts = (vendors / "config.ini").read_bytes().split(b"\n")[0].decode().split("=")
        if len(parts) == 2:
            folders += [vendors / name.strip() for name in parts[1].split(",")]
    return [folder for folder in folders if folder.is_dir()]


def stays_loaded(library):
    """opp_so_manager.cc opens each prototype library, and op_impl_space_registry_v2_impl.cc closes it again."""
    try:
        handle = ctypes.CDLL(str(library))
    except OSError as error:
        raise Refusal(f"E10501: {error}") from None
    if not hasattr(handle, "GetRegisteredOpNum"):
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle._handle))
    return str(library.resolve()) in Path("/proc/self/maps").read_text()


class Vendors:
    def __init__(self, soc):
        self._soc, self._folders = soc, vendor_folders()
        self.op_info = functools.cache(self._op_info)

    def defining(self, op_type):
        """The first vendor that lists the type for any chip, or None. Its libraries are taken to know the type."""
        files = ((folder, path) for folder in self._folders for path in folder.glob("op_impl/*/tbe/config/*/*.json"))
        return next((folder for folder, path in files if op_type in json.loads(path.read_text())), None)

    def check_parser(self, op_type, framework):
        """plugin_manager.cc loads parsers from framework/<name>."""
        vendor = self.defining(op_type)
        require(vendor and any(vendor.glob(f"framework/{framework}/*.so")), "E19010", f"no parser for {op_type}")

    def _op_info(self, op_type):
        vendor, family = self.defining(op_type), FAMILIES[self._soc]
        libraries = list(vendor.glob(f"op_proto/lib/linux/{platform.machine()}/*.so")) if vendor else []
        require(libraries, "E10501", f"no prototype for {op_type}")
        for library in libraries:
            require(stays_loaded(library), "Segmentation fault", f"{library.name} was unloaded")
        # The fusion engine's configuration.cc: op info of the chip's family, and Python in <folder's name>_impl
        tbe = vendor / "op_impl/ai_core/tbe"
        listed = [json.loads(path.read_text()) for path in tbe.glob(f"config/{family}/*.json")]
        info = next((entries[op_type] for entries in listed if op_type in entries), None)
        require(info, "EZ3003", f"no op info for {op_type} in config/{family}")
        source = tbe / f"{vendor.name}_impl/dynamic/{info['opFile']['value']}.py"
        require(source.is_file(), "E40020", f"cannot import {source}")
        return info

    def select_kernel(self, node):
        """The fusion engine's sub_ops_store.cc. Stricter: no cast is inserted, and no unknown attribute passed over."""
        info = self.op_info(node.op_type)
        columns = []
        for kind, given in (("input", node.inputs), ("output", node.outputs)):
            declared = [info[f"{kind}{index}"] for index in range(sum(key.startswith(kind) for key in info))]
            require(len(given) <= len(declared), "EZ3002", f"{node.op_type} has too many {kind}s")
            for keys, tensor in zip(declared, [*given, *[None] * len(declared)], strict=False):
                require(tensor or keys["paramType"] == "optional", "EZ3002", f"{node.op_type} lacks {keys['name']}")
                if tensor:
                    dtypes = ["float32" if dtype == "float" else dtype for dtype in keys["dtype"].split(",")]
                    pairs = zip(dtypes, keys["format"].split(","), strict=True)
                    columns.append([tensor.dtype in (None, d) and tensor.format in (None, f) for d, f in pairs])
        fits = any(map(all, zip(*columns, strict=True)))
        require(fits, "EZ3002", f"no kernel of {node.op_type} has these dtypes and formats: {node.inputs}")
        for name, kind in node.attributes.items():
            declared = info.get(f"attr_{name}", {}).get("type")
            require(declared in kind.split("|"), "EZ3002", f"{node.op_type} has no attribute {name} of type {kind}")
