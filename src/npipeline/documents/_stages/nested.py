"""Defines the stages that contain other stages: `$subPipeline`, `$facet`, `$lookup` and `$unionWith`."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from npipeline._text import brief
from npipeline.documents._errors import DocumentDefinitionError
from npipeline.documents._operators.logic import definitions
from npipeline.documents._plan import (
    Appender,
    ChildStage,
    Collector,
    ItemStage,
    ParallelStage,
    Plan,
    StatefulStage,
    Substitute,
)
from npipeline.documents._registry import RegisteredPipeline
from npipeline.documents._scope import SYSTEM_VARIABLES, CompileScope, is_operator
from npipeline.documents._stages.merging import Concat, Facet, Gap, Zip
from npipeline.documents._values import (
    MISSING,
    Document,
    Expression,
    Key,
    Path,
    Variables,
    candidates,
    element_at,
    is_position,
    key,
    or_null,
    with_field,
    wrong_type,
)

_KINDS = ("ref", "pipeline", "parallel")
_OPTIONS = ("globals", "input", "onError", "perDocument")
_MERGERS: dict[str, type[Facet | Zip]] = {"concat": Concat, "zip": Zip, "facet": Facet}
_GLOBAL_NAME = re.compile(r"[^\W\d]\w*")


def compile_sub_pipeline(spec: Any, scope: CompileScope) -> Plan:
    steps = scope.expect(spec, list)
    return [_step(step, scope.at(index), None) for index, step in enumerate(steps)]


def global_names(given: Any, scope: CompileScope) -> dict[str, Any]:
    """Check the names of global variables, and return `given` with any leading `$$` removed."""
    named = {}
    for written, value in scope.expect(given, dict).items():
        name = written.removeprefix("$$")
        if name in SYSTEM_VARIABLES or name in named or not _GLOBAL_NAME.fullmatch(name):
            raise scope.error(
                f"{brief(written)} cannot name a variable. Use letters, digits and _, each name "
                f"once, and none of {', '.join(SYSTEM_VARIABLES)}."
            )
        named[name] = value
    return named


def _step(spec: Any, scope: CompileScope, merge: str | None) -> ChildStage:
    """Compile one step. If it is a branch of a parallel step, `merge` is that step's merge mode."""
    scope.count_stage()
    spec = {"ref": spec} if type(spec) is str else spec
    if type(spec) is not dict or is_operator(spec):
        raise scope.error(
            f'{brief(spec)} is not a step. Write "name", or put stages in {{"pipeline": [...]}}.'
        )
    if "version" in spec:
        raise scope.error('a version is part of the reference. Write it like "name@2".')
    if "merge" in spec and "parallel" not in spec:
        raise scope.error("merge belongs beside parallel. Move it there, or remove it.")
    scope.options(spec, [], [*_KINDS, *_OPTIONS, "merge"])
    if sum(kind in spec for kind in _KINDS) != 1:
        raise scope.error("a step has exactly one of ref, pipeline and parallel. Mend it.")

    compilation, place = scope.compilation, scope.at("globals")
    reads = compilation.field_reads
    variables = {
        name: place.at(name).expression(value)
        for name, value in global_names(spec.get("globals", {}), place).items()
    }
    variables_read_fields, reads = compilation.field_reads != reads, compilation.field_reads
    source = _input(spec["input"], scope.at("input")) if "input" in spec else None
    input_reads_fields = compilation.field_reads != reads
    per_document = spec.get("perDocument", variables_read_fields or input_reads_fields)
    scope.at("perDocument").expect(per_document, bool)
    skips = _choice(spec, "onError", ("bubble", "skip"), scope) == "skip"

    composites = ("ref" in spec) + (per_document or skips) + skips
    name, entry, body = _body(spec, scope.binding(variables).inside(composites))
    return ChildStage(
        name,
        scope.path,
        body,
        registered=entry,
        variables=variables,
        input=source,
        variables_read_fields=variables_read_fields,
        input_reads_fields=input_reads_fields,
        per_document=per_document,
        skips=skips,
        substitute=_substitute(merge, per_document),
    )


def _choice(spec: Document, option: str, choices: tuple[str, ...], scope: CompileScope) -> str:
    """Return an option that must be one of `choices`. The first choice is the default."""
    choice: str = scope.at(option).expect(spec.get(option, choices[0]), str)
    if choice not in choices:
        raise scope.at(option).error(f"this must be {' or '.join(choices)}, not {brief(choice)}.")
    return choice


def _substitute(merge: str | None, per_document: bool) -> Substitute | None:
    def passed_on(outputs: list[Any], failed: Any) -> list[Any]:
        if failed is None:
            return outputs
        return [failed] if per_document else list(failed)

    def with_gaps(outputs: list[Any], failed: Any) -> list[Any]:
        if failed is not None:
            return [Gap.ONE_DOCUMENT if per_document else Gap.WHOLE_BRANCH]
        return [Gap.UNEVEN, *outputs] if per_document and len(outputs) != 1 else outputs

    return {None: passed_on, "zip": with_gaps}.get(merge)


def _input(spec: Any, scope: CompileScope) -> Expression:
    expression = scope.expression(spec)

    def documents(document: Document, variables: Variables) -> list[Document]:
        value = expression(document, variables)
        found = value if type(value) is list else [value]
        for item in found:
            if type(item) is not dict:
                refusal = wrong_type("each input of a child", "a document", item)
                refusal.path = scope.path
                raise refusal
        return found

    return documents


