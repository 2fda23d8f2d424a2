"""Stages that hold other stages or read other collections: `$facet`, `$lookup`, `$unionWith`."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from npipeline.documents._errors import DocumentDefinitionError
from npipeline.documents._operators.logic import definitions
from npipeline.documents._paths import Path, candidates, element_at, is_position, with_field
from npipeline.documents._plan import Appender, Collector, Each, Parallel, Plan, Step, Whole
from npipeline.documents._scope import Scope
from npipeline.documents._stages.merging import Concat, Facet
from npipeline.documents._values import MISSING, Document, Key, Variables, key, or_null

_OUTER = "<outer document>"  # no variable of a user can have this name


def compile_facet(spec: Any, scope: Scope) -> Plan:
    names = [scope.field_name(name) for name in scope.expect(spec, dict, filled=True)]
    branches = [scope.at(name).plan(spec[name]) for name in names]
    for stage in itertools.chain(*branches):
        if stage.name == "$facet":
            raise DocumentDefinitionError(stage.path, "$facet cannot be in a $facet. Move it out.")
    merger = functools.partial(Facet, names, scope.compilation.max_state_items)
    return [Parallel("$facet", scope.path, branches, merger, ", ".join(names))]


def _collection(name: Any, scope: Scope) -> list[Document]:
    """As in MongoDB, a collection that does not exist is empty."""
    return scope.compilation.collections.get(scope.expect(name, str, filled=True), [])


def compile_union_with(spec: Any, scope: Scope) -> Plan:
    options = scope.options(spec if type(spec) is dict else {"coll": spec}, ["coll"], ["pipeline"])
    documents = _collection(options["coll"], scope)
    body = scope.at("pipeline").plan(options.get("pipeline", []))
    read = Whole(
        "$unionWith", scope.path, lambda _: Appender(lambda: documents, keep_input=not body)
    )
    if not body:
        return [read]
    merger = functools.partial(Concat, ["input", "pipeline"], scope.compilation.max_state_items)
    return [Parallel("$unionWith", scope.path, [[], [read, *body]], merger, options["coll"])]


def compile_lookup(spec: Any, scope: Scope) -> Plan:
    scope.options(spec, ["from", "as"], ["localField", "foreignField", "let", "pipeline"])
    target = scope.at("as").field_path(spec["as"])
    related = _related(spec, scope)
    if "pipeline" not in spec:
        if "let" in spec:
            raise scope.error("let needs a pipeline. Add one, or remove let.")
        return [
            Each("$lookup", scope.path, "map", lambda doc, _: with_field(doc, target, related(doc)))
        ]
    bound = definitions(spec.get("let", {}), scope.at("let"))
    body = scope.at("pipeline").binding(bound).inside(1).plan(spec["pipeline"])

    def attach(variables: Variables) -> Collector:
        return Collector(
            scope.compilation.max_state_items,
            lambda found: [with_field(variables[_OUTER], target, found)],
        )

    step = Step(
        "$lookup",
        scope.path,
        [*body, Whole("$as", scope.path, attach)],
        variables={**bound, _OUTER: lambda document, variables: document},
        input=lambda document, variables: related(document),
        per_document=True,
    )
    return [step]


def _related(spec: Document, scope: Scope) -> Callable[[Document], list[Document]]:
    """The documents of the other collection that belong to one document."""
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
