"""Hypothesis strategies for testing pipelines."""

from __future__ import annotations

import dataclasses
from typing import Any

from hypothesis import strategies as st

from npipeline import CompositeContextConfiguration

__all__ = ["composite_configurations", "context_data"]

_KEYS = st.text("abcdefgh", min_size=1, max_size=3)
_LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
)


def context_data(max_leaves: int = 8) -> st.SearchStrategy[dict[str, Any]]:
    """Mappings for a context, with nested lists, dicts, sets and tuples. Each equals its own copy."""
    values = st.recursive(
        _LEAVES | st.sets(st.integers(), max_size=3),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(_KEYS, inner, max_size=3)
            | st.tuples(inner, inner)
        ),
        max_leaves=max_leaves,
    )
    return st.dictionaries(_KEYS, values, max_size=4)


def composite_configurations() -> st.SearchStrategy[CompositeContextConfiguration]:
    """Every combination of the inheritance options. Shrinks towards the default."""
    options = {
        option.name: st.sampled_from([option.default, not option.default])
        for option in dataclasses.fields(CompositeContextConfiguration)
    }
    return st.builds(CompositeContextConfiguration, **options)
