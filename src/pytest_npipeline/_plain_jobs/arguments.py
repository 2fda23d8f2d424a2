"""Checks the marker's `job`, `watch`, `recover` and `invariant`, and finds what they name."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple
from unittest.mock import NonCallableMock

from npipeline import ConfigurationError
from pytest_npipeline._interception.dependencies import Dependency
from pytest_npipeline._support.objects import listed

__tracebackhide__ = True

_JOB_FORM = 'Write job=sync.main, job=Importer.run or job="sync.main".'
_WATCH_FORM = (
    'Write watch=["gateway", "shop.billing.charge"], or, with options, '
    'watch={"gateway": {"errors": [TimeoutError]}}.'
)
_DEFAULT_OPTIONS: dict[str, Any] = {
    "name": None,
    "errors": None,
    "refusals": (),
    "reliable": (),
    "replies": None,
    "on_disconnect": None,
}


class JobFunction(NamedTuple):
    """The job's function and, if the marker names a bound method, the object that it is bound to."""

    function: FunctionType
    owner: object


def misuse(problem: str) -> ConfigurationError:
    return ConfigurationError(f"@pytest.mark.explore: {problem}")


def find_job(given: object) -> JobFunction:
    job: Any = _resolved("job", given, _JOB_FORM) if isinstance(given, str) else given
    function, owner = (job.__func__, job.__self__) if inspect.ismethod(job) else (job, None)
    if type(function) is not FunctionType:
        raise misuse(f"job= takes a Python function or method, {_instead_of(job)}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise misuse(
            f"job={function.__qualname__} is a generator, which does its work only after the call "
            "has returned. Name the function that reads it to its end."
        )
    return JobFunction(function, owner)


def _instead_of(job: Any) -> str:
    kind = type(job).__name__
    if isinstance(job, type):
        return f"not a class. Name the method that does the work, as in job={job.__name__}.run."
    if inspect.isfunction(getattr(job, "callback", None)):
        return f"not a click command. Name its callback: job={job.callback.__name__}.callback."
    if isinstance(job, functools.partial):
        return "not a partial. Name the function inside it. The test passes the arguments."
    if inspect.isfunction(inner := getattr(job, "__wrapped__", None)):
        return f"not a {kind}. Name the function inside it: job={inner.__name__}.__wrapped__."
    if callable(job) or inspect.ismodule(job):
        return f"not a {kind}. {_JOB_FORM}"
    return f"not a {kind}. Name the job, and do not call it. {_JOB_FORM}"


def find_hook(option: str, given: object) -> Callable[..., object] | None:
    """Return the function of `recover=` or `invariant=`, which may be given as a dotted path."""
    form = f"Write {option}=lambda *args, **kwargs: ..., with the parameters of the job."
    hook = _resolved(option, given, form) if isinstance(given, str) else given
    if hook is not None and not callable(hook):
        raise misuse(f"{option}= takes a function, not a {type(hook).__name__}. {form}")
    return hook


def with_arguments(
    option: str, hook: Callable[..., object] | None, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[], object] | None:
    """Bind a hook to the job's arguments, and raise `ConfigurationError` if it cannot take them."""
    if hook is None:
        return None
    try:
        inspect.signature(hook, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        parameters = ", ".join([*(f"arg{n + 1}" for n in range(len(args))), *kwargs])
        raise misuse(
            f"{option}= is called with the job's arguments, and cannot take them: {error}. Write "
            f"{option}={f'lambda {parameters}'.strip()}: ..."
        ) from None
    except (ValueError, NameError):  # Its signature cannot be read.
        pass
    return functools.partial(hook, *args, **kwargs)


def read_watch(given: object) -> dict[str, Mapping[str, Any]]:
    """Return the options for each name in `watch=`."""
    pairs: Any = given.items() if isinstance(given, Mapping) else [(n, {}) for n in listed(given)]
    watch = {}
    for name, options in pairs if given is not None else ():
        if not isinstance(name, str):
            raise misuse(
                f"watch= takes dotted paths and fixture names, not a {type(name).__name__}. "
                + _WATCH_FORM
            )
        if not isinstance(options, Mapping):
            raise misuse(f"watch= maps {name!r} to a dict of options. {_WATCH_FORM}")
        for option in options.keys() - _DEFAULT_OPTIONS.keys():
            known = ", ".join(_DEFAULT_OPTIONS)
            raise misuse(f"watch= has no option {option!r}. It takes {known}. {_WATCH_FORM}")
        watch[name] = options
    return watch


def named_dependencies(
    watch: Mapping[str, Mapping[str, Any]], fixtures: Mapping[str, Any], fakes: Sequence[Dependency]
) -> list[Dependency]:
    """Return what `watch=` names. One of the `fakes` can also be named as the sweep prints it."""
    known = {**{fake.name: fake.subject for fake in reversed(fakes)}, **fixtures}
    dependencies: dict[str, Dependency] = {}
    for path, given in watch.items():
        subject, options = _subject(path, known), {**_DEFAULT_OPTIONS, **given}
        if options["name"] is None:
            options["name"] = path.rpartition(".")[2]
        try:
            dependency = Dependency.of(subject, **options)
        except ConfigurationError as error:
            problem = str(error).replace("with_dependency()", "watch=")
            raise misuse(problem.replace("with_dependency", "watch=")) from None
        if dependencies.setdefault(dependency.name.casefold(), dependency) is not dependency:
            raise misuse(
                f"two things in watch= are called {dependency.name!r}. Give one a name of its own: "
                f'watch={{"{path}": {{"name": "other"}}}}.'
            )
    return list(dependencies.values())


def _subject(path: str, known: Mapping[str, Any]) -> object:
    """Return the object that a path names or, for a function, the path itself."""
    first, *attributes = path.split(".")
    if first in known:
        try:
            return functools.reduce(getattr, attributes, known[first])
        except AttributeError:  # A module may have the same name as a fixture.
            pass
    form = f"The test has {', '.join(sorted(known)) or 'no fixtures'}. {_WATCH_FORM}"
    found = _resolved("watch", path, form)
    is_function = inspect.isroutine(found) or isinstance(found, functools.partial)
    return path if is_function and not isinstance(found, NonCallableMock) else found


def _resolved(option: str, path: str, form: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ValueError, ImportError, AttributeError) as error:
        raise misuse(f"{option}= names {path!r}, which was not found: {error}. {form}") from None
