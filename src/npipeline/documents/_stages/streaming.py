"""Defines the stages that hold no documents, such as `$match`, `$project`, `$unwind` and `$limit`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from npipeline.documents._errors import Refusal
from npipeline.documents._limits import MAX_VALUES, bounded_list
from npipeline.documents._plan import ItemStage, Plan, StageState, StatefulStage
from npipeline.documents._query import compile_query
from npipeline.documents._scope import CompileScope, is_operator
from npipeline.documents._values import (
    LONG_LIMIT,
    MISSING,
    NUMBERS,
    Document,
    Expression,
    Long,
    Path,
    Variables,
    is_nullish,
    nested,
    require,
    require_whole,
    with_field,
)


def compile_match(spec: Any, scope: CompileScope) -> Plan:
    return [ItemStage("$match", scope.path, "filter", compile_query(spec, scope))]


def compile_replace_root(spec: Any, scope: CompileScope) -> Plan:
    return compile_replace_with(scope.options(spec, ["newRoot"])["newRoot"], scope.at("newRoot"))


def compile_replace_with(spec: Any, scope: CompileScope) -> Plan:
    root = scope.expression(spec)

    def replace(document: Document, variables: Variables) -> Any:
        return require(root(document, variables), dict, "the new document")

    return [ItemStage("$replaceWith", scope.path, "map", replace)]


def compile_unwind(spec: Any, scope: CompileScope) -> Plan:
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
                for item in array:  # This is faster than {**document, name: item}.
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

    return [ItemStage("$unwind", scope.path, "expand", unwind)]


class _Countdown(StageState):
    def __init__(self, count: int) -> None:
        self._left = count

    def snapshot(self) -> Any:
        return self._left

    def restore(self, state: Any) -> None:
        self._left = state


class _LimitState(_Countdown):
    def add(self, document: Document) -> bool:
        self._left -= 1
        self.done = not self._left
        return True


class _SkipState(_Countdown):
    def add(self, document: Document) -> bool:
        self._left -= 1
        return self._left < 0


def compile_limit(spec: Any, scope: CompileScope) -> Plan:
    with scope.checking():
        count = require_whole(spec, "the limit", 1, LONG_LIMIT)
    return [
        StatefulStage("$limit", scope.path, lambda variables: _LimitState(count), layout=str(count))
    ]


def compile_skip(spec: Any, scope: CompileScope) -> Plan:
    with scope.checking():
        count = require_whole(spec, "the number to skip", 0, LONG_LIMIT)
    return [
        StatefulStage("$skip", scope.path, lambda variables: _SkipState(count), layout=str(count))
    ]


Tree: TypeAlias = dict[str, "Tree | Expression | bool"]
"""A tree maps each field name to a subtree, an expression, or a flag that says to keep it."""


def compile_project(spec: Any, scope: CompileScope) -> Plan:
    leaves = list(_leaves(scope.expect(spec, dict, filled=True), scope, flags=True))
    tree = _tree(leaves)
    # Only `_id` may be excluded while the other fields are included, or the reverse.
    others = [leaf for leaf in leaves if leaf[0] != ("_id",) or not isinstance(leaf[1], bool)]
    excludes = (others or leaves)[0][1] is False
    for _, leaf, place in others:
        if (leaf is False) != excludes:
            raise place.error(
                "one $project cannot both drop fields and keep or compute others, _id aside. "
                "Use $set and $unset."
            )
    if excludes:
        return [
            ItemStage("$project", scope.path, "map", lambda doc, variables: _without(doc, tree))
        ]
    tree.setdefault("_id", True)
    computed = _computed(tree)

    def project(document: Document, variables: Variables) -> Any:
        return _with_computed(_only(document, tree, computed), computed, document, variables)

    return [ItemStage("$project", scope.path, "map", project)]


def compile_set(spec: Any, scope: CompileScope) -> Plan:
    tree = _tree(list(_leaves(scope.expect(spec, dict), scope, flags=False)))
    return [
        ItemStage(
            "$set", scope.path, "map", lambda doc, values: _with_computed(doc, tree, doc, values)
        )
    ]


def compile_unset(spec: Any, scope: CompileScope) -> Plan:
    names = scope.expect(spec, list, filled=True) if type(spec) is list else [spec]
    tree = _tree([(scope.field_path(name), False, scope) for name in names])
    return [ItemStage("$unset", scope.path, "map", lambda doc, variables: _without(doc, tree))]


def _leaves(
    spec: Document, scope: CompileScope, prefix: Path = (), *, flags: bool
) -> Iterator[tuple[Path, Expression | bool, CompileScope]]:
    for name, value in spec.items():
        path, place = (*prefix, *scope.field_path(name)), scope.at(name)
        place.field_path(".".join(path))
        if prefix and not flags:
            place.field_name(name)
        if flags and (type(value) is bool or type(value) in NUMBERS):
            yield path, bool(value), place
        elif type(value) is dict and not is_operator(value) and (value or flags):
            yield from _leaves(place.expect(value, dict, filled=True), place, path, flags=flags)
        else:
            yield path, place.expression(value), place


def _tree(leaves: list[tuple[Path, Any, CompileScope]]) -> Tree:
    root: Tree = {}
    for path, leaf, place in leaves:
        node: Any = root
        for name in path[:-1]:
            node = node.setdefault(name, {}) if type(node) is dict else None
        if type(node) is not dict or path[-1] in node:
            raise place.error(f"{'.'.join(path)!r} overlaps another path of the stage. Remove one.")
        node[path[-1]] = leaf
    return root


def _computed(tree: Tree) -> Tree:
    """Return the part of the tree that leads to expressions."""
    parts = {name: _computed(n) if isinstance(n, dict) else n for name, n in tree.items()}
    return {name: node for name, node in parts.items() if node and node is not True}


def _only(value: Any, tree: Tree, computed: Any) -> Any:
    """Keep only the fields that `tree` includes.

    Where the tree expects an object, a scalar is dropped. If fields will be computed there, it
    becomes an empty object instead.
    """
    if type(value) is list:
        items = [_only(item, tree, computed) for item in value]
        return [item for item in items if item is not MISSING]
    if type(value) is not dict:
        return {} if computed else MISSING
    kept = {}
    for name, item in value.items():
        node = tree.get(name)
        if node is True:
            kept[name] = item
        elif isinstance(node, dict):
            part = _only(item, node, computed and computed.get(name))
            if part is not MISSING:
                kept[name] = part
    return kept


def _without(value: Any, tree: Tree) -> Any:
    if type(value) is list:
        return [_without(item, tree) for item in value]
    if type(value) is not dict:
        return value
    return {
        name: _without(item, node) if isinstance(node, dict) else item
        for name, item in value.items()
        if (node := tree.get(name)) is not False
    }


def _with_computed(value: Any, tree: Any, root: Document, variables: Variables) -> Any:
    if type(value) is dict:
        changed = value.copy()
    elif type(value) is list:
        return bounded_list(_with_computed(item, tree, root, variables) for item in value)
    else:
        changed = {}
    for name, node in tree.items():
        if type(node) is dict:
            changed[name] = _with_computed(changed.get(name), node, root, variables)
        elif (result := node(root, variables)) is MISSING:
            changed.pop(name, None)
        else:
            changed[name] = result
    return changed
