"""What to serve: the targets of a command line, or a `langgraph.json` as it is."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, is_typeddict

import msgspec

from perdure._model.errors import nearest
from perdure._model.hints import required_hints
from perdure._project import json_text, targets
from perdure._project.auth import wanted_arguments
from perdure._project.environment import PROJECT_FILE
from perdure._project.errors import UsageError
from perdure._project.graphs import Served

# They say how to build an image, or tune what Perdure does not have.
_IGNORED = {
    *("$schema", "python_version", "node_version", "api_version", "base_image", "image_distro"),
    *("pip_config_file", "pip_installer", "keep_pkg_tools", "dockerfile_lines", "source"),
    *("_INTERNAL_docker_tag", "auth.openapi", "auth.disable_studio_auth", "auth.cache"),
    *("checkpointer.ttl.sweep_interval_minutes", "checkpointer.ttl.sweep_limit"),
    "http.disable_ui",
}
# To serve without these would expose what they protect.
_VITAL = ("auth.", "encryption", "http.disable_", "http.configurable_headers.", "webhooks")
# To serve without these would keep data elsewhere than the project asks.
_STORAGE = ("checkpointer.path", "checkpointer.backend", "checkpointer.uri", "store.path")

_Minutes = Annotated[float, msgspec.Meta(ge=0, le=10**8)]


class _Auth(TypedDict, total=False):
    path: str


class _Index(TypedDict, total=False):
    embed: str
    dims: int
    fields: list[str]


class _StoreTtl(TypedDict, total=False):
    refresh_on_read: bool
    default_ttl: _Minutes
    sweep_interval_minutes: _Minutes


class _Store(TypedDict, total=False):
    index: _Index
    ttl: _StoreTtl


class _ThreadTtl(TypedDict, total=False):
    strategy: Literal["delete", "keep_latest"]
    default_ttl: _Minutes


class _Checkpointer(TypedDict, total=False):
    ttl: _ThreadTtl


class _Cors(TypedDict, total=False):
    allow_origins: list[str]
    allow_methods: list[str]
    allow_headers: list[str]
    expose_headers: list[str]
    allow_credentials: bool
    allow_origin_regex: str
    max_age: int


class _Headers(TypedDict, total=False):
    includes: list[str]
    excludes: list[str]
    include: list[str]  # LangGraph takes either spelling
    exclude: list[str]


class _Http(TypedDict, total=False):
    app: str
    mount_prefix: str
    configurable_headers: _Headers
    cors: _Cors
    enable_custom_route_auth: bool
    disable_mcp: bool
    disable_a2a: bool


class _File(TypedDict, total=False):
    graphs: dict[str, Any]
    dependencies: list[str]
    env: str | dict[str, Any]  # `environment` has set it before any command begins
    auth: _Auth
    store: _Store
    checkpointer: _Checkpointer
    http: _Http


@dataclass
class Project:
    graphs: dict[str, Served] = field(default_factory=dict)
    auth: Any = None
    store: dict[str, Any] = field(default_factory=dict)  # `index` and `ttl`, as a store takes them
    thread_ttl: Mapping[str, Any] = field(default_factory=dict)
    cors: Mapping[str, Any] = field(default_factory=dict)
    app: Any = None
    guards_app: bool = True
    prefix: str = ""  # of every route
    headers: Mapping[str, list[str]] = field(default_factory=dict)  # that go into a graph's config
    disabled: Sequence[str] = ()  # protocols
    notes: list[str] = field(default_factory=list)  # what was asked for, and is not honoured


def load(given: Sequence[str] = (), config: str | None = None) -> Project:
    """Import the targets or, if there are none, the project. Raises `UsageError`."""
    if not given:
        return read(config or PROJECT_FILE)
    if config is not None:
        raise UsageError("Give either targets or --config, and not both.")
    project = Project()
    for id, source in map(named, given):
        if id in project.graphs:
            raise UsageError(f"Two targets are called {id!r}. Name each, as in one={source}.")
        project.graphs[id] = Served.of(id, targets.find(source, "graph"), source)
    return project


def named(target: str) -> tuple[str, str]:
    """The name that a target is served under, and the target without any `name=`."""
    id, equals, source = target.partition("=")
    if not equals or any(mark in id for mark in ":/\\"):
        return target.rpartition(":")[2], target
    return id, source


def read(file: str) -> Project:
    project, folder = Project(), Path(file).resolve().parent
    try:
        written = json_text.parse(Path(file).read_bytes(), file)
        data: Any = msgspec.convert(_honoured(written, _File, "", file, project.notes), _File)
    except msgspec.ValidationError as error:
        raise UsageError(f"{file}: {error}.") from None
    except OSError as error:
        raise UsageError(
            f"Cannot read {file}: {error.strerror}. Name a graph, as in agent.py:graph, "
            "or a langgraph.json with --config."
        ) from None
    if not data.get("graphs"):
        raise UsageError(f'{file} names no graph. Add "graphs": {{"agent": "./agent.py:graph"}}.')
    roots = [_path(folder, one).resolve() for one in (".", *data.get("dependencies", ()))]
    # After the libraries, as `langgraph dev` has them.
    for path in (*roots, *(root / "src" for root in roots), Path.cwd()):
        if path.is_dir() and str(path) not in sys.path:
            sys.path.append(str(path))
    if "auth" in data:
        project.auth = _auth(data["auth"], folder, file)
    for id, entry in data["graphs"].items():
        project.graphs[id] = _graph(id, entry, folder, file)
    project.store = _store(data.get("store", {}), folder)
    project.thread_ttl = data.get("checkpointer", {}).get("ttl", {})
    http = data.get("http", {})
    project.cors = _cors(http.get("cors", {}), file)
    project.app = "app" in http and _find(folder, http["app"])
    project.guards_app = project.auth is None or http.get("enable_custom_route_auth", True)
    project.prefix = _prefix(http.get("mount_prefix", ""), file)
    project.headers = http.get("configurable_headers", {})
    project.disabled = [name for name in ("mcp", "a2a") if http.get(f"disable_{name}")]
    return project


def _honoured(data: Any, shape: Any, at: str, file: str, notes: list[str]) -> Any:
    """`data` without its nulls and without the keys that are not honoured."""
    if not is_typeddict(shape) or not isinstance(data, dict):
        return data
    known, kept = required_hints(shape), {}
    for key, value in data.items():
        if key in known and value is not None:
            kept[key] = _honoured(value, known[key], f"{at}{key}.", file, notes)
        elif value and at + key in _STORAGE:
            if value != "default":
                raise UsageError(
                    f"{file}: {at + key!r} asks for storage of the project's own, but Perdure "
                    "keeps threads and items in SQLite or Postgres. Remove the key, and "
                    "name that database with --db."
                )
        elif value and at + key not in _IGNORED:
            problem = f"{file}: Perdure does not honour {at + key!r}. {nearest(key, known)}"
            if (at + key).lower().startswith(_VITAL) or key.lower().strip().startswith("auth"):
                raise UsageError(f"{problem} It bears on security: remove it to serve without it.")
            notes.append(problem)
    return kept


def _cors(section: Mapping[str, Any], file: str) -> Mapping[str, Any]:
    try:
        re.compile(section.get("allow_origin_regex", ""))
    except re.error as error:
        key = "http.cors.allow_origin_regex"
        raise UsageError(f"{file}: {key!r} is no regular expression: {error}.") from None
    return section


def _prefix(written: str, file: str) -> str:
    if not re.fullmatch(r"(/(?!\.\.?(/|$))[\w.~:@-]+)*/?", written, re.ASCII):
        raise UsageError(
            f"{file}: 'http.mount_prefix' must be a path such as \"/api\", not {written!r:.100}."
        )
    return written.rstrip("/")


def _path(folder: Path, written: str) -> Path:
    return folder / written.replace("\\", "/")


def _find(folder: Path, target: str, noun: str = "object") -> Any:
    source, colon, name = target.strip().rpartition(":")
    if not colon:
        source, name = name, ""
    if source.endswith((".ts", ".js", ".mts", ".mjs", ".cts", ".cjs")):
        raise UsageError(f"{target} is JavaScript, and Perdure serves only Python.")
    if source.endswith(".py") or "/" in source or "\\" in source:
        source = os.path.normpath(_path(folder, source))
    return targets.find(f"{source}:{name}", noun, folder)


def _graph(id: str, entry: Any, folder: Path, file: str) -> Served:
    fields = entry if isinstance(entry, dict) else {"path": entry}
    if not id or not isinstance(path := fields.get("path"), str):
        raise UsageError(f'{file}: graph {id!r} needs a name, and a path like "./agent.py:graph".')
    return Served.of(id, _find(folder, path, "graph"), path, fields.get("description"))


def _auth(section: Mapping[str, Any], folder: Path, file: str) -> Any:
    try:
        if "path" not in section:
            raise ValueError('it has no "path", such as "./auth.py:auth"')
        wanted_arguments(auth := _find(folder, section["path"]))
    except (UsageError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise UsageError(f"{file}: `auth` cannot be used, so nothing is served: {cause}.") from None
    return auth


def _store(section: dict[str, Any], folder: Path) -> dict[str, Any]:
    embed = section.get("index", {}).get("embed", "")
    if embed.rpartition(":")[0].endswith(".py"):  # otherwise it is "provider:model"
        section["index"]["embed"] = _find(folder, embed)
    return section
