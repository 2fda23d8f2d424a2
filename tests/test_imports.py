"""Both packages can be read from the bottom up: their modules do not import each other in circles."""

import grimp
import pytest


def cycles(with_type_only_imports):
    """Each set of modules that all reach one another. Imports inside functions count."""
    graph = grimp.build_graph(
        "npipeline",
        "pytest_npipeline",
        exclude_type_checking_imports=not with_type_only_imports,
        cache_dir=None,
    )
    reached = {module: graph.find_upstream_modules(module) for module in graph.modules}
    return {
        frozenset({module, *(other for other in others if module in reached[other])})
        for module, others in reached.items()
    }


@pytest.mark.parametrize(
    ("with_type_only_imports", "most"), [(False, 1), (True, 5)], ids=["at run time", "by types"]
)
def test_no_import_cycle_is_larger_than_allowed(with_type_only_imports, most):
    assert [sorted(cycle) for cycle in cycles(with_type_only_imports) if len(cycle) > most] == []
