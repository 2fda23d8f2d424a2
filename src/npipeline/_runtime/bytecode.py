"""Spares the cheapest functions the check for a returned coroutine, which costs a third of their call."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from types import CodeType, FunctionType

_COMPUTES_A_VALUE = frozenset(
    {
        *("BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "UNARY_NOT", "UNARY_NEGATIVE"),
        *("BUILD_LIST", "BUILD_MAP", "BUILD_STRING", "BUILD_TUPLE", "LOAD_CONST"),
    }
)


def may_return_awaitable(function: object) -> bool:
    """False only if every `return` is of arithmetic, a comparison or a literal."""
    return type(function) is not FunctionType or _may_return_awaitable(function.__code__)


@functools.lru_cache(maxsize=4096)
def _may_return_awaitable(code: CodeType) -> bool:
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE):
        return True
    return any(
        step.opname == "RETURN_VALUE"
        # From Python 3.14 a subscript is a BINARY_OP too.
        and (
            step.is_jump_target or before.opname not in _COMPUTES_A_VALUE or before.argrepr == "[]"
        )
        for before, step in itertools.pairwise(dis.get_instructions(code))
    )
