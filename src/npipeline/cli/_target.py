"""What a command line asks to run: a pipeline in Python, or stages between two JSON Lines streams."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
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
from npipeline.cli._loading import MisuseError, load_definition
from npipeline.extend import describe_error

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
        return [] if self.dead_letters is None else [_DeadLettersTo(self.dead_letters)]

    def describe(self, error: BaseException) -> str:
        """The error's message. For stages it leaves out the advice to set a policy: they cannot."""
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
    """A plugin that puts one file in the place of every dead-letter sink of a pipeline."""

    def __init__(self, path: str) -> None:
        self._sink = JsonLinesDeadLetterSink(path)

    @hookimpl
    def npipeline_rewrite(self, draft: PipelineDraft) -> None:
        if not draft.composite_id or draft.dead_letter_sink is not None:
            draft.dead_letter_sink = self._sink


class _Stages(PipelineDefinition):
    def __init__(self, target: Target) -> None:
        # Imported here, so that a pipeline in Python does not wait for them.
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
