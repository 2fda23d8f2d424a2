"""This package is the `npipeline` command."""

from npipeline.cli._commands import main

__all__ = ["main"]
