"""JSON from an argument, a file or standard input."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections import Counter
from typing import Any

from perdure.cli.exits import UsageError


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


def parse(content: bytes | str, where: str) -> Any:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return json.loads(
            content, parse_float=_finite, parse_constant=_finite, object_pairs_hook=_unique
        )
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise UsageError(f"{where} is empty. Give JSON, such as {{}}.") from None
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
        cause = (
            f"{error.msg} at line {error.lineno}, column {error.colno}, near {near!r}{_slip(error)}"
        )
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not {error.encoding.upper()}. Save it as UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise UsageError(f"{where} is not valid JSON: {cause}.")


def _slip(error: json.JSONDecodeError) -> str:
    """What editors' JSON allows, and the parser's message does not name."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return ". JSON has no comments"
    if re.match(r",\s*[\]}]", before[-1:] * (rest[:1] != ",") + rest):
        return ". Remove the comma after the last item"
    return ""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.60} appears twice in one object")
    return found
