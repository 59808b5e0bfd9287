"""Whether a chip can run the nodes of ours that a model came with."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tbe_ops.backends.sim.binaries import chip_refusal, describe
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import Chip, find_chip
from tbe_ops.core.declarations import (
    UNKNOWN,
    Combination,
    Declaration,
    Sizes,
    attributes_from_node,
    combinations_on,
    refusing,
)
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.input_shapes import DeclaredShapes, InputShapes, compiled_shapes, complete_shapes
from tbe_ops.fusion.options import Options
from tbe_ops.operators.registry import operator_of

Cast = tuple[str, str]  # from a dtype, to a dtype

_WIDENINGS = (("float16", "float32"), ("bfloat16", "float32"))  # in every precision mode (sub_ops_store.cc)
_EASY_SIZE = 16  # stands for a size that only ATC can work out: one block, which every chip takes
_ATTRIBUTE_KINDS: dict[str, tuple[Any, str]] = {
    "bool": (int, "0 or 1"),
    "int": (int, "an integer"),
    "float": (float, "a float"),
    "str": (str, "a string"),
    "listInt": (list | tuple, "a list of integers"),
}


class NodeInput(NamedTuple):
    """None is what we cannot work out, though ATC may: the dtype, the rank or a size. A size of -1 stays open."""

    dtype: str | None
    shape: tuple[int | None, ...] | None


class FusedNode(NamedTuple):
    name: str
    op_type: str
    inputs: Sequence[NodeInput | None]  # None if absent
    attributes: Mapping[str, Any]
    output_count: int | None = None  # a GraphDef does not say


class FusedModel(Protocol):
    """A model that came with our nodes."""

    def nodes(self, shapes: InputShapes) -> list[FusedNode]:
        """As ATC will see them, given these shapes."""

    def choose_forms(self, soc: str) -> bool:
        """Whether any node has become the chip's form of its operator, which `save_with_sizes` will then write."""

    def loses_sizes(self) -> bool:
        """Whether ATC would forget a size that a kernel must know, and that `save_with_sizes` can state."""

    def save_with_sizes(self, output: Path) -> None: ...


def check_fused_model(model: Path, fused: FusedModel, inputs: DeclaredShapes, options: Options) -> list[str]:
    """Raise ArgumentError if a node is malformed or, for `convert`, cannot be compiled. Returns the warnings."""
    if options.roundings is None or options.soc is None:
        _check_well_formed(model, fused.nodes({}))
        return []
    compiled = compiled_shapes(complete_shapes(inputs, options.input_shape), options.dynamic_dims)
    nodes = [node for shapes in compiled for node in fused.nodes(shapes)]
    return _check_on_chip(model, nodes, find_chip(options.soc), options.roundings)


def _check_on_chip(model: Path, nodes: Sequence[FusedNode], chip: Chip, roundings: Collection[Cast]) -> list[str]:
    """Raise ArgumentError if a node is malformed, or if what is known of it shows that the chip cannot run it.

    `roundings` are those that ATC's precision mode allows. Returns a warning for each operator that depends on one.
    """
    _check_well_formed(model, nodes)
    warnings = []
    for node in _distinct(nodes):
        declaration = operator_of(node.op_type).declaration
        inputs, attributes = checked_arguments(declaration, node)
        sizes = declared_sizes(declaration, inputs, attributes)
        try:
            combination = _choose_dtypes(declaration, inputs, chip, roundings)
            if sizes and all(given.dtype for given in inputs.values()):
                _check_shapes(declaration, inputs, attributes, sizes, combination, chip)
        except ArgumentError as error:
            raise ArgumentError(
                f"{model}: {chip.name} cannot run its {node.op_type} node {node.name!r}: {error}. "
                "Give the original model, so that only what this chip runs is fused"
            ) from None
        lacks_bfloat16 = "bf162f32" not in chip.intrinsics["vconv"]
        for name, given in inputs.items():
            chosen = combination[name][0]
            if (given.dtype, chosen) in roundings or (given.dtype == "bfloat16" and lacks_bfloat16):
                warnings.append(
                    f"ATC will have to run {node.op_type} in {chosen} on {chip.name}: {_lacks_kernel(inputs)}"
                )
                break
    return list(dict.fromkeys(warnings))


def _check_well_formed(model: Path, nodes: Sequence[FusedNode]) -> None:
    for node in _distinct(nodes):
        declaration = operator_of(node.op_type).declaration
        try:
            declared_sizes(declaration, *checked_arguments(declaration, node))
        except ArgumentError as error:
            raise ArgumentError(f"{model}: its {node.op_type} node {node.name!r} is malformed: {error}") from None


