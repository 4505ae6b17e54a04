"""The `treefold` command."""

from treefold.cli._app import main

__all__ = ["main"]
