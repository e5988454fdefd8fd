"""Checks a number that a caller gives."""

from typing import Any


def whole_number(name: str, given: Any, least: int = 1) -> int:
    if isinstance(given, bool) or not isinstance(given, int) or given < least:
        raise ValueError(f"{name} must be a whole number from {least} up, not {given!r:.100}.")
    return given
