"""Finds the graph that `file.py:name` or `module:name` means."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure import compat
from perdure._api.builder import StateGraph
from perdure._api.graph import Pregel
from perdure._api.wrappers import wraps_a_graph
from perdure._model.errors import nearest
from perdure._model.hints import signature_of
from perdure._project.errors import UsageError
from perdure._project.tracebacks import cause_of

_FORM = "Write file.py:name or module:name."


def function(target: str) -> Callable[..., Any]:
    found = _find(target, "function")
    if not callable(found) or inspect.iscoroutinefunction(found):
        raise UsageError(f"{target} must be a function, and not an async one.")
    try:
        signature_of(found).bind(None)
    except TypeError:
        raise UsageError(f"{target} must take one argument, the thread's ThreadInfo.") from None
    except ValueError:  # some built-ins publish no signature
        pass
    return found  # type: ignore[no-any-return]


def find(target: str, noun: str, project: Path | None = None) -> Any:
    """Whatever `target` names. A `project`, given by its folder, has set up the import path."""
    found = _find(target, noun, project)
    try:
        if callable(found):
            signature_of(found)
    except ValueError:  # as for a TypedDict
        raise UsageError(f"{target} is a class or a built-in, and not the {noun} itself.") from None
    return found


def _find(target: str, noun: str, project: Path | None = None) -> Any:
    source, colon, name = target.rpartition(":")
    if not colon or name.endswith(".py") or os.sep in name:  # the colon may be a drive's
        source, name = target, ""
    if not source:
        raise UsageError(f"The target {target!r} names no file or module. {_FORM}")
    module = _import(source, project)
    if not name:
        raise UsageError(
            f"The target {target!r} names no {noun}. {_FORM} {_offer(module, noun, name)}"
        )
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{source} has no {name!r}. {_offer(module, noun, name)}")
        found = getattr(found, part)
    return found


def _offer(module: ModuleType, noun: str, asked: str) -> str:
    if noun != "graph":
        return nearest(asked, (name for name in vars(module) if not name.startswith("_")))
    names = [
        name
        for name, value in vars(module).items()
        if isinstance(value, Pregel | StateGraph) or wraps_a_graph(value)
    ]
    if not names:
        return "It has no graph at its top level: assign one to a name there."
    return f"Its graphs: {', '.join(names)}."


def _import(source: str, project: Path | None) -> ModuleType:
    compat.install()  # so that a program written for LangGraph runs as it is
    if project is None:
        sys.path.insert(0, os.getcwd())
    is_file = source.endswith(".py") or "/" in source or os.sep in source
    path = Path(os.path.expanduser(source))
    if is_file and not os.path.isfile(path):
        beside = [str(other) for other in path.parent.glob("*.py")]
        advice = nearest(source, beside) if beside else _FORM
        raise UsageError(f"There is no file {source}. {advice}")
    try:
        return _import_file(path.resolve(), project) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {source}: {cause_of(error)}") from None


def _import_file(path: Path, project: Path | None) -> ModuleType:
    """Under the name that other code imports it by, since stored values name their modules."""
    root, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    spellings = [names]
    if project is None:
        sys.path.insert(0, str(root))
    else:
        sys.meta_path.append(_Neighbours(root))
        if root.is_relative_to(project):
            spellings.append([*root.relative_to(project).parts, *names])
    for name in map(".".join, spellings):
        if _is_at(name, path):
            return importlib.import_module(name)
    # Its name is taken, as "types" is, or is none that Python could import.
    name = f"_perdure_target_{path.stem.replace('.', '_')}"
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Neighbours:
    """Finds a module beside a project's graph, if nothing else has its name.

    Even at the end of `sys.path`, that folder would hide a package that has no `__init__.py`.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folder]) if path is None else None


def _is_at(name: str, path: Path) -> bool:
    try:
        spec = None if "." in path.stem else importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path
