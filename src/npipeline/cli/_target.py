"""Loads what a command line names: a pipeline in Python, or a JSON file of stages."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any, TextIO

from npipeline import (
    Checkpoint,
    Definition,
    JsonLinesDeadLetterSink,
    NPipelineError,
    PipelineBuilder,
    PipelineContext,
    PipelineDefinition,
    PipelineDraft,
    PipelineExecutionError,
    ResiliencePolicyBuilder,
    hookimpl,
)
from npipeline.extend import describe_error

_FORMS = "Write file.py:Name, package.module:Name or stages.json."


class MisuseError(NPipelineError):
    """The command line names something that cannot be used."""


def _import_target(target: str) -> tuple[ModuleType, str, str]:
    """Import the file or module of `place:name`. Return the module, the place and the name."""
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
    return module, place, name


def load_plugin(target: str) -> object:
    module, place, name = _import_target(target)
    if not hasattr(module, name):
        problem = f"{place} has no plugin {name!r}." if name else "Name the plugin to use."
        raise MisuseError(f"{problem} Write --plugin {place}:Name, for an object or a class.")
    plugin = getattr(module, name)
    try:
        return plugin() if isinstance(plugin, type) else plugin
    except Exception as error:
        raise MisuseError(
            f"Making the plugin {name}() raised {describe_error(error)} If the class takes "
            "arguments, make an instance in your module, and name that."
        ) from error


def load_definition(target: str) -> Definition:
    module, place, name = _import_target(target)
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
            raise  # One of the module's own imports has failed.
        raise MisuseError(
            f"There is no module {name!r} in {os.getcwd()} or installed. {_FORMS}"
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Import the file under the name that `import` would give it.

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
        if (loaded := getattr(sys.modules[name], "__file__", None)) and Path(loaded) == path:
            return sys.modules[name]  # a pipeline and its plugin may share a file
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


_STANDARD = (None, "-")


def is_stages(target: str) -> bool:
    return target.lower().endswith(".json")


@dataclass(frozen=True, slots=True)
class Target:
    """The TARGET of a command, with the options that say how to build it."""

    target: str
    parameters: dict[str, Any]
    dead_letters: str | None = None
    registry: str | None = None
    input_path: str | None = None
    output_path: str | None = None
    checkpoint: Checkpoint | None = None
    plugin_targets: tuple[str, ...] = ()

    @property
    def writes_stdout(self) -> bool:
        return is_stages(self.target) and self.output_path in _STANDARD

    @property
    def uses_terminal(self) -> bool:
        """Whether documents are typed or shown where the live table would be drawn."""
        reads_stdin = is_stages(self.target) and self.input_path in _STANDARD
        return (reads_stdin and os.isatty(0)) or (self.writes_stdout and os.isatty(1))

    def context(self) -> PipelineContext:
        return PipelineContext(self.parameters, checkpoint=self.checkpoint)

    def plugins(self) -> list[object]:
        plugins = [load_plugin(target) for target in self.plugin_targets]
        return plugins + ([] if self.dead_letters is None else [_DeadLettersTo(self.dead_letters)])

    def describe(self, error: BaseException) -> str:
        """Return the error's message. Stages cannot set a policy, so that advice is left out."""
        if not (is_stages(self.target) and isinstance(error, PipelineExecutionError)):
            return str(error)
        from npipeline.connectors import RowError

        cause = error.__cause__ or error
        message = str(cause) if isinstance(cause, NPipelineError) else describe_error(cause)
        if error.node_id == "input" and isinstance(cause, RowError):
            message += " To set such lines aside and carry on, pass --dead-letters FILE."
        return f"Node {error.node_id!r} failed: {message}"

    def load(self) -> Definition:
        if is_stages(self.target):
            return _Stages(self)
        given = {"input": self.input_path, "output": self.output_path, "registry": self.registry}
        for option, value in given.items():
            if value is not None:
                raise MisuseError(
                    f"--{option} is for a .json file of stages. A pipeline in Python takes "
                    f"parameters, such as -p {option}={value}."
                )
        return load_definition(self.target)


class _DeadLettersTo:
    """A plugin that replaces every dead-letter sink of a pipeline with one file."""

    def __init__(self, path: str) -> None:
        self._sink = JsonLinesDeadLetterSink(path)

    @hookimpl
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        if not draft.composite_id or draft.dead_letter_sink is not None:
            draft.dead_letter_sink = self._sink


class _Stages(PipelineDefinition):
    def __init__(self, target: Target) -> None:
        # These imports are slow, and a pipeline in Python does not need them.
        from npipeline import connectors, documents

        self.pipeline_name = Path(target.target).stem
        registry = documents.PipelineRegistry.load(target.registry) if target.registry else None
        self._stages = documents.DocumentPipeline(
            documents.load_stages(target.target), registry=registry, globals=target.parameters
        )
        self._source = connectors.JsonLinesSource(_input(target.input_path), loads=documents.loads)
        self._sink = connectors.JsonLinesSink(_output(target.output_path), dumps=documents.dumps)
        self._policy = None
        if target.dead_letters is not None:
            self._policy = ResiliencePolicyBuilder().on(connectors.RowError).dead_letter().build()

    def define(self, builder: PipelineBuilder, context: PipelineContext) -> None:
        builder.connect(
            builder.add_source(self._source, "input", policy=self._policy),
            builder.add_composite(self._stages, "stages"),
            builder.add_sink(self._sink, "output"),
        )


def _input(path: str | None) -> str | IO[bytes]:
    return _bytes_of(sys.stdin, "input") if path is None or path == "-" else path


def _output(path: str | None) -> str | IO[bytes]:
    return _bytes_of(sys.stdout, "output") if path is None or path == "-" else path


def _bytes_of(stream: TextIO | None, name: str) -> IO[bytes]:
    if stream is None:
        raise MisuseError(f"Standard {name} is closed. Name a file with --{name}.")
    return stream.buffer
