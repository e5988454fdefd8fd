"""Checks a project's `langgraph_sdk.Auth` before anything is served with it."""

from __future__ import annotations

from typing import Any

from perdure._model.hints import signature_of

# What an `authenticate` handler can ask for, by name.
ARGUMENTS = (
    *("request", "scope", "path", "method", "path_params", "query_params", "headers"),
    *("authorization", "body"),
)


def wanted_arguments(auth: Any) -> tuple[str, ...]:
    """Raises ValueError unless `auth` can be enforced."""
    if not all(hasattr(auth, name) for name in ("_handlers", "_authenticate_handler")):
        raise ValueError(f"it is of type {type(auth).__name__}, and not a langgraph_sdk.Auth")
    if auth._authenticate_handler is None:
        raise ValueError("it has no @auth.authenticate handler, so nobody could be identified")
    parameters = signature_of(auth._authenticate_handler).parameters.values()
    for one in parameters:
        needed = one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        if needed and one.name not in ARGUMENTS:
            raise ValueError(
                f"its authenticate handler asks for {one.name!r}. "
                f"It can have {', '.join(ARGUMENTS)}"
            )
    return tuple(one.name for one in parameters if one.name in ARGUMENTS)
