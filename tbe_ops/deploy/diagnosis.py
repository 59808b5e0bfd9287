"""What the errors of CANN's tools mean for a user of this pack."""

import re

from tbe_ops.core.errors import ToolchainError
from tbe_ops.deploy.toolkit import find_toolkit, numpy_advice

_SHAPES = "ATC refused the shapes. Each -1 in --input-shape needs one value in every choice of --dynamic-dims."
_IMPORT_FAILED = r"E40020|EC0010|E40002|No module named '(?!tensorflow)|np\.float_"

# By a pattern in the tool's output. The codes are those of CANN 8.1's error_code.json; W11003 is of 8.5's.
_ADVICE = {
    r"E19010|EZ9010": (
        "No parser knows the node's type at the model's opset. If the type starts with Fused, ATC has not loaded the "
        "package: run `tbe-ops install`, then `tbe-ops doctor`. Otherwise export the model at opset 17 or lower."
    ),
    r"E16005": (
        "The model imports more than one opset domain, and ATC reads only one. Start from the exported model, not one "
        "fused for onnxruntime or optimised by it, and export without custom domains."
    ),
    r"E10501|EZ0501": (
        "An operator has no prototype. If its type starts with Fused, the package's op_proto library was not loaded: "
        "run `tbe-ops install` with this very toolkit, and check that this user can read the package."
    ),
    r"EZ3002|EZ3003": (
        "No kernel takes the node's dtypes, formats or shapes on this chip; ATC's reason says which. A norm needs its "
        "normalised sizes known, and Ascend910A and Ascend310P3 have no bfloat16."
    ),
    r"E40021|EB0000": (
        "A kernel did not compile. If its type starts with Fused, that is a fault of this pack: please report it with "
        "the log and CANN's version."
    ),
    r"No module named 'tensorflow'": "msopst takes its bfloat16 type from TensorFlow: install that in CANN's Python.",
    _IMPORT_FAILED: (
        "CANN's Python cannot import what it needs. The python3 on PATH must be a version that CANN supports, with "
        "the packages of CANN's installation guide."
    ),
    r"\.readline\(\)\.split\(\"=\"\)": (
        "CANN's Python cannot read opp/vendors/config.ini. Save it as UTF-8, with load_priority=... as its first line."
    ),
    r"Segmentation fault": (
        "The tool crashed. From CANN 8.5, a package from an earlier tbe-ops can cause that: run `tbe-ops install`."
    ),
    r"Operator Fused\w+ lacks required tiling": (
        "W11003 is not the cause: CANN logs it for every operator that leaves its tiling to CANN, as our norms do."
    ),
    r"error while loading shared libraries": "CANN's libraries are not on LD_LIBRARY_PATH: source its set_env.sh.",
    r"E1000[29]|E1001[689]|E1003[15679]|E1004[06]": _SHAPES,
    r"E10041|E16004": "ATC could not read the model. Above 2 GB, an ONNX model needs its weights as external data.",
}

_ERROR_LINE = re.compile(r"\bE[0-9A-Z]\d{4}\b|\[ERROR\]|\w+Error\b|\berror\b")


def explain(output: str) -> list[str]:
    found = [advice for pattern, advice in _ADVICE.items() if re.search(pattern, output)]
    if re.search(_IMPORT_FAILED, output):
        try:
            toolkit = find_toolkit()
        except ToolchainError:
            toolkit = None
        if advice := numpy_advice(toolkit):
            found.append(advice)
    return found


def summarise(tool: str, status: int, output: str) -> str:
    """One line on a run that left no result: how it ended, and its first error or else its last line."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    said = next(filter(_ERROR_LINE.search, lines), lines[-1] if lines else "it printed nothing")
    if status == 0:
        return f"{tool} left no result: {said}"
    return f"{tool} {f'was killed by signal {-status}' if status < 0 else f'exited with status {status}'}: {said}"
