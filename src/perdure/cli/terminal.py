"""All output goes through here, so that users' text is only ever shown, and never obeyed."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from rich.console import Console
from rich.text import Text

Part = str | tuple[str, str]  # text, or text and its style
Line = Sequence[Part]

# Control codes, line separators, the marks that reverse text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_IN_MEMORY = 2**24


def visible(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def lines_of(text: str) -> list[str]:
    return text.replace("\r\n", "\n").expandtabs(4).split("\n")


def styled(parts: Iterable[Part]) -> Text:
    return Text.assemble(
        *((visible(p) if type(p) is str else (visible(p[0]), p[1])) for p in parts)
    )


class Screen(Console):
    """Once nobody reads it, a screen is `quiet`, and the command goes on."""

    def __init__(self, file: IO[str]) -> None:
        super().__init__(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)

    @property
    def can_redraw(self) -> bool:
        return self.is_interactive and self.file.isatty()

    def say(self, *parts: Part, end: str = "\n") -> None:
        self.print(styled(parts), end=end)

    def lines(self, lines: Iterable[Line]) -> None:
        for parts in lines:
            self.say(*parts)
            if self.quiet:
                return

    def summary(self, *parts: Part) -> None:
        """One line, cut to the screen's width."""
        text = styled(parts)
        text.truncate(self.width if self.is_terminal else 120, overflow="ellipsis")
        self.print(text)

    def paragraph(self, text: str, style: str = "") -> None:
        self.lines([(line, style)] for line in lines_of(text.rstrip()))

    def error(self, message: str) -> None:
        first, _, rest = message.partition("\n")
        self.say(("Error: ", "bold red"), first)
        if rest:
            self.paragraph(rest)

    def warning(self, message: str) -> None:
        self.say(("Warning: ", "yellow"), message)

    def json(self, data: Any) -> None:
        self.raw(_json(data).encode() + b"\n")

    def json_list(self, items: Iterable[Any]) -> None:
        """Nothing is printed until the last item has been read, so the list is never cut short."""
        with SpooledTemporaryFile(_IN_MEMORY) as spool:
            separator = b"\n"
            spool.write(b"[")
            for item in items:
                spool.write(separator + _json(item).encode())
                separator = b",\n"
            spool.write(b"]\n" if separator == b"\n" else b"\n]\n")
            spool.seek(0)
            while not self.quiet and (block := spool.read(_IN_MEMORY)):
                self.raw(block)

    def raw(self, content: bytes) -> None:
        try:
            self.file.flush()
            self.file.buffer.write(content)  # type: ignore[attr-defined]
            self.file.flush()
        except BrokenPipeError:
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def show_cursor(self, show: bool = True) -> bool:
        return False  # a process that is killed cannot bring a hidden cursor back


def _json(data: Any) -> str:
    # All ASCII, so it reads the same in every locale and holds no control codes.
    return json.dumps(data, indent=2, allow_nan=False)


def _forgiving(file: IO[str] | None) -> IO[str]:
    if file is None:  # the caller closed the descriptor
        return open(os.devnull, "w", encoding="utf-8")
    with suppress(AttributeError):
        file.reconfigure(errors="backslashreplace")  # type: ignore[attr-defined]
    return file


@cache
def stdout() -> Screen:
    return Screen(_forgiving(sys.stdout))


@cache
def stderr() -> Screen:
    return Screen(_forgiving(sys.stderr))


def private_stdout() -> Screen:
    """Standard output, for this screen alone.

    From now on, what the user's code prints goes to standard error, be it from Python, C, a child
    process or an exit handler.
    """
    shared = stdout().file
    shared.flush()
    own = open(os.dup(shared.fileno()), "w", encoding=stdout().encoding)  # noqa: SIM115
    os.dup2(stderr().file.fileno(), shared.fileno())
    sys.stdout = stderr().file
    return Screen(_forgiving(own))


def has_user() -> bool:
    """Whether someone is there to see a question and to answer it."""
    return sys.stdin is not None and sys.stdin.isatty() and stderr().file.isatty()


def read_reply(prompt: str) -> str:
    """A line from the terminal; empty at the end of input."""
    stderr().say((prompt, "bold yellow"), end="")
    typed = sys.stdin.buffer.readline().decode(sys.stdin.encoding, "replace")
    if not typed.endswith("\n"):
        stderr().say()
    return typed.strip()
