"""The inputs on which a model is verified: the user's, and for the rest, made up from names and shapes."""

import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tbe_ops.core.declarations import UNKNOWN
from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.options import Options
from tbe_ops.fusion.verification import CannotVerifyError

Feeds = dict[str, np.ndarray]
_Shapes = Mapping[str, Sequence[int]]

# Open first sizes, other open sizes and the number of token ids, in the order tried. The dynamo exporter can write
# nodes that run only at batch 1, an image may be halved five times, and a decoder may be traced for one new token.
_GUESSES = ((2, 7, 10), (1, 7, 10), (1, 32, 10), (1, 2, 2), (1, 1, 2))
_PAST = 5  # tokens in a cache
_LIMIT_LOG2 = 28  # elements in one made-up input: 2 GiB while they are drawn as float64
_CACHE_NAME = re.compile("past|cache|kv", re.IGNORECASE)
_ENCODER_NAME = re.compile("encoder|cross", re.IGNORECASE)


class Input(NamedTuple):
    name: str
    dtype: np.dtype | None  # None if it is no tensor
    shape: Sequence[int | str | None] | None  # an open size has a name, or is None


class _Layout(NamedTuple):
    """A decoder's caches grow along their last open axis, and its masks span the cached tokens and the new."""

    caches: Collection[str] = ()
    masks: Collection[str] = ()


class _Guess(NamedTuple):
    layout: _Layout
    past: int
    tokens: int
    random: np.random.Generator


def samples(model: Path, inputs: Sequence[Input], options: Options) -> Iterator[Feeds]:
    """One guess after another, until the model takes one."""
    arrays = {} if options.inputs is None else _load(options.inputs, inputs)
    declared = {
        each.name: None if each.shape is None else tuple(s if isinstance(s, int) else UNKNOWN for s in each.shape)
        for each in inputs
    }
    known = dict(options.expected_shapes(declared)[0])
    for name, array in arrays.items():
        known[name] = list(array.shape)
    for each in inputs:
        if each.dtype is None or (each.name not in arrays and each.dtype.kind in "OSU"):
            remedy = "fuse it without verifying" if each.dtype is None else "give it with --inputs"
            raise CannotVerifyError(f"no value can be made up for input {each.name!r} of {model}; {remedy}")
        if each.name not in known:
            raise CannotVerifyError(f"{model} does not give the rank of {each.name!r}; give --input-shape or --inputs")
    tried = []
    for batch, length, tokens in _GUESSES:
        for layout in _layouts(inputs, known):
            shapes, past = _shapes(inputs, known, layout, batch, length)
            if (shapes, tokens) not in tried:
                tried.append((shapes, tokens))
                guess = _Guess(layout, past, tokens, np.random.default_rng(0))
                missing = (each for each in inputs if each.name not in arrays)
                yield arrays | {each.name: _made_up(model, each, shapes[each.name], guess) for each in missing}


def described(feeds: Feeds) -> str:
    shapes = [f"{name} {array.shape}" for name, array in feeds.items()]
    return ", ".join(shapes[:6]) + (f" and {len(shapes) - 6} more" if len(shapes) > 6 else "")


def _layouts(inputs: Sequence[Input], known: _Shapes) -> Iterator[_Layout]:
    """By the inputs' names, then without a cache, and last by their ranks alone."""
    own = [each for each in inputs if not _ENCODER_NAME.search(each.name)]
    stores = [each.name for each in own if len(known[each.name]) >= 3 and not _is_mask(each.name) and _is_real(each)]
    masks = [each.name for each in own if _is_mask(each.name)]
    if caches := [name for name in stores if _CACHE_NAME.search(name)]:
        yield _Layout(caches, masks)
    yield _Layout()
    if caches := [name for name in stores if len(known[name]) >= 4]:
        guesses = [[each.name] for each in own if len(known[each.name]) == 2][1:4]
        yield from (_Layout(caches, guess) for guess in ([masks] if masks else guesses))


