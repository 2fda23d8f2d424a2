"""Stages that hold no documents. `$project`, `$set` and `$unset` are in `projection`."""

from __future__ import annotations

from typing import Any

from npipeline.documents._errors import Refusal
from npipeline.documents._paths import nested, with_field
from npipeline.documents._plan import Each, Plan, Reader, Whole
from npipeline.documents._query import compile_query
from npipeline.documents._scope import Scope
from npipeline.documents._sizes import MAX_VALUES
from npipeline.documents._values import (
    LONG_LIMIT,
    MISSING,
    Document,
    Long,
    Variables,
    is_nullish,
    require,
    require_whole,
)


def compile_match(spec: Any, scope: Scope) -> Plan:
    return [Each("$match", scope.path, "filter", compile_query(spec, scope))]


def compile_replace_root(spec: Any, scope: Scope) -> Plan:
    return compile_replace_with(scope.options(spec, ["newRoot"])["newRoot"], scope.at("newRoot"))


def compile_replace_with(spec: Any, scope: Scope) -> Plan:
    root = scope.expression(spec)

    def replace(document: Document, variables: Variables) -> Any:
        return require(root(document, variables), dict, "the new document")

    return [Each("$replaceWith", scope.path, "map", replace)]


def compile_unwind(spec: Any, scope: Scope) -> Plan:
    preserving, indexing = "preserveNullAndEmptyArrays", "includeArrayIndex"
    options = scope.options(
        spec if type(spec) is dict else {"path": spec}, ["path"], [preserving, indexing]
    )
    if not scope.expect(options["path"], str).startswith("$"):
        raise scope.error(f'the path must start with $. Write "${options["path"]}".')
    path = scope.field_path(options["path"][1:])
    preserve = scope.at(preserving).expect(options.get(preserving, False), bool)
    index_path = scope.at(indexing).field_path(options[indexing]) if indexing in options else ()
    name = path[0] if len(path) == 1 and not index_path else None

    def unwind(document: Document, variables: Variables) -> list[Document]:
        array = nested(document, path) if name is None else document.get(name, MISSING)
        if type(array) is list and array:
            if len(array) * len(document) > MAX_VALUES:
                raise Refusal(
                    f"its copies of one document would have too many fields; the limit is "
                    f"{MAX_VALUES:,}. Drop fields with $project first."
                )
            if name is not None:
                copies = []
                for item in array:  # faster than {**document, name: item}
                    copies.append(copy := document.copy())
                    copy[name] = item
                return copies
            unwound = [with_field(document, path, item) for item in array]
            if not index_path:
                return unwound
            return [with_field(one, index_path, Long(index)) for index, one in enumerate(unwound)]
        if not preserve and (type(array) is list or is_nullish(array)):
            return []
        if type(array) is list:
            document = with_field(document, path, MISSING)
        return [with_field(document, index_path, None) if index_path else document]

    return [Each("$unwind", scope.path, "expand", unwind)]


class _Countdown(Reader):
    def __init__(self, count: int) -> None:
        self._left = count

    def snapshot(self) -> Any:
        return self._left

    def restore(self, state: Any) -> None:
        self._left = state


class _Limit(_Countdown):
    def add(self, document: Document) -> bool:
        self._left -= 1
        self.done = not self._left
        return True


class _Skip(_Countdown):
    def add(self, document: Document) -> bool:
        self._left -= 1
        return self._left < 0


def compile_limit(spec: Any, scope: Scope) -> Plan:
    with scope.checking():
        count = require_whole(spec, "the limit", 1, LONG_LIMIT)
    return [Whole("$limit", scope.path, lambda variables: _Limit(count), layout=str(count))]


def compile_skip(spec: Any, scope: Scope) -> Plan:
    with scope.checking():
        count = require_whole(spec, "the number to skip", 0, LONG_LIMIT)
    return [Whole("$skip", scope.path, lambda variables: _Skip(count), layout=str(count))]
