"""Which nodes of a graph do more than compute. A file's nodes can write files, call Python or end the process."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from tensorflow.python.framework import op_def_registry

# TensorFlow takes most of these for pure, and may run such a node while it only infers shapes.
_NEVER_LOADED = re.compile(
    r"PyFunc(Stateless)?|EagerPyFunc|XlaCustomCall(V2)?|Debug(Identity|NanCount|NumericSummary)(V\d)?"
)
_ALSO_OUTWARD = re.compile(r"Abort|ReadFile|MatchingFiles|ImmutableConst|GenerateVocabRemapping|.*(TextFile|Dataset).*")
# Any node that TensorFlow calls stateful is refused, but for these, whose state stays in the session.
_INWARD = re.compile(
    r"If|Case|While|StatefulPartitionedCall|Assert|Print|CheckNumerics(V2)?|GuaranteeConst|Empty|DeepCopy|"
    r"Random(Uniform(Int)?|StandardNormal|Shuffle|Gamma|Poisson(V2)?)|(Parameterized)?TruncatedNormal|Multinomial|"
    r"StatelessRandomGet.*|TensorArray.*|Stack.*|"
    r"Variable(V2|Shape)?|VarHandleOp|VarIsInitializedOp|(Read|Assign(Add|Sub)?)VariableOp|DisableCopyOnRead|"
    r"ResourceGather(Nd)?|(Mutable)?HashTable(V2)?|LookupTable(Find|Size|Import|Insert)V2|InitializeTableV2"
)


def all_nodes(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def never_loaded(graph_def: Any) -> Any | None:
    """A node that calls foreign code or writes a file, and might do so as soon as the graph is imported."""
    return next((node for node in all_nodes(graph_def) if _NEVER_LOADED.fullmatch(node.op)), None)


def never_run(graph_def: Any, allowed: Iterable[str] = ()) -> Any | None:
    """A node that reaches outside the session, in the graph or in a function that it can call."""
    nodes = (*graph_def.node, *(node for function in called_functions(graph_def) for node in function.node_def))
    return next((node for node in nodes if node.op not in allowed and _reaches_outside(node.op)), None)


def _reaches_outside(op_type: str) -> bool:
    if _NEVER_LOADED.fullmatch(op_type) or _ALSO_OUTWARD.fullmatch(op_type):
        return True
    definition = op_def_registry.get(op_type)
    return definition is not None and definition.is_stateful and not _INWARD.fullmatch(op_type)


def called_functions(graph_def: Any) -> list[Any]:
    """Those of the library that the graph's nodes lead to."""
    library = {function.signature.name: function for function in graph_def.library.function}
    gradients = {each.function_name: each.gradient_func for each in graph_def.library.gradient}
    called: dict[str, Any] = {}
    pending = list(graph_def.node)
    while pending:
        node = pending.pop()
        names = [node.op, *_functions_named(node.attr.values())]
        if node.op == "SymbolicGradient":
            names += gradients.values()
        for name in names:
            if name in library and name not in called:
                called[name] = library[name]
                pending += library[name].node_def
    return list(called.values())


def _functions_named(attributes: Iterable[Any]) -> Iterator[str]:
    for attribute in attributes:
        for function in [attribute.func] if attribute.HasField("func") else attribute.list.func:
            yield function.name
            yield from _functions_named(function.attr.values())
