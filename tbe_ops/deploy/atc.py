"""Calling ATC, CANN's model compiler."""

import itertools
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from tbe_ops.core.chips import Chip
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.files import replacing
from tbe_ops.core.input_shapes import DeclaredShapes, Shapes, complete_shapes, format_shapes, parse_choices
from tbe_ops.deploy.diagnosis import explain, summarise
from tbe_ops.deploy.toolkit import run_tool

_FRAMEWORKS = {"onnx": 5, "tensorflow": 3}
_OWN_OPTIONS = {
    "model": "MODEL",
    "framework": "MODEL",
    "output": "-o",
    "soc_version": "--soc",
    "input_shape": "--input-shape",
    "dynamic_dims": "--dynamic-dims",
}

# Precision modes, as in the graph engine's sub_ops_store.cc. Our op info's precision_reduce=false puts the operators on
# its black list, which the mixed modes and force_fp32 do not round.
_MIXED_FLOAT16 = ("allow_mix_precision", "allow_mix_precision_fp16", "mixed_float16")
_NEVER_ROUNDING = {
    *("must_keep_origin_dtype", "origin", "force_fp32", "cube_fp16in_fp32out"),
    *(*_MIXED_FLOAT16, "allow_mix_precision_bf16", "mixed_bfloat16"),
}
_NEVER_TO_FLOAT16 = {*_NEVER_ROUNDING, "allow_fp32_to_bf16"}
_NEVER_TO_BFLOAT16 = {*_NEVER_ROUNDING, "allow_fp32_to_fp16"}
# The built-in products are on the mixed modes' white list, and in `fp16.op_type` of CANN's fe.ini. That list gives them
# float16 inputs under allow_fp32_to_fp16 and even force_fp32, whether or not the chip's Cube has float32.
_MATMUL_TYPES = ("MatMul", "MatMulV2", "BatchMatMul", "BatchMatMulV2", "GEMM")
_MATMUL_IN_FLOAT16 = {"force_fp16", "fp16", "allow_fp32_to_fp16", "force_fp32", "cube_fp16in_fp32out", *_MIXED_FLOAT16}
_TYPE_PREFIX = "OpType::"


def check_extra(options: Sequence[str]) -> None:
    for option in options:
        name = _flag_name(option)
        for flag, ours in _OWN_OPTIONS.items():
            if name and name != "mode" and flag.startswith(name):  # ATC takes abbreviations
                raise ArgumentError(f"{option.partition('=')[0]} is set by tbe-ops convert, from {ours}")


def precision_options(extra: Sequence[str]) -> list[str]:
    """ATC's default, force_fp16, would round float32 tables, gamma and bias even in a float16 model."""
    is_chosen = any(_flag_name(option).startswith("precision_mode") for option in extra)
    return [] if is_chosen else ["--precision_mode=allow_fp32_to_fp16"]


def roundings(extra: Sequence[str]) -> list[tuple[str, str]]:
    """From which dtype to which the precision mode lets ATC round an input of our operators, if they lack its own."""
    mode = _precision_mode(extra)
    allowed = [] if mode in _NEVER_TO_FLOAT16 else [("float32", "float16"), ("bfloat16", "float16")]
    return allowed + ([] if mode in _NEVER_TO_BFLOAT16 else [("float32", "bfloat16")])


def matmul_rounding(extra: Sequence[str]) -> tuple[bool, list[str]]:
    """Whether ATC is sure to run a float32 MatMul in float16, and the names of the nodes that the options exempt."""
    mode = _precision_mode(extra)
    listed = [line.strip() for line in _read(extra, "keep_dtype").splitlines()]
    for line in _read(extra, "customize_dtypes").splitlines():  # NAME:InputDtype:…, or the same for a type
        listed.append(re.sub(":(Input|Output)Dtype.*", "", line.strip()))
    types = {line.removeprefix(_TYPE_PREFIX) for line in listed if line.startswith(_TYPE_PREFIX)}
    if mode in _MIXED_FLOAT16:
        types |= _off_the_white_list(extra)
    names = [line for line in dict.fromkeys(listed) if line and not line.startswith(_TYPE_PREFIX)]
    return mode in _MATMUL_IN_FLOAT16 and types.isdisjoint(_MATMUL_TYPES), names


def with_gears(given: Shapes, extra: Sequence[str]) -> Shapes:
    """With a range for each -1 that ATC's --dynamic_batch_size or --dynamic_image_size gives values for."""
    gears = _value(extra, "dynamic_batch_size").replace(",", ";") or _value(extra, "dynamic_image_size")
    choices = [re.findall("[0-9]+", choice) for choice in gears.split(";") if choice.strip()]
    ranges = [f"{min(sizes, key=int)}~{max(sizes, key=int)}" for sizes in zip(*choices, strict=False)]
    values = itertools.cycle(ranges or ["-1"])
    return {name: [next(values) if size == "-1" else size for size in shape] for name, shape in given.items()}


