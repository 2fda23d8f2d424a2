"""`$project`, `$set` and `$unset`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

from npipeline.documents._paths import Path
from npipeline.documents._plan import Each, Plan
from npipeline.documents._scope import Scope, is_operator
from npipeline.documents._sizes import bounded_list
from npipeline.documents._values import MISSING, NUMBERS, Document, Expression, Variables

Tree: TypeAlias = dict[str, "Tree | Expression | bool"]
"""Fields by name: a subtree, an expression, or whether the field is kept."""


def compile_project(spec: Any, scope: Scope) -> Plan:
    leaves = list(_leaves(scope.expect(spec, dict, filled=True), scope, flags=True))
    tree = _tree(leaves)
    # Only `_id` may go against the rest.
    others = [leaf for leaf in leaves if leaf[0] != ("_id",) or not isinstance(leaf[1], bool)]
    excludes = (others or leaves)[0][1] is False
    for _, leaf, place in others:
        if (leaf is False) != excludes:
            raise place.error(
                "one $project cannot both drop fields and keep or compute others, _id aside. "
                "Use $set and $unset."
            )
    if excludes:
        return [Each("$project", scope.path, "map", lambda doc, variables: _without(doc, tree))]
    tree.setdefault("_id", True)
    computed = _computed(tree)

    def project(document: Document, variables: Variables) -> Any:
        return _with_computed(_only(document, tree, computed), computed, document, variables)

    return [Each("$project", scope.path, "map", project)]


def compile_set(spec: Any, scope: Scope) -> Plan:
    tree = _tree(list(_leaves(scope.expect(spec, dict), scope, flags=False)))
    return [
        Each("$set", scope.path, "map", lambda doc, values: _with_computed(doc, tree, doc, values))
    ]


def compile_unset(spec: Any, scope: Scope) -> Plan:
    names = scope.expect(spec, list, filled=True) if type(spec) is list else [spec]
    tree = _tree([(scope.field_path(name), False, scope) for name in names])
    return [Each("$unset", scope.path, "map", lambda doc, variables: _without(doc, tree))]


def _leaves(
    spec: Document, scope: Scope, prefix: Path = (), *, flags: bool
) -> Iterator[tuple[Path, Expression | bool, Scope]]:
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


def _tree(leaves: list[tuple[Path, Any, Scope]]) -> Tree:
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
    """The part of the tree that leads to expressions."""
    parts = {name: _computed(n) if isinstance(n, dict) else n for name, n in tree.items()}
    return {name: node for name, node in parts.items() if node and node is not True}


def _only(value: Any, tree: Tree, computed: Any) -> Any:
    """A scalar where an object is wanted is dropped, or holds a place for computed fields."""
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
