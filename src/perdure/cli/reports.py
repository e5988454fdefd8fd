"""How commands sum up what they did."""

from __future__ import annotations

from collections.abc import Mapping

import typer

from perdure.cli.exits import FAILED
from perdure.cli.terminal import stderr


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_failures(failures: Mapping[str, str]) -> None:
    """Ends the command with exit code 1 if there are any."""
    for name, why in failures.items():
        stderr().error(f"{name}: {why.rstrip('.')}.")
    if failures:
        raise typer.Exit(FAILED)
