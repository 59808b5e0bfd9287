"""Every operator's function on arrays. functions.pyi spells them out for editors and type checkers."""

from tbe_ops.operators.registry import operators

__all__ = list(operators())

globals().update({name: operator.function for name, operator in operators().items()})
