"""`tbe.common.utils.para_check`: checks of an entry function's arguments."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tbe_ops.emulator.tbe.common.op_context import op_mode
from tbe_ops.emulator.tbe.refusal import refusal

REQUIRED_INPUT = "required_input"
OPTION_INPUT = "option_input"
DYNAMIC_INPUT = "dynamic_input"
REQUIRED_OUTPUT = "required_output"
OPTION_OUTPUT = "option_output"
DYNAMIC_OUTPUT = "dynamic_output"
REQUIRED_ATTR_INT = "REQUIRED_ATTR_INT"
REQUIRED_ATTR_FLOAT = "REQUIRED_ATTR_FLOAT"
REQUIRED_ATTR_STR = "REQUIRED_ATTR_STR"
REQUIRED_ATTR_BOOL = "REQUIRED_ATTR_BOOL"
REQUIRED_ATTR_TYPE = "REQUIRED_ATTR_TYPE"
REQUIRED_ATTR_LIST_INT = "REQUIRED_ATTR_LIST_INT"
REQUIRED_ATTR_LIST_FLOAT = "REQUIRED_ATTR_LIST_FLOAT"
REQUIRED_ATTR_LIST_BOOL = "REQUIRED_ATTR_LIST_BOOL"
REQUIRED_ATTR_LIST_LIST_INT = "REQUIRED_ATTR_LIST_LIST_INT"
OPTION_ATTR_INT = "OPTION_ATTR_INT"
OPTION_ATTR_FLOAT = "OPTION_ATTR_FLOAT"
OPTION_ATTR_STR = "OPTION_ATTR_STR"
OPTION_ATTR_BOOL = "OPTION_ATTR_BOOL"
OPTION_ATTR_TYPE = "OPTION_ATTR_TYPE"
OPTION_ATTR_LIST_INT = "OPTION_ATTR_LIST_INT"
OPTION_ATTR_LIST_FLOAT = "OPTION_ATTR_LIST_FLOAT"
OPTION_ATTR_LIST_BOOL = "OPTION_ATTR_LIST_BOOL"
OPTION_ATTR_LIST_LIST_INT = "OPTION_ATTR_LIST_LIST_INT"
KERNEL_NAME = "kernel_name"
_KINDS = frozenset(value for name, value in globals().copy().items() if name.isupper())

RANK_LIMIT = 8
DIM_LIMIT_INT64 = 2**63 - 1
SHAPE_SIZE_LIMIT = 2**31 - 1
MAX_KERNEL_NAME_LEN = 200

__all__ = ["check_dtype", "check_format", "check_kernel_name", "check_op_params", "check_shape"]
__all__ += ["check_dtype_rule", "check_input_type", "check_shape_rule", "check_shape_size", "check_tensor_shape_size"]
__all__ += ["check_elewise_shape_range", "is_scalar"]
__all__ += [name for name in dir() if name.isupper() and not name.startswith("_")]

# The part of CANN's lists that the stand-in takes.
_DTYPES = ("bool", "float16", "bfloat16", "float32", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
_FORMATS = ("ND", "NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC", "NC1HWC0", "NDC1HWC0", "FRACTAL_NZ", "FRACTAL_Z")

_CODE = "E80000"
_TENSOR_KEYS = ("shape", "ori_shape", "format", "ori_format", "dtype")
_ATTRIBUTE_TYPES = {"INT": int, "FLOAT": float, "STR": str, "BOOL": bool}


def check_shape(
    shape: Sequence[int],
    min_dim: int = 0,
    max_dim: int = DIM_LIMIT_INT64,
    min_rank: int = 0,
    max_rank: int = RANK_LIMIT,
    min_size: int = 0,
    max_size: int = SHAPE_SIZE_LIMIT,
    param_name: str = "",
) -> None:
    """As in CANN, `max_size` is not applied."""
    if not isinstance(shape, list | tuple) or not all(isinstance(dim, int) for dim in shape):
        raise refusal(f"{param_name}: a shape must be a list or a tuple of ints, got {shape!r}", _CODE)
    dynamic = op_mode() == "dynamic"
    if dynamic and list(shape) == [-2]:
        return
    if not min_rank <= len(shape) <= max_rank:
        raise refusal(f"{param_name}: the rank must be from {min_rank} to {max_rank}, got {len(shape)}", _CODE)
    known = [dim for dim in shape if not (dynamic and dim == -1)]
    if not all(min_dim <= dim <= max_dim for dim in known):
        raise refusal(f"{param_name}: dimensions must be from {min_dim} to {max_dim}, got {shape}", _CODE)
    if len(known) == len(shape) and math.prod(shape) < min_size:
        raise refusal(f"{param_name}: the shape {shape} has fewer than {min_size} elements", _CODE)


def check_dtype(dtype: str, check_list: Collection[str] = _DTYPES, param_name: str = "") -> None:
    if not isinstance(dtype, str) or dtype.lower() not in check_list:
        raise refusal(f"{param_name}: the dtype must be one of {', '.join(check_list)}, got {dtype!r}", _CODE)


def check_format(data_format: str, check_list: Collection[str] | None = None, param_name: str = "") -> None:
    formats = _FORMATS if check_list is None else check_list
    if data_format not in formats:
        raise refusal(f"{param_name}: the format must be one of {', '.join(formats)}, got {data_format!r}", _CODE)


def check_kernel_name(kernel_name: str | None) -> None:
    if kernel_name is None:
        return
    is_identifier = isinstance(kernel_name, str) and re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", kernel_name)
    if not is_identifier or len(kernel_name) > MAX_KERNEL_NAME_LEN:
        raise refusal(
            f"kernel_name must be a C identifier of at most {MAX_KERNEL_NAME_LEN} characters, got {kernel_name!r}",
            _CODE,
        )


def check_dtype_rule(dtype: str, check_list: Collection[str], param_name: str = "default") -> None:
    check_dtype(dtype, check_list, param_name)


def check_shape_rule(
    shape: Sequence[int], min_dim: int | None = None, max_dim: int | None = None, max_shape_num: int | None = None
) -> None:
    """Here `min_dim` and `max_dim` bound the rank. As in CANN, `max_shape_num` is not applied."""
    lowest, highest = 1 if min_dim is None else min_dim, RANK_LIMIT if max_dim is None else max_dim
    is_shape = isinstance(shape, list | tuple) and all(type(dim) is int and dim > 0 for dim in shape)
    if not is_shape or not lowest <= len(shape) <= highest:
        raise refusal(f"a shape must be a list or a tuple of {lowest} to {highest} ints above 0, got {shape!r}", _CODE)


def check_tensor_shape_size(shape: Sequence[int]) -> int:
    if not shape:
        raise refusal("the shape must have at least one dimension", _CODE)
    return math.prod(shape)


def check_shape_size(shape: Sequence[int], limit: int = SHAPE_SIZE_LIMIT + 1) -> int:
    size = check_tensor_shape_size(shape)
    if size >= limit:
        raise refusal(f"the shape {shape} must have fewer than {limit} elements", _CODE)
    return size


def is_scalar(shape: Sequence[int]) -> bool:
    return isinstance(shape, list | tuple) and list(shape) == [1]


def check_elewise_shape_range(inputs: Sequence[dict[str, Any]], support_broadcast: bool = False) -> None:
    """For unknown shapes, the ranges of neighbouring inputs must meet, unless one may be stretched."""
    for pair in itertools.pairwise(inputs if op_mode() == "dynamic" else ()):
        if not all(isinstance(item, dict) and {"shape", "range"} <= item.keys() for item in pair):
            raise refusal("each input must be a dict with a shape and a range", _CODE)
        for bounds in zip(*(reversed(item["range"]) for item in pair), strict=False):
            lows, highs = zip(*bounds, strict=True)
            meet = all(high is None or high >= max(lows) for high in highs)
            if not meet and not (support_broadcast and min(lows) <= 1):
                raise refusal(f"the ranges {pair[0]['range']} and {pair[1]['range']} do not meet", _CODE)


def check_input_type(*type_args: Any, **type_kwargs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Check each argument against the Python type at its position."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        types = dict(zip(function.__code__.co_varnames, type_args, strict=False))

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if len(args) > len(types):
                raise refusal(f"{function.__name__} takes {len(types)} positional arguments, got {len(args)}", _CODE)
            for name, value in (*zip(types, args, strict=False), *kwargs.items()):
                if not isinstance(value, types.get(name, object)):
                    raise refusal(f"{name} must be of type {types[name]}, got {type(value).__name__}", _CODE)
                described = value if isinstance(value, dict) else {}
                if not (
                    isinstance(described.get("shape", ()), list | tuple) and isinstance(described.get("dtype", ""), str)
                ):
                    raise refusal(f"{name} needs a list as its shape and a string as its dtype", _CODE)
            return function(*args, **kwargs)

        return checked

    return decorate


def _is_bound_pair(pair: Any) -> bool:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        return False
    low, high = pair
    return isinstance(low, int) and low >= 0 and (high is None or (isinstance(high, int) and high >= low))


def _check_tensor(tensor: Any, name: str) -> None:
    if not isinstance(tensor, dict):
        raise refusal(f"{name} must be a dict that describes a tensor, got {type(tensor).__name__}", _CODE)
    if missing := [key for key in _TENSOR_KEYS if key not in tensor]:
        raise refusal(f"{name} lacks {', '.join(missing)}", _CODE)
    for key in ("shape", "ori_shape"):
        check_shape(tensor[key], param_name=name)
    for key in ("format", "ori_format"):
        check_format(tensor[key], param_name=name)
    check_dtype(tensor["dtype"], param_name=name)
    if -2 in tensor["shape"]:
        tensor["range"] = [(0, None)]
    if -1 in tensor["ori_shape"]:
        bounds = tensor.get("range")
        fits = isinstance(bounds, list | tuple) and len(bounds) == len(tensor["shape"])
        if not (fits and all(map(_is_bound_pair, tensor["range"]))):
            raise refusal(f"{name} needs a range with a (low, high) pair for each dimension, got {bounds!r}", _CODE)
    tensor.setdefault("param_name", name)


def _check_attribute(value: Any, name: str, type_name: str) -> None:
    if type_name == "TYPE":
        check_dtype(value, param_name=name)
    elif type_name.startswith("LIST_"):
        if not isinstance(value, list | tuple):
            raise refusal(f"{name} must be a list or a tuple, got {value!r}", _CODE)
        for item in value:
            _check_attribute(item, name, type_name.removeprefix("LIST_"))
    elif not isinstance(value, _ATTRIBUTE_TYPES[type_name]):
        raise refusal(f"{name} must be of type {type_name.lower()}, got {value!r}", _CODE)


def _check_parameter(value: Any, name: str, kind: str) -> None:
    presence, _, role = kind.upper().partition("_")
    if kind == KERNEL_NAME:
        check_kernel_name(value)
    elif value is None:
        if presence != "OPTION":
            raise refusal(f"{name} is required", _CODE)
    elif role.startswith("ATTR_"):
        if value:  # CANN does not check 0, "" or []
            _check_attribute(value, name, role.removeprefix("ATTR_"))
    elif presence == "DYNAMIC":
        if not isinstance(value, list | tuple) or not value:
            raise refusal(f"{name} must be a list of one or more tensors, got {value!r}", _CODE)
        for tensor in value:
            _check_tensor(tensor, name)
    else:
        _check_tensor(value, name)


def check_op_params(
    *type_args: str | tuple[str, ...], **type_kwargs: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Check each argument against the kind at its position."""
    if unknown := [kind for kind in type_args if not isinstance(kind, tuple) and kind not in _KINDS]:
        raise refusal(f"check_op_params does not know the kinds {unknown}", _CODE)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # CANN reads the names from the code object, so another decorator's wrapper would hide them.
        code = function.__code__
        if code.co_argcount < len(type_args):
            raise refusal(
                f"check_op_params has {len(type_args)} kinds for the {code.co_argcount} parameters of "
                f"{function.__name__}; it must be the innermost decorator",
                _CODE,
            )
        kinds = dict(zip(code.co_varnames, type_args, strict=False))

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if len(args) > len(kinds):
                raise refusal(f"{function.__name__} takes {len(kinds)} positional arguments, got {len(args)}", _CODE)
            for name, value in (*zip(kinds, args, strict=False), *kwargs.items()):
                if isinstance(kind := kinds.get(name), str):  # CANN checks nothing for a tuple of kinds
                    _check_parameter(value, name, kind)
            return function(*args, **kwargs)

        return checked

    return decorate
