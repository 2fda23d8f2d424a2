"""Runs a graph. `docs/architecture.md` follows one item through these folders."""
