"""This package runs a graph. `docs/architecture.md` follows one item through its modules."""
