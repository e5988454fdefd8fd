"""Reads users' signatures and annotations, which may name what only a type checker imports."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from typing_extensions import get_type_hints

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _LAZILY = {"annotation_format": Format.FORWARDREF}
else:
    _LAZILY: dict[str, Any] = {}


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """As `inspect.signature`, but a name that is not defined stays a forward reference."""
    return inspect.signature(function, **_LAZILY)


def written_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's annotations as they stand, some of which may be text or forward references."""
    signature = signature_of(function)
    found = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    found["return"] = signature.return_annotation
    return {name: hint for name, hint in found.items() if hint is not signature.empty}


def known_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Those of a function's annotations that resolve. It imports nothing."""
    with suppress(NameError, TypeError):
        return get_type_hints(function)
    hints: dict[str, Any] = {}
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    with suppress(TypeError, ValueError):  # some built-ins publish no signature
        for name, hint in written_hints(function).items():
            with suppress(NameError, TypeError):
                hints |= get_type_hints(type("One", (), {"__annotations__": {name: hint}}), scope)
    return hints


def required_hints(owner: Any) -> dict[str, Any]:
    """All the annotations of a function or a class, with their `Annotated` metadata.

    They decide what happens: a name may stand for a reducer, or for an injected argument. So one
    that is imported under `TYPE_CHECKING` is imported now, and is never guessed at.
    """
    while True:
        try:
            return get_type_hints(owner, include_extras=True)
        except NameError as error:
            problem = f"Cannot read the annotations of {getattr(owner, '__qualname__', owner)}"
            try:
                if any(_import(error.name, module) for module in _modules(owner)):
                    continue
            except ImportError as cause:
                raise NameError(
                    f"{problem}: they need {error.name!r}, whose import fails: {cause}"
                ) from cause
            raise NameError(
                f"{problem}: {error}. Define or import that name at the top level of its module."
            ) from None


def _modules(owner: Any) -> Iterator[ModuleType]:
    """Where its annotations were written, inherited ones too."""
    if (module := inspect.getmodule(inspect.unwrap(owner))) is not None:
        yield module
    if isinstance(owner, type):
        for base in vars(owner).get("__orig_bases__", owner.__bases__):
            yield from _modules(getattr(base, "__origin__", base))


def _import(name: str | None, module: ModuleType) -> bool:
    """Run the module's own import of `name` under `TYPE_CHECKING`. False if it has none to run."""
    if name in vars(module):
        return False
    for statement in _checking_imports(module):
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) == name:
                statement.names = [alias]
                exec(ast.unparse(statement), vars(module))
                break
    return name in vars(module)


def _checking_imports(module: ModuleType) -> list[ast.Import | ast.ImportFrom]:
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):  # as in a notebook
        return []
    return [
        statement
        for block in ast.parse(source).body
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING")
        for statement in block.body
        if isinstance(statement, ast.Import | ast.ImportFrom)
    ]
