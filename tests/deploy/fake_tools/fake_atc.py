"""A stand-in for ATC that compiles nothing, but refuses what ATC refuses.

Each rule names its source in Huawei's graph engine (github.com/hicann/ge, 8.5.0). Where ATC would go on and do the
wrong thing, this stops. Some error codes are only the nearest in CANN's table. Of standard operators it knows only
their names. A "compiled model" is a JSON summary.
"""

import hashlib
import json
import os
import platform
import re
import sys
from pathlib import Path

from fake_parsers import parse_graph_def, parse_onnx, parse_single_operators
from fake_vendors import FAMILIES, Refusal, Vendors, require

# api/atc/main_impl.cc
FLAGS = """
    model output framework weight input_shape input_hint_shape input_shape_range cal_conf insert_op_conf op_name_map
    target om json mode out_nodes op_precision_mode allow_hf32 precision_mode precision_mode_v2 modify_mixlist
    keep_dtype input_format check_report input_fp16_nodes is_output_adjust_hw_layout is_input_adjust_hw_layout
    output_type op_select_implmode optypelist_for_implmode singleop disable_reuse_memory auto_tune_mode soc_version
    virtual_type core_type aicore_num buffer_optimize fusion_switch_file compression_optimize_conf customize_dtypes
    op_debug_config save_original_model dynamic_batch_size dynamic_image_size dynamic_dims enable_small_channel
    enable_compress_weight compress_weight_conf sparsity enable_single_stream ac_parallel_enable
    tiling_schedule_optimize log dump_mode op_debug_level enable_scope_fusion_passes debug_dir status_check
    op_compiler_cache_dir op_compiler_cache_mode mdl_bank_path op_bank_path display_model_info device_id
    shape_generalized_build_mode atomic_clean_policy external_weight deterministic deterministic_level host_env_os
    host_env_cpu cluster_config quant_dumpable is_weight_clip oo_level
"""

# compiler/api/aclgrph/option_utils.cc, and CheckFlags in main_impl.cc
VALUES = {
    "precision_mode": "force_fp16 force_fp32 cube_fp16in_fp32out allow_mix_precision allow_fp32_to_fp16 "
    "must_keep_origin_dtype allow_mix_precision_fp16 allow_mix_precision_bf16 allow_fp32_to_bf16",
    "precision_mode_v2": "fp16 origin cube_fp16in_fp32out mixed_float16 mixed_bfloat16 cube_hif8 mixed_hif8",
    "log": "default null debug info warning error",
    "external_weight": "0 1",
    "save_original_model": "true false",
    "buffer_optimize": "l1_optimize l2_optimize off_optimize l1_and_l2_optimize",
    "framework": "3 5",  # stricter: Caffe and MindSpore are not read here
    "mode": "0",  # stricter: the others write no .om
}
INPUT_FILES = ("model", "singleop", "weight", "cal_conf", "op_name_map", "op_precision_mode", "insert_op_conf")
GEARS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
PATH = re.compile(r"[\u4e00-\u9fa5A-Za-z0-9./_-]+")  # base/common/util.cc


def parse_flags(arguments):
    """api/atc/cmd_flag_info.cc: getopt_long, after one dash is made two and a name's dashes are made underscores."""
    flags, arguments = {}, iter(arguments)
    for argument in arguments:
        require(argument.startswith("-"), "E10001", f"{argument} is no option")
        name, equals, value = argument.lstrip("-").partition("=")
        name, known = name.replace("-", "_"), FLAGS.split()
        matches = [name] if name in known else [flag for flag in known if flag.startswith(name)]
        require(len(matches) == 1, "E10001", f"unknown command line flag '{name}'")
        flags[matches[0]] = value if equals else next(arguments, None)
        require(flags[matches[0]] is not None, "E10001", f"flag '{name}' is missing its argument")
    return {name: value for name, value in flags.items() if value}


def check_flags(flags):
    """CheckFlags and GenerateSingleOp in api/atc/main_impl.cc."""
    for name in ("soc_version", "output", *([] if "singleop" in flags else ["model", "framework"])):
        require(name in flags, "E10004", f"--{name} is empty")
    for name, values in VALUES.items():
        require(name not in flags or flags[name] in values.split(), "E10001", f"--{name} is not one of {values}")
    require(not {"precision_mode", "precision_mode_v2"} <= set(flags), "E10056", "two precision modes are given")
    require(flags["soc_version"] in FAMILIES, "E10001", f"no platform file for {flags['soc_version']}")
    for name in filter(flags.get, INPUT_FILES):
        require(os.path.isfile(flags[name]), "E13000", f"--{name} names no file")
        require(PATH.fullmatch(os.path.realpath(flags[name])), "E10001", f"illegal character in the path of --{name}")
    require(PATH.fullmatch(flags["output"]), "E10001", "illegal character in the path of --output")
    require("singleop" in flags or not flags["output"].endswith("/"), "E10022", "--output has no file name")
    require(not {"insert_op_conf", "dynamic_dims"} <= set(flags), "E10001", "--dynamic_dims does not go with AIPP")


