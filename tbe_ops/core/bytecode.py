"""Telling whether a source text is that of a function that runs. Its file may have changed since it was imported."""

import dis
from types import CodeType
from typing import Any

_MEANINGFUL = {*dis.hasname, *dis.hasconst, *dis.haslocal, *dis.hasfree, *dis.hascompare, dis.opmap.get("BINARY_OP")}


def meaning(compiled: CodeType) -> list[Any]:
    """Its names, constants and operators in their order, which do not depend on the file around it."""
    values = [each.argval for each in dis.get_instructions(compiled) if each.opcode in _MEANINGFUL]
    return [meaning(each) if isinstance(each, CodeType) else each for each in values]
