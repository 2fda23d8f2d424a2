"""Compiles stages and expressions, and tracks the location and the variables while it does so."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from npipeline._text import brief
from npipeline.documents._errors import DocumentDefinitionError, Refusal, nearest
from npipeline.documents._limits import MAX_DEPTH, limited, require_size
from npipeline.documents._plan import ItemStage, Plan
from npipeline.documents._registry import PipelineRegistry
from npipeline.documents._values import (
    MISSING,
    Document,
    Expression,
    Path,
    Variables,
    follow,
    or_null,
)

T = TypeVar("T")
CompileOperator: TypeAlias = Callable[[Any, "CompileScope"], Expression]
CompileStage: TypeAlias = Callable[[Any, "CompileScope"], Plan]

MAX_STAGES = 10_000
MAX_COMPOSITES = 60  # The engine allows 64 levels, and the pipeline itself may be inside a few.
_MAX_UNCHECKED_GROWTH = 256
SYSTEM_VARIABLES = ("ROOT", "CURRENT", "REMOVE", "NOW")
_VARIABLE_NAME = re.compile(r"[a-z\x80-\U0010ffff][0-9A-Za-z_\x80-\U0010ffff]*")
_REFERENCE_FIELDS = ("$ref", "$id", "$db")


@dataclass
class Compilation:
    """Holds the settings and counters that are shared while one pipeline is compiled."""

    stages: Mapping[str, CompileStage]
    operators: Mapping[str, CompileOperator]
    registry: PipelineRegistry
    collections: Mapping[str, list[Document]]
    max_state_items: int
    time_limit: float
    stage_count: int = 0
    range_count: int = 0
    field_reads: int = 0
    """This goes up whenever an expression that reads the document is compiled."""
    variable_reads: Counter[str] = field(default_factory=Counter)
    """This counts the expressions that read each variable."""
    growth: int = 1
    """A document may have grown by this factor since its size was last checked."""


@dataclass(frozen=True)
class CompileScope:
    """A location in the stages, with its JSON path and the variables that are defined there."""

    compilation: Compilation = field(repr=False)
    path: str
    variables: frozenset[str]
    callers: tuple[str, ...] = ()
    """These are the registered pipelines that are being compiled, outermost first."""
    depth: int = 0
    """This counts the composite nodes that will enclose this location."""

    def at(self, step: str | int) -> CompileScope:
        suffix = f"[{step}]" if isinstance(step, int) else f".{step}"
        return replace(self, path=self.path + suffix)

    def binding(self, names: Iterable[str]) -> CompileScope:
        return replace(self, variables=self.variables.union(names))

    def inside(self, composites: int) -> CompileScope:
        if self.depth + composites > MAX_COMPOSITES:
            raise self.error(
                f"children are nested more than {MAX_COMPOSITES} levels deep. Flatten them."
            )
        return replace(self, depth=self.depth + composites)

    def error(self, reason: str) -> DocumentDefinitionError:
        return DocumentDefinitionError(self.path, reason)

    def unknown(self, what: str, name: str, known: Iterable[str]) -> DocumentDefinitionError:
        return self.error(f"the {what} {brief(name)} is not supported. {nearest(name, known)}")

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Turn a `Refusal` of a value that is written in the stages into a definition error."""
        try:
            yield
        except Refusal as refusal:
            raise self.error(refusal.with_quote) from None

    def limited(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return `function` wrapped in the pipeline's time limit."""
        return limited(function, self.compilation.time_limit, self.path)

    def expect(self, spec: Any, cls: type, *, filled: bool = False) -> Any:
        if type(spec) is not cls or (filled and not spec):
            wanted = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
            more = " that is not empty" if filled else ""
            raise self.error(f"this must be {wanted[cls]}{more}, not {brief(spec)}.")
        return spec

    def options(self, spec: Any, required: Iterable[str], optional: Iterable[str] = ()) -> Document:
        known = [*required, *optional]
        if type(spec) is not dict:
            raise self.error(f"this must be an object with {', '.join(known)}, not {brief(spec)}.")
        for name in spec:
            if name not in known:
                raise self.unknown("option", name, known)
        for name in required:
            if name not in spec:
                raise self.error(f"{name!r} is required. Add it.")
        return spec

    def only_entry(self, spec: Any, what: str) -> tuple[str, Any]:
        if type(spec) is not dict or len(spec) != 1:
            raise self.error(f"{what} must be an object with exactly one field, not {brief(spec)}.")
        [(name, argument)] = spec.items()
        return name, argument

    def field_path(self, text: Any) -> Path:
        path = tuple(self.expect(text, str).split("."))
        if len(path) > MAX_DEPTH:
            raise self.error(f"a path has more than {MAX_DEPTH} parts. Flatten the documents.")
        for name in path:
            if not name or "\0" in name or (name[0] == "$" and name not in _REFERENCE_FIELDS):
                raise self.error(
                    f"{brief(text)} cannot name a field. Write names that are not empty and do "
                    "not start with $; $getField and $setField reach any other."
                )
        return path

    def field_name(self, text: Any) -> str:
        name, *rest = self.field_path(text)
        if rest:
            raise self.error(f"{brief(text)} cannot have a dot here. Use a plain name.")
        return name

    def variable_name(self, name: Any) -> str:
        if name != "CURRENT" and not _VARIABLE_NAME.fullmatch(self.expect(name, str)):
            raise self.error(
                f"{brief(name)} cannot name a variable. Start with a small letter, and go on with "
                "letters, digits and _."
            )
        return str(name)

    def plan(self, stages: Any) -> Plan:
        compilation, plan = self.compilation, []
        for index, stage in enumerate(self.expect(stages, list)):
            place = self.at(index)
            place.count_stage()
            name, spec = place.only_entry(stage, "a stage")
            if name not in compilation.stages:
                raise place.unknown("stage", name, compilation.stages)
            reads = compilation.field_reads + compilation.variable_reads.total()
            compiled = compilation.stages[name](spec, place.at(name))
            reads = compilation.field_reads + compilation.variable_reads.total() - reads
            plan += [self._size_checked(part, reads) for part in compiled]
        return plan

    def _size_checked(self, stage: T, reads: int) -> T:
        """Add a size check to `stage` if documents may have grown a lot since the last check.

        Stages that each nest a document in itself twice make it grow exponentially, and a check
        after every stage would be slow. Each of a stage's `reads` of a field or variable can add at
        most one copy of the document, which gives an upper bound on the growth.
        """
        if not isinstance(stage, ItemStage) or stage.shape != "map":
            return stage
        self.compilation.growth *= 1 + reads
        if self.compilation.growth <= _MAX_UNCHECKED_GROWTH:
            return stage
        self.compilation.growth, function = 1, stage.function

        def checked(document: Document, variables: Variables) -> Any:
            return require_size(function(document, variables), counts_text=True)

        return replace(stage, function=checked)

    def count_stage(self) -> None:
        self.compilation.stage_count += 1
        if self.compilation.stage_count > MAX_STAGES:
            raise self.error(
                f"with its children, the pipeline has over {MAX_STAGES:,} stages. Split it up."
            )

    def expression(self, spec: Any) -> Expression:
        if type(spec) is str and spec.startswith("$"):
            return self._reference(spec)
        if type(spec) is list:
            items = self.expressions(spec)
            return lambda document, variables: [or_null(f(document, variables)) for f in items]
        if type(spec) is not dict:
            return constant(spec)
        if not is_operator(spec):
            return self._object(spec)
        name, argument = self.only_entry(spec, "an operator")
        if name not in self.compilation.operators:
            raise self.unknown("operator", name, self.compilation.operators)
        return self.compilation.operators[name](argument, self.at(name))

    def expressions(self, specs: list[Any]) -> list[Expression]:
        return [self.at(index).expression(spec) for index, spec in enumerate(specs)]

    def arguments(self, spec: Any, least: int = 0, most: int | None = None) -> list[Expression]:
        """Compile an operator's operands. A single operand needs no array around it."""
        given = len(spec) if type(spec) is list else 1
        if given < least or (most is not None and given > most):
            upper = " or more" if most is None else "" if most == least else f" to {most}"
            raise self.error(f"the number of arguments must be {least}{upper}, not {given}.")
        return self.expressions(spec) if type(spec) is list else [self.expression(spec)]

    def _object(self, spec: Document) -> Expression:
        fields = [(self.field_name(name), self.at(name).expression(v)) for name, v in spec.items()]
        return lambda document, variables: {
            name: value for name, f in fields if (value := f(document, variables)) is not MISSING
        }

    def _reference(self, text: str) -> Expression:
        if text.startswith("$$"):
            name, dot, rest = text[2:].partition(".")
            path = self.field_path(rest) if dot else ()
        else:
            name, path = "CURRENT", self.field_path(text[1:])
        if name in self.variables:
            self.compilation.variable_reads[name] += 1
            return lambda document, variables: follow(variables[name], path)
        if name == "REMOVE":
            return constant(MISSING)
        if name not in ("ROOT", "CURRENT"):
            known = [f"$${other}" for other in sorted(self.variables.union(SYSTEM_VARIABLES))]
            raise self.error(
                f"the variable $${name} is not defined here. {nearest(f'$${name}', known)} "
                "Define it in globals or with $let."
            )
        self.compilation.field_reads += 1
        return _field(path)


def _field(path: Path) -> Expression:
    if len(path) == 1:
        [name] = path
        return lambda document, variables: document.get(name, MISSING)
    if len(path) != 2:
        return lambda document, variables: follow(document, path)
    outer, inner = path

    def two_levels(document: Document, variables: Variables) -> Any:
        try:
            return document[outer][inner]
        except KeyError:
            return MISSING
        except TypeError:  # The outer value is not an object.
            return follow(document, path)

    return two_levels


def constant(value: Any) -> Expression:
    return lambda document, variables: value


def is_operator(spec: Any) -> bool:
    return type(spec) is dict and next(iter(spec), "").startswith("$")


def is_constant(spec: Any) -> bool:
    """Return whether `spec` is a scalar literal, and not a field path or a variable."""
    return not spec.startswith("$") if type(spec) is str else type(spec) not in (dict, list)