def _shapes(
    inputs: Sequence[Input], known: _Shapes, layout: _Layout, batch: int, length: int
) -> tuple[dict[str, list[int]], int]:
    """With every open size chosen, and the number of cached tokens. A size follows others of its name or role."""

    def role(each: Input, axis: int) -> str:
        sizes = each.shape if each.shape is not None else [None] * len(known[each.name])
        if each.name in layout.caches:
            opens = [place for place, size in enumerate(sizes) if not isinstance(size, int)]
            return "past" if opens and axis == opens[-1] > 0 else "batch" if axis in opens else "fixed"
        if each.name in layout.masks and axis == len(sizes) - 1:
            return "total"
        return "length" if axis else "batch"

    places = [
        (each.name, axis, each.shape[axis] if each.shape else None, role(each, axis))
        for each in inputs
        for axis in range(len(known[each.name]))
    ]
    by_name: dict[str, int] = {}
    by_role: dict[str, int] = {}
    for name, axis, stated, part in places:
        is_token_axis = bool(layout.caches) and (part, axis) == ("length", 1) and not _ENCODER_NAME.search(name)
        if (size := known[name][axis]) != UNKNOWN and (is_token_axis or not isinstance(stated, int)):
            by_role.setdefault(part, size)
            if isinstance(stated, str) and part != "total":
                by_name.setdefault(stated, size)
    length = by_role.get("length", length)
    past = by_role.get("past", max(by_role["total"] - length, 0) if "total" in by_role else _PAST)
    usual = {"batch": by_role.get("batch", batch), "length": length, "past": past, "total": past + length}
    shapes = {name: list(shape) for name, shape in known.items()}
    for name, axis, stated, part in places:
        if shapes[name][axis] == UNKNOWN:
            # Exporters name a mask's length as they please, even like that of the new tokens.
            terms = stated.replace(" ", "").split("+") if isinstance(stated, str) and part != "total" else []
            if len(terms) == 1:  # one name has one size, even on a first axis
                by_name.setdefault(terms[0], usual[part])
            sizes = [int(term) if term.isdigit() else by_name.get(term, usual[part]) for term in terms]
            shapes[name][axis] = sum(sizes) if sizes else usual[part]
    return shapes, past if layout.caches else 0


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _is_real(each: Input) -> bool:
    return each.dtype is not None and each.dtype.kind not in "biuOSU"


def _made_up(model: Path, each: Input, shape: list[int], guess: _Guess) -> np.ndarray:
    layout, past, tokens, random = guess
    if math.prod(shape) > 2**_LIMIT_LOG2:
        raise ArgumentError(
            f"{model}: its input {each.name!r} of shape {shape} is past verification's limit of "
            f"2^{_LIMIT_LOG2} elements; export it with smaller or open sizes, or fuse it without verifying"
        )
    array: np.ndarray
    if _is_mask(each.name) or each.name in layout.masks or (layout.caches and each.name == "use_cache_branch"):
        array = np.ones(shape)
    elif _is_real(each):
        array = random.standard_normal(shape)
    elif each.name in ("position_ids", "cache_position") and shape:
        array = np.broadcast_to(past + np.arange(shape[-1]), shape)
    else:  # indices, which must stay within tables of unknown length
        array = random.integers(tokens if each.name in ("input_ids", "token_ids") else 2, size=shape)
    return np.asarray(array).astype(each.dtype, order="C")


def _load(path: Path, inputs: Sequence[Input]) -> Feeds:
    """Nothing is unpickled."""
    advice = "write it with numpy.savez(file, name=array, ...)"
    try:
        if path.exists() and not (path.is_file() and zipfile.is_zipfile(path)):
            raise ArgumentError(f"{path} is not an .npz file; {advice}")
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except ArgumentError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(f"cannot read {path}: {error}; {advice}") from None
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(f"{path} holds {'files that are no' if arrays else 'no'} arrays; {advice}")
    by_name = {each.name: each for each in inputs}
    feeds = {}
    for name, array in arrays.items():
        if not (each := by_name.get(name) or by_name.get(name.removesuffix(":0"))):
            raise ArgumentError(f"{path} holds {name!r}; the model's inputs are {', '.join(by_name)}")
        feeds[each.name] = _fitted(array, each, path)
    return feeds


def _fitted(array: np.ndarray, each: Input, path: Path) -> np.ndarray:
    """In the input's dtype. Real numbers may be rounded to it, as NumPy's default is float64."""
    if each.shape is not None:
        wanted = [size if isinstance(size, int) else UNKNOWN for size in each.shape]
        if len(wanted) != array.ndim or any(a not in (UNKNOWN, b) for a, b in zip(wanted, array.shape, strict=True)):
            raise ArgumentError(f"{path} gives {each.name!r} the shape {list(array.shape)}, but the model has {wanted}")
    if array.dtype == "V2":  # the format has no name for bfloat16
        array = array.view(ml_dtypes.bfloat16)
    if each.dtype is None or (each.dtype.kind == "O" and array.dtype.kind in "SU"):
        return array.astype(object)
    if (array.dtype.kind in "biuf" or array.dtype == ml_dtypes.bfloat16) and each.dtype.kind != "O":
        with np.errstate(all="ignore"):
            fitted = array.astype(each.dtype, order="C")
        if np.array_equal(*((np.isfinite(fitted), np.isfinite(array)) if _is_real(each) else (fitted, array))):
            return fitted
    elif array.dtype.kind == each.dtype.kind == "c":
        return array.astype(each.dtype)
    raise ArgumentError(f"{path} gives {each.name!r} {array.dtype} values that the model's {each.dtype} cannot hold")
