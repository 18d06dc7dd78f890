"""The trine command."""

from trine._cli.commands import main

__all__ = ["main"]
