"""Which errors a condition accepts. An `ExceptionGroup` is accepted if all its errors are."""

from __future__ import annotations

from collections.abc import Callable

from npipeline._errors import leaf_errors

Condition = tuple[type[Exception], ...] | Callable[[Exception], object]


def matched_errors(error: Exception, condition: Condition) -> list[Exception]:
    """The errors in `error` that `condition` was tried on, or none unless it accepts them all.

    Classes are also tried on each group itself. A predicate never sees a group: one such as
    `not isinstance(error, Fatal)` would accept it, whatever it holds.
    """
    if isinstance(condition, tuple):
        errors = leaf_errors(error, whole=condition)
        return errors if all(isinstance(each, condition) for each in errors) else []
    errors = leaf_errors(error)
    return errors if all(map(condition, errors)) else []
