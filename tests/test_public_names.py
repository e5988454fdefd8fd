"""Our public names stay, and each of LangGraph's is here or in the docs' list of exceptions."""

import inspect
import pkgutil
import re
import runpy
import warnings
from enum import EnumType
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Any

import langgraph
import pytest

import perdure

PAGE = Path(__file__).parent.parent / "docs" / "from-langgraph.md"
PINNED = Path(__file__).with_name("public_names.txt")


def modules(package):
    root = Path(package.__path__[0])
    for file in sorted(root.rglob("*.py")):
        parts = [p for p in file.relative_to(root).with_suffix("").parts if p != "__init__"]
        if not any(part.startswith("_") or part == "conformance" for part in parts):
            yield ".".join(parts)


def is_code(value):
    return inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property)


def exported(module):
    own = (n for n, v in vars(module).items() if is_code(v) and v.__module__ == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]


def keywords(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return set()
    named = (p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))
    return {name for name in named if name != "self" and not name.startswith("_")}


def missing_from(theirs, ours, path):
    yield from (f"{path}({name}=)" for name in keywords(theirs) - keywords(ours))
    members = inspect.getmembers(theirs, is_code) if inspect.isclass(theirs) else ()
    for name, member in members:
        if name.startswith("_"):
            continue
        if not hasattr(ours, name):
            yield f"{path}.{name}"
            continue
        taken = keywords(getattr(ours, name))
        if name == "from_conn_string":  # it passes its other keywords on
            taken |= keywords(ours)
        yield from (f"{path}.{name}({keyword}=)" for keyword in keywords(member) - taken)


@pytest.fixture(scope="module")
def missing():
    found = []
    for name in modules(langgraph):
        with warnings.catch_warnings(action="ignore"):
            theirs = import_module(f"langgraph.{name}")
        try:
            ours = import_module(f"perdure.{name}")
        except ModuleNotFoundError:
            found.append(name)
            continue
        for member in exported(theirs):
            if hasattr(ours, member):
                found += missing_from(
                    getattr(theirs, member), getattr(ours, member), f"{name}.{member}"
                )
            else:
                found.append(f"{name}.{member}")
    return found


def exceptions():
    section = PAGE.read_text().partition("## Names that are not here")[2]
    rows = [line.split("|")[1] for line in section.splitlines() if line.startswith("| `")]
    return [pattern for row in rows for pattern in re.findall("`(.+?)`", row)]


def covers(pattern, path):
    return fnmatchcase(f".{path}", f"*.{pattern}")


def test_what_is_missing_is_documented(missing):
    listed = exceptions()
    assert [path for path in missing if not any(covers(one, path) for one in listed)] == []


def test_what_is_documented_is_missing(missing):
    assert [one for one in exceptions() if not any(covers(one, path) for path in missing)] == []


def our_names():
    """A line for each export, and for each keyword and method where the export is first met."""
    seen = set()
    for name in modules(perdure):
        if name.startswith(("cli", "server.", "compat.", "worker.", "agents.", "tracing.")):
            continue  # their parts are not public
        module = import_module(f"perdure.{name}".rstrip("."))
        for member in getattr(module, "__all__", ()):
            value, path = getattr(module, member), f"{module.__name__}.{member}"
            yield path
            if is_code(value) and value not in seen:
                seen.add(value)
                yield from our_members(value, path)


def our_members(value, path):
    if not isinstance(value, EnumType):  # whose keywords are Python's, and vary with its version
        yield from (f"{path}({keyword}=)" for keyword in keywords(value))
    ours = [vars(c) for c in getattr(value, "__mro__", ()) if c.__module__.startswith("perdure")]
    for name in {name for members in ours for name in members if not name.startswith("_")}:
        if is_code(member := getattr(value, name, None)):
            yield f"{path}.{name}"
            yield from (f"{path}.{name}({keyword}=)" for keyword in keywords(member))


def grouped(names):
    """`f(a=)` and `f(b=)` share a line."""
    lines = {}
    for name in sorted(names):
        path, _, keyword = name.removesuffix("=)").partition("(")
        lines.setdefault(path, []).extend([keyword] if keyword else [])
    return [" ".join([path, *found]) for path, found in lines.items()]


def test_no_pinned_name_or_keyword_has_gone():
    gone = []
    for path, *pinned in map(str.split, PINNED.read_text().splitlines()):
        try:
            gone += [f"{path}({k}=)" for k in set(pinned) - keywords(pkgutil.resolve_name(path))]
        except (AttributeError, ImportError):
            gone.append(path)
    assert gone == []


# A state's docstring would become the description in the JSON Schema of every graph that has it.
# `ToolCallWithContext` has a key that class syntax cannot spell, and so no place for one.
WITHOUT_DOCSTRING = ("*.MessagesState", "*.AgentState*", "*.ToolCallWithContext")


def has_docstring(path):
    """A method may inherit one from a class of ours. A generated one does not count."""
    value = pkgutil.resolve_name(path)
    origin = getattr(getattr(value, "fget", value), "__module__", None) or ""
    if not is_code(value) or not origin.startswith("perdure"):
        return True
    if inspect.isclass(value):
        return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")
    owner, _, name = path.rpartition(".")
    bases = getattr(pkgutil.resolve_name(owner), "__mro__", ())
    inherited = [getattr(c, name) for c in bases if name in vars(c) and "perdure" in c.__module__]
    return any(one.__doc__ for one in [value, *inherited])


def test_every_class_function_and_method_has_a_docstring():
    paths = [name for name in our_names() if "(" not in name]
    wanted = [path for path in paths if not any(fnmatchcase(path, p) for p in WITHOUT_DOCSTRING)]
    assert [path for path in wanted if not has_docstring(path)] == []


def test_every_constant_and_alias_has_a_docstring():
    docstring = runpy.run_path(str(PAGE.with_name("conf.py")))["attribute_docstring"]
    values = {name: pkgutil.resolve_name(name) for name in our_names() if "(" not in name}
    paths = [path for path, value in values.items() if value is Any or not is_code(value)]
    assert {"perdure.graph.START", "perdure.types.Checkpointer"} <= set(paths)
    assert [path for path in paths if not docstring(*path.rsplit(".", 1))] == []


def test_every_export_is_pinned():
    pinned = {line.split()[0] for line in PINNED.read_text().splitlines()}
    assert sorted(name for name in our_names() if "(" not in name and name not in pinned) == []


if __name__ == "__main__":
    old = map(str.split, PINNED.read_text().splitlines() if PINNED.exists() else ())
    kept = [f"{path}({k}=)" if k else path for path, *pinned in old for k in ["", *pinned]]
    PINNED.write_text("\n".join(grouped({*kept, *our_names()})) + "\n")
