"""Finds the pipeline that `file.py:Name` or `package.module:Name` names."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from npipeline import Definition, NPipelineError, PipelineDefinition
from npipeline.extend import describe_error

_FORMS = "Write file.py:Name, package.module:Name or stages.json."


class MisuseError(NPipelineError):
    """The command line names something that cannot be used."""


def load_definition(target: str) -> Definition:
    place, _, name = target.rpartition(":")
    if not place or target.lower().endswith(".py"):
        place, name = target, ""
    try:
        module = (
            _import_file(Path(place)) if place.lower().endswith(".py") else _import_module(place)
        )
    except MisuseError:
        raise
    except SystemExit as error:
        raise MisuseError(
            f"{place} exits when it is imported. Put what runs it as a script under "
            'if __name__ == "__main__":'
        ) from error
    except Exception as error:
        raise MisuseError(f"Importing {place} raised {describe_error(error)}") from error

    definition: Any = getattr(module, name, None)
    if isinstance(definition, PipelineDefinition) or _is_definition_class(definition):
        return definition  # type: ignore[no-any-return]
    if callable(definition) and not isinstance(definition, type):
        return definition  # type: ignore[no-any-return]
    problem = f"{place} has no pipeline {name!r}." if name else "Name the pipeline to use."
    choices = ", ".join(f"{place}:{choice}" for choice in _pipelines_in(module))
    fix = (
        f"Choose from {choices}."
        if choices
        else (
            f"Define a PipelineDefinition, or a function (builder, context), and write {place}:ItsName."
        )
    )
    raise MisuseError(f"{problem} {fix}")


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise MisuseError(f"{name!r} is neither a Python file nor a module. {_FORMS}")
    _search_first(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one of the module's own imports
        raise MisuseError(
            f"There is no module {name!r} in {os.getcwd()} or installed. {_FORMS}"
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Imports the file under the name that `import` would give it.

    Relative imports need that name, and dead letters record it with their items' classes.
    """
    if not path.is_file():
        raise MisuseError(f"There is no file {path}. Check the path.")
    path = path.resolve()
    root, packages = path.parent, list[str]()
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    _search_first(root)
    if packages:
        return importlib.import_module(".".join([*packages, path.stem]))
    name = path.stem
    while name in sys.modules:  # a file called csv.py must not take the place of the real module
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise MisuseError(f"Python cannot import {path.name}. Give it the ending .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _is_definition_class(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "define") and not inspect.isabstract(value)


def _pipelines_in(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if _is_definition_class(value)
        or isinstance(value, PipelineDefinition)
        or (inspect.isfunction(value) and value.__code__.co_varnames[:1] == ("builder",))
    ]
