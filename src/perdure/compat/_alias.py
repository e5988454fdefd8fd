"""An import finder that answers for `langgraph` and its modules with Perdure's.

Each alias is a module of its own that forwards to Perdure's. So every class exists once, and
nothing that is attached to an alias (a private name, another package's saver) shows in Perdure.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from perdure.compat._names import ADDED, IMPORTED_FROM

_ROOT = "langgraph"
# The packages that other distributions add their modules to.
_OPEN = ("langgraph.cache", "langgraph.checkpoint", "langgraph.middleware", "langgraph.store")


def install() -> None:
    """Make `import langgraph...` give Perdure in this process, whether or not it is installed.

    Call it before anything imports LangGraph. A second call does nothing.
    """
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    loaded = [name for name in list(sys.modules) if name.partition(".")[0] == _ROOT]
    if real := [name for name in loaded if getattr(sys.modules[name], "__file__", None)]:
        raise RuntimeError(
            f"LangGraph is already imported ({min(real, key=len)}), so Perdure cannot take its "
            "place. Call perdure.compat.install() before importing it or any library built on it, "
            "or start the program with `perdure python`."
        )
    for name in loaded:  # bare namespaces, left by a check whether LangGraph is installed
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder())


class _Alias(ModuleType):
    _perdure: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        if (source := ADDED.get(self.__name__, {}).get(name)) is not None:
            module, _, attribute = source.partition(":")
            return getattr(import_module(module), attribute or name)
        if self._perdure is not None and hasattr(self._perdure, name):
            found = getattr(self._perdure, name)
            if not (isinstance(found, ModuleType) and found.__name__.startswith("perdure.")):
                return found
            if _counterpart(submodule := f"{self.__name__}.{name}"):
                return import_module(submodule)
        elif name[:1] != "_" and self.__name__ not in (_ROOT, *_OPEN):
            for source in IMPORTED_FROM if self._has_no_module(name) else ():
                found = getattr(import_module(source), name, None)
                if found is not None and not isinstance(found, ModuleType):
                    return found
        raise AttributeError(f"module {self.__name__!r} (Perdure) has no attribute {name!r}")

    def _has_no_module(self, name: str) -> bool:
        return not (_counterpart(path := f"{self.__name__}.{name}") or path in ADDED)

    def __dir__(self) -> list[str]:
        forwarded = dir(self._perdure) if self._perdure else ()
        return sorted({*super().__dir__(), *forwarded, *ADDED.get(self.__name__, ())})


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if name != _ROOT and not isinstance(sys.modules.get(parent), _Alias):
            return None
        counterpart = _counterpart(name)
        if counterpart is None and name not in ADDED and name not in _OPEN:
            if "._" in name and parent not in _OPEN:
                raise ModuleNotFoundError(
                    f"No module named {name!r}: it is private to LangGraph, and Perdure stands in "
                    "for LangGraph in this process. Use a public module instead.",
                    name=name,
                )
            return None  # only an open package has folders for the other finders to search
        origin = f"alias of {counterpart or 'perdure.compat'}"
        spec = ModuleSpec(name, self, origin=origin, loader_state=counterpart)  # type: ignore[arg-type]
        spec.submodule_search_locations = _folders(name) if name in _OPEN else []
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: _Alias) -> None:
        assert module.__spec__ is not None
        if (counterpart := module.__spec__.loader_state) is not None:
            module._perdure = import_module(counterpart)
            module.__doc__, module.__file__ = module._perdure.__doc__, module._perdure.__file__


def _counterpart(name: str) -> str | None:
    """The name of Perdure's public module at the same path, if there is one."""
    ours = "perdure" + name.removeprefix(_ROOT)
    try:
        return ours if "._" not in ours and find_spec(ours) else None
    except ModuleNotFoundError:  # its parent is missing too
        return None


def _folders(package: str) -> list[str]:
    folders = (os.path.join(entry, *package.split(".")) for entry in sys.path)
    return [folder for folder in folders if os.path.isdir(folder)]
