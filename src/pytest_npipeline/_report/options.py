"""The command-line and ini options. The idle plugin imports this."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Any

import pytest

from pytest_npipeline._current import DEFAULT_SEED, Options

WORKER_SEED = "npipeline_seed"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("npipeline", "pipeline fault injection")

    def add(flag: str, text: str, ini_type: Any, **details: Any) -> None:
        group.addoption(flag, default=None, help=text.replace("%", "%%"), **details)
        parser.addini(flag.lstrip("-").replace("-", "_"), text, type=ini_type, default=None)

    add(
        "--npipeline-cov",
        "Show which nodes, policy rules and circuit breakers no test exercised.",
        "bool",
        action="store_true",
    )
    add(
        "--npipeline-cov-fail-under",
        "Show recovery coverage, and fail if its total is under N percent.",
        "float" if pytest.version_tuple >= (8, 4) else "string",
        metavar="N",
    )
    group.addoption(
        "--no-npipeline-cov",
        action="store_true",
        help="Turn off the recovery coverage table and its gate, wherever they were set.",
    )
    add(
        "--npipeline-report",
        "Write a page with each pipeline's graph and each failed test's timeline.",
        "string",
        metavar="FILE.html",
    )
    add(
        "--npipeline-seed",
        f"The seed of jitter and random faults: a whole number, or 'random'. Default: {DEFAULT_SEED}.",
        "string",
        metavar="SEED",
    )


def read_options(config: pytest.Config) -> Options:
    is_off = config.getoption("no_npipeline_cov")
    fail_under = None if is_off else _fail_under(config)
    is_asked = bool(_value(config, "npipeline_cov")) or fail_under is not None
    return Options(_seed(config), is_asked and not is_off, fail_under, _page(config))


def _value(config: pytest.Config, name: str) -> Any:
    """The command line wins over the ini file."""
    given = config.getoption(name)
    try:
        return config.getini(name) if given is None else given
    except (
        TypeError,
        ValueError,
        pytest.UsageError,
    ) as error:  # which, depends on pytest's version
        raise pytest.UsageError(f"Mend the ini option {name}: {error}") from None


def _refusal(config: pytest.Config, name: str, wanted: str) -> pytest.UsageError:
    is_ini = config.getoption(name) is None
    place = f"The ini option {name}" if is_ini else f"--{name.replace('_', '-')}"
    return pytest.UsageError(f"{place} takes {wanted}, not {_value(config, name)!r}.")


def _seed(config: pytest.Config) -> int:
    if WORKER_SEED in getattr(config, "workerinput", ()):
        return int(config.workerinput[WORKER_SEED])  # type: ignore[attr-defined]
    text = _value(config, "npipeline_seed")
    if text is None:
        return DEFAULT_SEED
    if text.lower() == "random":
        return random.SystemRandom().randrange(2**32)
    try:
        return int(text)
    except ValueError:
        raise _refusal(config, "npipeline_seed", "a whole number or 'random'") from None


def _fail_under(config: pytest.Config) -> float | None:
    value = _value(config, "npipeline_cov_fail_under")
    if value is None:
        return None
    try:
        if 0 <= float(value) <= 100:
            return float(value)
    except ValueError:
        pass
    raise _refusal(config, "npipeline_cov_fail_under", "a number from 0 to 100")


def _page(config: pytest.Config) -> Path | None:
    name = _value(config, "npipeline_report")
    if not name:
        return None
    is_ini = config.getoption("npipeline_report") is None
    path = (config.rootpath if is_ini else config.invocation_params.dir) / Path(name).expanduser()
    # With the value forgotten, the next argument is taken: a test file, which must not be replaced.
    if path.suffix.lower() not in (".html", ".htm"):
        raise _refusal(config, "npipeline_report", "the name of a file that ends in .html")
    return path