def shape_options(inputs: DeclaredShapes, given: Shapes, dynamic_dims: str | None) -> list[str]:
    """ATC's options for a model's inputs. Sizes that neither the model nor `given` fixes stay open."""
    shapes = complete_shapes(inputs, given)
    if rankless := [name for name in inputs if name not in shapes]:
        name = rankless[0]
        raise ArgumentError(f"the model does not give the rank of {name!r}; add --input-shape {name}:SIZES")
    if not given and not any("-1" in shape for shape in shapes.values()) and dynamic_dims is None:
        return []
    if unwritable := [name for name in shapes if ";" in name]:
        raise ArgumentError(f"ATC cannot be given the shape of {unwritable[0]!r}, as its name has a semicolon")
    options = [f"--input_shape={format_shapes(shapes)}"]
    if dynamic_dims is not None:
        choices = ";".join(map(",".join, parse_choices(dynamic_dims, shapes)))
        options += ["--input_format=ND", f"--dynamic_dims={choices}"]
    return options


def model_command(atc: str, model: Path, framework: str, output: Path, chip: Chip, options: Sequence[str]) -> list[str]:
    """ATC adds `.om` to its output's name."""
    return [
        atc,
        f"--model={model}",
        f"--framework={_FRAMEWORKS[framework]}",
        f"--output={output.with_suffix('')}",
        f"--soc_version={chip.name}",
        *options,
    ]


def compile_model(command: Sequence[str], draft: Path, output: Path) -> None:
    """Run a command that writes `draft`, and on success move that to `output`. A failure leaves `<output>.log`.

    Whatever else ATC writes in the draft's folder, such as `weight/`, goes beside `output`.
    """
    before = set(draft.parent.rglob("*"))
    status, printed = run_tool(command)
    written = sorted(path for path in set(draft.parent.rglob("*")) - before if path.is_file())
    # With open shapes, ATC adds the host to the name, as in model_linux_aarch64.om.
    models = [path for path in written if path.match(f"{draft.stem}*.om") and "_original" not in path.name]
    log = output.with_name(f"{output.name}.log")
    if status == 0 and len(models) == 1 and models[0].stat().st_size:
        # The model goes last. Weights are named by their hash, so those of other models stay valid.
        for path in written:
            if path != models[0]:
                name = str(path.relative_to(draft.parent))
                _move(path, output.parent / re.sub(f"^{re.escape(draft.stem)}", lambda _: output.stem, name))
        _move(models[0], output)
        log.unlink(missing_ok=True)
        return
    with replacing(log) as new_log:
        new_log.write_text(printed, encoding="utf-8")
    raise ToolchainError("\n".join([summarise("atc", status, printed), *explain(printed), f"ATC's output is in {log}"]))


def _move(source: Path, target: Path) -> None:
    """The two may be on different file systems."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            shutil.move(source, draft)
    except OSError as error:
        raise ArgumentError(f"cannot write {target}: {error.strerror}") from error


def _precision_mode(extra: Sequence[str]) -> str:
    words = [*precision_options(extra), *extra]
    return _value(words, "precision_mode") or _value(words, "precision_mode_v2") or "force_fp16"


def _off_the_white_list(extra: Sequence[str]) -> set[str]:
    """The types that --modify_mixlist keeps in float32, or leaves to follow the node before them."""
    try:
        lists = json.loads(_read(extra, "modify_mixlist") or "{}")
        changes = ("black-list", "to-add"), ("white-list", "to-remove")
        return {op_type for name, change in changes for op_type in lists.get(name, {}).get(change, ())}
    except (ValueError, AttributeError, TypeError) as error:
        raise ArgumentError(f"{_value(extra, 'modify_mixlist')} is not a JSON file of ATC's lists: {error}") from None


def _read(extra: Sequence[str], flag: str) -> str:
    """The text of the file that the option names, if it is given."""
    if not (name := _value(extra, flag)):
        return ""
    try:
        if not Path(name).is_file():  # a pipe would be empty when ATC reads it
            raise ArgumentError(f"--{flag} names {name}, which is not a file")
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ArgumentError(f"--{flag}: cannot read {name} as UTF-8 text: {error}") from None


def _value(words: Sequence[str], flag: str) -> str:
    """The last that is given for the flag or an abbreviation of it, or ""."""
    value = ""
    for word, following in itertools.pairwise([*words, ""]):
        name = _flag_name(word)
        if name and flag.startswith(name) and name != "mode":
            value = word.partition("=")[2] if "=" in word else following
    return value


def _flag_name(option: str) -> str:
    """ATC reads -soc-version as --soc_version. A value on its own gives ""."""
    return option.partition("=")[0].lstrip("-").replace("-", "_") if option.startswith("-") else ""