def has_open_shapes(flags, inputs):
    """Check the shape options, as compiler/api/aclgrph/option_utils.cc and api/atc/omg.cc do."""
    shapes = {name: [str(size) for size in shape] for name, shape in inputs.items()}
    given = []
    for item in flags["input_shape"].split(";") if "input_shape" in flags else ():
        name, colon, sizes = (part.strip() for part in item.rpartition(":"))
        require(colon, "E10002", f"{item} is not name:sizes")
        require(name in inputs, "E10016", f"{name} is not an input of the model")
        shapes[name] = sizes.split(",") if sizes else []
        for size in shapes[name]:
            require(re.fullmatch(r"-1|\d+(~\d+)?", size), "E10002", f"{size} is not a size")
            require(size != "0", "E10011", "a size must be positive")
        given += shapes[name]
    gears = [name for name in GEARS if name in flags]
    require(len(gears) + ("input_shape_range" in flags) <= 1, "E10009", "only one kind of open shape may be given")
    if gears:
        require("input_shape" in flags, "E10004", "--input_shape is empty")
        require("~" not in flags["input_shape"], "E10040", f"a range does not go with --{gears[0]}")
        require("-1" in given, "E10001", f"--{gears[0]} needs a size of -1")
    if "dynamic_dims" in flags:
        choices = [choice.split(",") for choice in flags["dynamic_dims"].rstrip(";").split(";")]
        for choice in choices:
            require(len(choice) == given.count("-1"), "E10003", "a choice needs one value for each -1")
            require(all(size.isdigit() for size in choice), "E10001", "a choice must have positive integers")
        # compiler/graph/preprocess/multi_batch_options.cc
        require(len(choices) >= 2, "E10035", "there must be at least 2 choices")
        require(len(set(map(tuple, choices))) == len(choices), "E10039", "a choice is repeated")
    return not gears and any(not size.isdigit() for shape in shapes.values() for size in shape)


def compile_model(flags, vendors):
    parse = parse_onnx if flags["framework"] == "5" else parse_graph_def
    inputs, nodes = parse(Path(flags["model"]), vendors)
    name = f"{flags['output']}.om"
    if has_open_shapes(flags, inputs):  # base/common/helper/model_helper.cc: before the first ".om" of the whole path
        name = name.replace(".om", f"_linux_{flags.get('host_env_cpu', platform.machine())}.om", 1)
    for node in nodes:
        vendors.select_kernel(node)
    Path(flags["output"]).parent.mkdir(parents=True, exist_ok=True)
    require(Path(name).parent.is_dir(), "E13001", f"cannot open {name}")
    summary = {"soc": flags["soc_version"], "nodes": [node.op_type for node in nodes], "weights": []}
    if flags.get("external_weight") == "1":  # base/common/file_constant_utils.cc
        summary["weights"] = [f"weight/weight_{hashlib.sha256(Path(flags['model']).read_bytes()).hexdigest()}"]
        Path(name).with_name("weight").mkdir(exist_ok=True)
        (Path(name).parent / summary["weights"][0]).write_text("weights")
    if flags.get("save_original_model") == "true":  # api/atc/main_impl.cc
        Path(f"{flags['output']}_original.om").write_text("original")
    Path(name).write_text(json.dumps(summary))


def compile_single_operators(flags, vendors):
    """GenerateSingleOp in api/atc/main_impl.cc goes on after a failure, and returns only the last status."""
    nodes, status = parse_single_operators(Path(flags["singleop"]), vendors), 0
    Path(flags["output"]).mkdir(parents=True, exist_ok=True)
    for index, node in enumerate(nodes):
        try:
            vendors.select_kernel(node)
            Path(flags["output"], f"{index}_{node.op_type}.om").write_text(json.dumps({"nodes": [node.op_type]}))
            status = 0
        except Refusal as refusal:
            print(refusal)
            status = 255
    return status


def main(arguments):
    try:
        flags = parse_flags(arguments)
        check_flags(flags)
        compile = compile_single_operators if "singleop" in flags else compile_model
        status = compile(flags, Vendors(flags["soc_version"])) or 0
    except Refusal as refusal:
        print(refusal)
        status = 255
    print("ATC run failed" if status else "ATC run success")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