def _distinct(nodes: Sequence[FusedNode]) -> list[FusedNode]:
    """The first of each kind, as every layer of a model asks the same."""
    first: dict[str, FusedNode] = {}
    for node in nodes:
        first.setdefault(repr(node._replace(name="")), node)
    return list(first.values())


def checked_arguments(declaration: Declaration, node: FusedNode) -> tuple[dict[str, NodeInput], dict[str, Any]]:
    """The inputs that are given, by name, and all attributes."""
    if len(node.inputs) > len(declaration.inputs):
        raise ArgumentError(f"it has {len(node.inputs)} inputs, and takes at most {len(declaration.inputs)}")
    if (node.output_count or 0) > len(declaration.outputs):
        raise ArgumentError(f"it has {node.output_count} outputs, and gives {len(declaration.outputs)}")
    inputs = {each.name: given for each, given in zip(declaration.inputs, node.inputs, strict=False) if given}
    if missing := [each.name for each in declaration.inputs if not each.optional and each.name not in inputs]:
        raise ArgumentError(f"{missing[0]} is missing")
    declared = {each.name: each.type for each in declaration.attributes}
    for name, value in node.attributes.items():
        if name not in declared:  # ATC would pass over it, and compute with the default of the one that was meant
            raise ArgumentError(f"it has no attribute {name!r}, only {', '.join(declared)}")
        # The package's parsers convert nothing.
        kind, words = _ATTRIBUTE_KINDS[declared[name]]
        if not isinstance(value, kind):
            raise ArgumentError(f"{name} is {value!r}; it must be {words}")
    return inputs, attributes_from_node(declaration, node.attributes)


def declared_sizes(
    declaration: Declaration, inputs: Mapping[str, NodeInput], attributes: Mapping[str, Any]
) -> Sizes | None:
    """None if a rank is unknown. Raises ArgumentError if the known sizes disagree."""
    if any(given.shape is None for given in inputs.values()):
        return None
    shapes = {name: [UNKNOWN if size is None else size for size in given.shape or ()] for name, given in inputs.items()}
    with refusing():
        return Sizes(declaration, shapes, attributes, on_chip=True)


def _choose_dtypes(
    declaration: Declaration, inputs: Mapping[str, NodeInput], chip: Chip, roundings: Collection[Cast]
) -> Combination:
    """As ATC does, input by input: its own dtype, or else a wider one, or else a narrower one."""
    combinations = combinations_on(declaration, chip)
    if not combinations:
        raise ArgumentError("the chip lacks this operator")

    def casts(combination: Combination) -> list[Cast]:
        return [(given.dtype, combination[name][0]) for name, given in inputs.items() if given.dtype]

    costs = dict.fromkeys(_WIDENINGS, 1) | dict.fromkeys(roundings, 2)
    reachable = [each for each in combinations if all(a == b or (a, b) in costs for a, b in casts(each))]
    if not reachable:
        raise ArgumentError(_lacks_kernel(inputs))
    return min(reachable, key=lambda each: [costs.get(cast, 0) for cast in casts(each)])


def _lacks_kernel(inputs: Mapping[str, NodeInput]) -> str:
    return "it has no kernel for " + ", ".join(f"{given.dtype} {name}" for name, given in inputs.items() if given.dtype)


def _check_shapes(
    declaration: Declaration,
    inputs: Mapping[str, NodeInput],
    attributes: Mapping[str, Any],
    sizes: Sizes,
    combination: Combination,
    chip: Chip,
) -> None:
    """Sizes that only ATC can work out are guessed: first those that must be known, then all. Either may pass."""
    reason = None
    for guessed in (sizes.fixed_on_chip, set(sizes.values)):
        guesses = dict.fromkeys(guessed, _EASY_SIZE) | {s: n for s, n in sizes.values.items() if n != UNKNOWN}
        shapes = {
            name: tuple(
                guesses.get(symbol, UNKNOWN) if size is None else size
                for size, symbol in zip(given.shape or (), sizes.symbols[name], strict=True)
            )
            for name, given in inputs.items()
        }
        try:
            with refusing():
                filled = Sizes(declaration, shapes, attributes, on_chip=True)
        except ArgumentError:  # the guess is wrong
            continue
        shapes |= {output.name: filled.shape(output.name) for output in declaration.outputs}
        tensors = [
            describe(Layout(combination[each.name][0], shapes[each.name])) if each.name in shapes else None
            for each in declaration.tensors
        ]
        if not (refusal := chip_refusal(declaration, [*tensors, *attributes.values()], chip)):
            return
        reason = reason or refusal.removeprefix(f"on {chip.name}, ")
    if reason:
        raise ArgumentError(reason)
