"""Settings for Sphinx, which `make docs` runs on the repository's root.

The README's tables are the site's navigation, and the pinned public names are its API reference.
"""

import ast
import inspect
import pkgutil
import re
import shutil
import textwrap
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
API = ROOT / "build" / "api"
SECTION = re.compile(r"^\| (\w[^|]*) \| \|\n((?:\|.*\n)+)", re.MULTILINE)

project = html_title = "Perdure"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs", "docs/*.md", "build", "build/api", "build/api/*.rst"]
exclude_patterns = [".*"]
html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False
myst_heading_anchors = 4
suppress_warnings = ["misc.highlighting_failure"]  # Pygments knows no CSV
add_module_names = toc_object_entries = False
autodoc_typehints = "none"  # many name private classes


def public_names():
    """Each module's exports, with the methods of those that are classes."""
    modules = defaultdict(dict)
    for line in (ROOT / "tests" / "public_names.txt").read_text().splitlines():
        owner, _, name = line.split()[0].rpartition(".")
        if inspect.ismodule(pkgutil.resolve_name(owner)):
            modules[owner][name] = []
        else:
            module, _, cls = owner.rpartition(".")
            modules[module][cls].append(name)
    return modules


def write_api_pages(app):
    """A name that several modules export is described in the one with the shortest path."""
    modules, homes, members = public_names(), {}, defaultdict(set)
    for module in sorted(modules, key=lambda module: (module.count("."), module)):
        for name, methods in modules[module].items():
            key = (name, id(pkgutil.resolve_name(f"{module}:{name}")))
            homes.setdefault(key, module)
            members[key].update(methods)
    shutil.rmtree(API, ignore_errors=True)
    API.mkdir(parents=True)
    pages = defaultdict(list)  # one for each module directly under `perdure`, with its submodules
    for module, names in sorted(modules.items()):
        parts = pages[".".join(module.split(".")[:2])]
        if module.count(".") > 1:
            parts.append(f"{module}\n{'-' * len(module)}")
        parts.append(f".. module:: {module}")
        for name in names:
            value = pkgutil.resolve_name(f"{module}:{name}")
            key = (name, id(value))
            if homes[key] == module:
                parts.append(entry(module, name, value, members[key]))
            else:
                parts.append(f"``{name}`` is :py:obj:`{homes[key]}.{name}`.")
    for page, parts in pages.items():
        (API / f"{page}.rst").write_text("\n\n".join([f"{page}\n{'=' * len(page)}", *parts, ""]))


def is_ours(value):
    """LangChain documents its own classes, and the methods that a graph takes from `Runnable`."""
    return str(getattr(getattr(value, "fget", value), "__module__", "")).startswith("perdure")


def attribute_docstring(module, name):
    """The string under the assignment of a constant or an alias, which only its source has."""
    body = ast.parse(inspect.getsource(pkgutil.resolve_name(module))).body
    for statement, following in pairwise([*body, None]):
        match statement:
            case ast.ImportFrom() if name in (alias.name for alias in statement.names):
                return attribute_docstring(statement.module, name)
            case ast.Assign([ast.Name(found)]) | ast.AnnAssign(ast.Name(found)) if found == name:
                return following.value.value if isinstance(following, ast.Expr) else None
    return None


def entry(module, name, value, methods):
    if is_ours(value) and inspect.isclass(value):
        own = sorted(method for method in methods if is_ours(getattr(value, method)))
        return f".. autoclass:: {name}" + (f"\n   :members: {', '.join(own)}" if own else "")
    if is_ours(value) and inspect.isroutine(value):
        return f".. autofunction:: {name}"
    if inspect.isclass(value) and value is not Any:
        return f"``{name}`` is ``{value.__module__}.{value.__name__}``."
    text = as_rst(attribute_docstring(module, name))
    shown = f"\n   :value: {value!r}" if isinstance(value, str | int) else ""
    return f".. py:data:: {name}{shown}\n\n{textwrap.indent(text, '   ')}"


def add_navigation(app, page, source):
    if page == root_doc:
        for caption, rows in SECTION.findall(source[0]):
            pages = "\n".join(re.findall(r"\]\(([\w/-]+)\.md\)", rows))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}\n```\n"
    elif page == "docs/api":
        source[0] += "\n## All modules\n```{toctree}\n:glob:\n/build/api/*\n```\n"


def as_rst(docstring):
    """Docstrings mark code as Markdown does, and Sphinx reads reStructuredText."""
    return re.sub(r"`([^`]+)`", r"\\ ``\1``\\ ", docstring)


def mark_code(app, kind, name, value, options, lines):
    lines[:] = as_rst("\n".join(lines)).split("\n")


def setup(app):
    app.connect("builder-inited", write_api_pages)
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", mark_code)
