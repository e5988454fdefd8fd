"""Warnings for the names that LangGraph has deprecated and that programs still use."""

import warnings
from typing import Any


class LangGraphDeprecationWarning(DeprecationWarning):
    """A deprecated part of LangGraph's API, which Perdure still accepts."""

    def __init__(
        self,
        message: str,
        *args: object,
        since: tuple[int, int],
        expected_removal: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(message, *args)
        self.message = message.rstrip(".")
        self.since = since
        self.expected_removal = expected_removal or (since[0] + 1, 0)


class _Since(LangGraphDeprecationWarning):
    _since: tuple[int, int]

    def __init__(self, message: str, *args: object) -> None:
        super().__init__(message, *args, since=self._since)


class LangGraphDeprecatedSinceV05(_Since):
    """Warns of something that LangGraph has deprecated since its version 0.5."""

    _since = (0, 5)


class LangGraphDeprecatedSinceV10(_Since):
    """Warns of something that LangGraph has deprecated since its version 1.0."""

    _since = (1, 0)


class LangGraphDeprecatedSinceV11(_Since):
    """Warns of something that LangGraph has deprecated since its version 1.1."""

    _since = (1, 1)


class LangGraphDeprecatedSinceV13(_Since):
    """Warns of something that LangGraph has deprecated since its version 1.3."""

    _since = (1, 3)


def deprecated(
    old: str, new: str, since: type[_Since] = LangGraphDeprecatedSinceV10, depth: int = 0
) -> None:
    """Warn the caller's caller, or the one `depth` frames further out."""
    warnings.warn(f"`{old}` is deprecated. Use `{new}` instead.", since, stacklevel=3 + depth)


def renamed_argument(
    given: dict[str, Any],
    old: str,
    new: str,
    value: Any,
    since: type[_Since] = LangGraphDeprecatedSinceV05,
) -> Any:
    """The value of argument `new`, taken out of `given` if it was passed under its old name."""
    if old not in given:
        return value
    deprecated(old, new, since, depth=1)
    legacy = given.pop(old)
    return legacy if value is None else value


def ignored_arguments(function: str, given: dict[str, Any]) -> None:
    """LangGraph drops unknown keywords, so programs pass them. A typo should still show."""
    if given:
        names = ", ".join(map(repr, given))
        warnings.warn(f"{function}() ignores the unknown arguments {names}.", stacklevel=3)
