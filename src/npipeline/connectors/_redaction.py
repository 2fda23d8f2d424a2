"""`without_values` for the modules that still import it from here."""

from npipeline.extend import without_values

__all__ = ["without_values"]
