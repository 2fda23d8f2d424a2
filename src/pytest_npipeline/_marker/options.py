"""The arguments of `@pytest.mark.explore`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass

import pytest

from npipeline import ConfigurationError
from npipeline.extend import require_count, require_instance
from pytest_npipeline._dependencies import listed
from pytest_npipeline._exploration.planning import Choice
from pytest_npipeline._exploration.report import checked_kinds
from pytest_npipeline._jobs.operating import Remedies


@dataclass(frozen=True)
class MarkerOptions:
    remedies: Remedies
    choice: Choice
    allowed: frozenset[str]
    max_trials: int

    @classmethod
    def of(cls, mark: pytest.Mark) -> MarkerOptions:
        """Raises `ConfigurationError` for a marker that is written wrongly."""
        try:
            inspect.signature(_read).bind(*mark.args, **mark.kwargs)
            return _read(*mark.args, **mark.kwargs)
        except (TypeError, ConfigurationError) as error:
            known = ", ".join(inspect.signature(_read).parameters)
            hint = f". It takes {known}." if isinstance(error, TypeError) else ""
            raise ConfigurationError(f"@pytest.mark.explore: {error}{hint}") from None


def _read(
    rerun: bool = True,
    replay: bool | Iterable[str] = True,
    crashes: bool = True,
    only: Iterable[str] | None = None,
    allow: Iterable[str] = (),
    max_trials: int = 2000,
) -> MarkerOptions:
    remedies = Remedies.of(rerun, replay)
    require_instance("crashes", crashes, bool)
    require_count("max_trials", max_trials)
    names = None if only is None else listed(only)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise ConfigurationError(
            f"only takes names of dependencies, methods or nodes, not {only!r}."
        )
    choice = Choice(only=names, crashes=crashes and rerun)
    return MarkerOptions(remedies, choice, frozenset(checked_kinds(allow)), max_trials)
