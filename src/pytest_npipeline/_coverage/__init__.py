"""Recovery coverage: which nodes, rules and breakers the tests exercised."""