def _body(spec: Document, scope: CompileScope) -> tuple[str, RegisteredPipeline | None, Plan]:
    if "pipeline" in spec:
        return "$pipeline", None, scope.at("pipeline").plan(spec["pipeline"])
    if "parallel" in spec:
        return "$parallel", None, [_parallel(spec, scope)]
    with scope.checking():
        entry = scope.compilation.registry._find(scope.expect(spec["ref"], str))
    if entry.label in scope.callers:
        cycle = (*scope.callers[scope.callers.index(entry.label) :], entry.label)
        raise scope.error(f"there is a cycle: {' -> '.join(cycle)}. Remove one of these calls.")
    inner = replace(
        scope, path=f"{scope.path} > {entry.label}", callers=(*scope.callers, entry.label)
    )
    return entry.name, entry, inner.plan(entry.stages)


def _parallel(spec: Document, scope: CompileScope) -> ParallelStage:
    merge = _choice(spec, "merge", tuple(_MERGERS), scope)
    place = scope.at("parallel")
    branches: list[Plan] = [
        [_step(branch, place.at(index), merge)]
        for index, branch in enumerate(place.expect(spec["parallel"], list, filled=True))
    ]
    names = [f"branch{index}" for index in range(len(branches))]
    merger = functools.partial(_MERGERS[merge], names, scope.compilation.max_state_items)
    return ParallelStage("$merge", scope.path, branches, merger, f"{merge} of {len(branches)}")


_OUTER = "<outer document>"  # no variable of a user can have this name


def compile_facet(spec: Any, scope: CompileScope) -> Plan:
    names = [scope.field_name(name) for name in scope.expect(spec, dict, filled=True)]
    branches = [scope.at(name).plan(spec[name]) for name in names]
    for stage in itertools.chain(*branches):
        if stage.name == "$facet":
            raise DocumentDefinitionError(stage.path, "$facet cannot be in a $facet. Move it out.")
    merger = functools.partial(Facet, names, scope.compilation.max_state_items)
    return [ParallelStage("$facet", scope.path, branches, merger, ", ".join(names))]


def _collection(name: Any, scope: CompileScope) -> list[Document]:
    """Return the named collection. As in MongoDB, one that does not exist is empty."""
    return scope.compilation.collections.get(scope.expect(name, str, filled=True), [])


def compile_union_with(spec: Any, scope: CompileScope) -> Plan:
    options = scope.options(spec if type(spec) is dict else {"coll": spec}, ["coll"], ["pipeline"])
    documents = _collection(options["coll"], scope)
    body = scope.at("pipeline").plan(options.get("pipeline", []))
    read = StatefulStage(
        "$unionWith", scope.path, lambda _: Appender(lambda: documents, keep_input=not body)
    )
    if not body:
        return [read]
    merger = functools.partial(Concat, ["input", "pipeline"], scope.compilation.max_state_items)
    return [ParallelStage("$unionWith", scope.path, [[], [read, *body]], merger, options["coll"])]


def compile_lookup(spec: Any, scope: CompileScope) -> Plan:
    scope.options(spec, ["from", "as"], ["localField", "foreignField", "let", "pipeline"])
    target = scope.at("as").field_path(spec["as"])
    related = _related(spec, scope)
    if "pipeline" not in spec:
        if "let" in spec:
            raise scope.error("let needs a pipeline. Add one, or remove let.")
        return [
            ItemStage(
                "$lookup", scope.path, "map", lambda doc, _: with_field(doc, target, related(doc))
            )
        ]
    bound = definitions(spec.get("let", {}), scope.at("let"))
    body = scope.at("pipeline").binding(bound).inside(1).plan(spec["pipeline"])

    def attach(variables: Variables) -> Collector:
        return Collector(
            scope.compilation.max_state_items,
            lambda found: [with_field(variables[_OUTER], target, found)],
        )

    step = ChildStage(
        "$lookup",
        scope.path,
        [*body, StatefulStage("$as", scope.path, attach)],
        variables={**bound, _OUTER: lambda document, variables: document},
        input=lambda document, variables: related(document),
        per_document=True,
    )
    return [step]


def _related(spec: Document, scope: CompileScope) -> Callable[[Document], list[Document]]:
    """Return a function that finds the documents of the other collection that match a document."""
    documents = _collection(spec["from"], scope.at("from"))
    if "pipeline" in spec and "localField" not in spec and "foreignField" not in spec:
        return lambda document: documents
    scope.options(spec, ["localField", "foreignField"], spec)
    local = scope.at("localField").field_path(spec["localField"])
    foreign = scope.at("foreignField").field_path(spec["foreignField"])

    @functools.cache
    def index() -> dict[Key, list[int]]:
        positions = defaultdict(list)
        for position, document in enumerate(documents):
            for value in candidates(document, foreign):
                positions[key(or_null(value))].append(position)
        return positions

    def related(document: Document) -> list[Document]:
        wanted = set(map(key, list(_local_values(document, local)) or [None]))
        positions = {position for own in wanted for position in index().get(own, ())}
        return [documents[position] for position in sorted(positions)]

    return related


def _local_values(value: Any, path: Path) -> Iterator[Any]:
    if not path:
        if value is not MISSING:
            yield from value if type(value) is list else [value]
    elif type(value) is dict:
        yield from _local_values(value.get(path[0], MISSING), path[1:])
    elif type(value) is list and is_position(path[0]):
        yield from _local_values(element_at(value, path[0]), path[1:])
    elif type(value) is list:
        for item in value:
            if type(item) is dict:
                yield from _local_values(item, path)
