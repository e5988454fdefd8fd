"""JSON from an argument, a file or standard input."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from perdure._project.errors import UsageError
from perdure._project.json_text import parse


def read(option: str, given: str) -> Any:
    """`given` is JSON, `@FILE` or `-`."""
    if given == "-":
        return parse(sys.stdin.buffer.read() if sys.stdin else b"", f"{option} (standard input)")
    if given.startswith("@"):
        try:
            with open(os.path.expanduser(given[1:]), "rb") as file:
                return parse(file.read(), f"{option} {given}")
        except OSError as error:
            raise UsageError(f"{option}: cannot read {given[1:]!r}: {error.strerror}.") from None
    try:
        return parse(os.fsencode(given), option)
    except UsageError as error:
        raise UsageError(f"{error}{_advice(option, given)}") from None


def _advice(option: str, given: str) -> str:
    if os.path.isfile(given):
        return f" To read that file, write {option} @{given}."
    if re.match(r"'|[\[{][^\"]*$", given):  # as cmd.exe and older PowerShells pass it on
        return f" JSON needs double quotes. If the shell removes them, write {option} @FILE."
    if given[:1].isalpha():
        return f""" For yes or no, write true or false. Quote text, as in {option} '"Paris"'."""
    return ""
