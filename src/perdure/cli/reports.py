"""How commands tell how far they are, what they did, and why they refuse."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import typer
from rich.live import Live

from perdure._project.errors import UsageError
from perdure.cli.exits import FAILED
from perdure.cli.terminal import stderr, styled


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def as_wrong_usage(*kinds: type[Exception]) -> Iterator[None]:
    """Errors of these kinds are about what was typed, and say enough by themselves."""
    try:
        yield
    except kinds as error:
        raise UsageError(str(error)) from None


@contextmanager
def counting(noun: str, label: str = "") -> Iterator[Callable[[int, int], None]]:
    """One line that changes on a terminal, and elsewhere a line for each tenth."""
    screen, tenth = stderr(), None

    def tell(done: int, total: int) -> None:
        nonlocal tenth
        said = f"{label}{done:,} of {counted(total, noun)}"
        if screen.is_interactive:
            live.update(styled([said]))
        elif tenth != (tenth := done * 10 // total):
            screen.say(said)

    with Live(console=screen, transient=True, redirect_stdout=False) as live:
        yield tell


def name_failures(failures: Mapping[str, str]) -> None:
    """Ends the command with exit code 1 if there are any."""
    for name, why in failures.items():
        stderr().error(f"{name}: {why.rstrip('.')}.")
    if failures:
        raise typer.Exit(FAILED)
