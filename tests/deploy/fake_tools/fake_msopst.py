"""A stand-in for `msopst run` that refuses what msopst refuses. Its "NPU" is the case's golden function.

Each rule names its source in CANN 8.1's op_test_frame/st/interface.
"""

import argparse
import configparser
import importlib
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np


def require(condition, reason):
    if not condition:
        sys.exit(f"[ERROR] {reason}")


def check_name(name, kind):
    """utils.py, check_name_valid."""
    require(len(name) <= 256, f"the {kind} is longer than 256 characters")
    require(re.fullmatch(r"[A-Za-z0-9_,-]+", name), f"the {kind} {name!r} is invalid")


def check_file(path, *, private=False):
    """utils.py, check_path_valid and check_input_permission_valid."""
    require(not path.is_symlink(), f"{path} is a link")
    require(path.is_file(), f"{path} does not exist")
    require(re.fullmatch(r"[./:_\-\s+~0-9a-zA-Z]+", str(path.resolve())), f"{path} has illegal characters")
    for each in (path, path.resolve().parent) if private else ():
        require(not each.stat().st_mode & 0o022, f"{each} may be written by others")
    return path


def atc_options(settings):
    """advance_ini_parser.py"""
    parser = configparser.ConfigParser()
    parser.read(check_file(settings))
    text = parser.get("RUN", "atc_singleop_advance_option", fallback="").strip('"')
    require(len(text) <= 256 and not set(text) & set("|&$><`\\!\n"), "atc_singleop_advance_option is invalid")
    return text.split()


def read_cases(path, chosen):
    """case_design.py and subcase_design.py"""
    require(path.suffix == ".json", f"{path} is no .json file")
    cases = {}
    for case in json.loads(check_file(path, private=True).read_text()):
        for key in ("op", "input_desc", "output_desc", "case_name"):
            require(key in case, f"a case lacks {key}")
        check_name(case["op"], "operator")
        check_name(case["case_name"], "case name")
        if chosen == "all" or case["case_name"] in chosen.split(","):
            require(case["case_name"] not in cases, f"the case name {case['case_name']} is repeated")
            for tensor in case["input_desc"] + case["output_desc"]:
                require(min(tensor["shape"], default=0) >= 0 or "typical_shape" in tensor, "typical_shape is missing")
            cases[case["case_name"]] = case
    require(cases, "there is no case to generate")
    return list(cases.values())


def compile_cases(cases, soc, options, folder):
    """atc_transform_om.py: atc is called by name, and gets shape_range unchanged."""
    renamed = {"ori_format": "origin_format", "ori_shape": "origin_shape"}

    def tensors(given):
        return [{renamed.get(key, key): value for key, value in tensor.items() if key != "value"} for tensor in given]

    entries = [case | {key: tensors(case[key]) for key in ("input_desc", "output_desc")} for case in cases]
    (folder / "acl_op.json").write_text(json.dumps(entries))
    command = ["atc", "--singleop=acl_op.json", f"--soc_version={soc}", "--output=op_models", *options]
    require(subprocess.run(command, cwd=folder).returncode == 0, "atc failed")


def run_case(case, folder):
    """data_generator.py"""
    given = {}
    for tensor in filter(lambda tensor: "value" in tensor, case["input_desc"]):
        require(tensor["value"].endswith(".bin"), f"{tensor['value']} is no .bin file")
        data = np.fromfile(check_file(folder / tensor["value"]), re.sub("^float$", "float32", tensor["type"]))
        shape = tensor.get("typical_shape", tensor["shape"])
        require(data.size == math.prod(shape), f"{tensor['value']} does not fit the shape {shape}")
        given[tensor["name"]] = {"value": data.reshape(shape)}
    file, function = case["calc_expect_func_file"].split(":")
    sys.path.append(str(check_file(folder / file).parent))
    return getattr(importlib.import_module(Path(file).stem), function)(**given)


def main(arguments, spoil=lambda results: None):
    """A test may `spoil` each case's results before they are written."""
    parser = argparse.ArgumentParser()  # arg_parser.py
    parser.add_argument("command", choices=["run"])
    parser.add_argument("-i", "--input", type=Path, required=True)
    parser.add_argument("-soc", "--soc_version", required=True)
    parser.add_argument("-out", "--output", type=Path, default=Path())
    parser.add_argument("-c", "--case_name", default="all")
    parser.add_argument("-conf", "--config_file", type=Path)
    options = parser.parse_args(arguments)
    check_name(options.case_name, "case name")
    check_name(options.soc_version, "soc version")
    require(not options.output.is_symlink(), f"{options.output} is a link")
    extra = atc_options(options.config_file) if options.config_file else []
    cases = read_cases(options.input, options.case_name)
    out = options.output / str(os.getpid()) / cases[0]["op"] / "run/out"  # msopst's is named by the time
    (out / "result_files").mkdir(parents=True)
    compile_cases(cases, options.soc_version, extra, out)
    for case in cases:
        results, y = run_case(case, options.input.parent), case["output_desc"][0]
        spoil(results)
        for index, result in enumerate(results):  # named as in subcase_design_cross.py and acl_op_generator.py
            name = f"{case['case_name']}_case_001_{y['format']}_{y['type']}_output_{index}.bin"
            result.tofile(out / "result_files" / name)


if __name__ == "__main__":
    main(sys.argv[1:])
