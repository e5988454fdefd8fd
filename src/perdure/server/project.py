"""What to serve: the targets of a command line, or a `langgraph.json` as it is."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from perdure._model.errors import nearest
from perdure.cli import json_input, targets
from perdure.cli.environment import PROJECT_FILE
from perdure.cli.exits import UsageError
from perdure.server.auth import wanted_arguments
from perdure.server.graphs import Served

# They say how to build an image, or tune what Perdure does not have.
_IGNORED = {
    *("$schema", "python_version", "node_version", "api_version", "base_image", "image_distro"),
    *("pip_config_file", "pip_installer", "keep_pkg_tools", "dockerfile_lines", "source"),
    *("_INTERNAL_docker_tag", "auth.openapi", "auth.disable_studio_auth", "auth.cache"),
    *("checkpointer.ttl.sweep_interval_minutes", "checkpointer.ttl.sweep_limit"),
    *("http.disable_mcp", "http.disable_a2a", "http.disable_ui"),
}
# To serve without these would expose what they protect.
_VITAL = ("auth.", "encryption", "http.disable_", "webhooks")
_CORS = {
    **dict.fromkeys(["allow_origins", "allow_methods", "allow_headers", "expose_headers"], list),
    "allow_credentials": bool,
    "allow_origin_regex": str,
    "max_age": int,
}
_NUMBER = (int, float)
_SHAPE: dict[str, Any] = {
    "graphs": dict,
    "dependencies": list,
    "env": (str, dict),  # `cli.environment` has set it before any command begins
    "auth": {"path": str},
    "store": {
        "index": {"embed": str, "dims": int, "fields": list},
        "ttl": {"refresh_on_read": bool, "default_ttl": _NUMBER, "sweep_interval_minutes": _NUMBER},
    },
    "checkpointer": {"ttl": {"strategy": str, "default_ttl": _NUMBER}},
    "http": {"app": str, "cors": _CORS, "enable_custom_route_auth": bool},
}
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}


@dataclass
class Project:
    graphs: dict[str, Served] = field(default_factory=dict)
    auth: Any = None
    store: dict[str, Any] = field(default_factory=dict)  # `index` and `ttl`, as a store takes them
    thread_ttl: Mapping[str, Any] = field(default_factory=dict)
    cors: Mapping[str, Any] = field(default_factory=dict)
    app: Any = None
    guards_app: bool = True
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
        project.graphs[id] = Served.of(id, targets.find(source), source)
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
        data = json_input.parse(Path(file).read_bytes(), file)
    except OSError as error:
        raise UsageError(
            f"Cannot read {file}: {error.strerror}. Name a graph, as in agent.py:graph, "
            "or a langgraph.json with --config."
        ) from None
    data = _checked(data, _SHAPE, "", file, project.notes)
    if not data.get("graphs"):
        raise UsageError(f'{file} names no graph. Add "graphs": {{"agent": "./agent.py:graph"}}.')
    for dependency in (".", *map(str, data.get("dependencies", ()))):
        if (path := _path(folder, dependency)).is_dir():
            sys.path[:0] = [str(one) for one in (path, path / "src") if one.is_dir()]
    if "auth" in data:
        project.auth = _auth(data["auth"], folder, file)
    for id, entry in data["graphs"].items():
        project.graphs[id] = _graph(id, entry, folder, file)
    project.store = _store(data.get("store", {}), folder)
    project.thread_ttl = data.get("checkpointer", {}).get("ttl", {})
    if project.thread_ttl.get("strategy", "delete") not in ("delete", "keep_latest"):
        raise UsageError(f'{file}: checkpointer.ttl.strategy must be "delete" or "keep_latest".')
    http = data.get("http", {})
    project.cors, project.app = http.get("cors", {}), "app" in http and _find(folder, http["app"])
    project.guards_app = project.auth is None or http.get("enable_custom_route_auth", True)
    return project


def _checked(data: Any, shape: Any, at: str, file: str, notes: list[str]) -> Any:
    """`data` without its nulls and without the keys that are not honoured."""
    kinds = dict if isinstance(shape, dict) else shape
    if not isinstance(data, kinds):
        each = kinds if isinstance(kinds, tuple) else (kinds,)
        wanted = " or ".join(dict.fromkeys(_KINDS.get(kind, "a number") for kind in each))
        raise UsageError(f"{file}: {at[:-1] or 'it'} must be {wanted}, not {json.dumps(data):.60}.")
    if not isinstance(shape, dict):
        return data
    kept = {}
    for key, value in data.items():
        if key in shape and value is not None:
            kept[key] = _checked(value, shape[key], f"{at}{key}.", file, notes)
        elif value and at + key not in _IGNORED:
            problem = f"{file}: Perdure does not honour {at + key!r}. {nearest(key, shape)}"
            if (at + key).lower().startswith(_VITAL) or key.lower().strip().startswith("auth"):
                raise UsageError(f"{problem} It bears on security: remove it to serve without it.")
            notes.append(problem)
    return kept


def _path(folder: Path, written: str) -> Path:
    return folder / written.replace("\\", "/")


def _find(folder: Path, target: str) -> Any:
    source, colon, name = target.strip().rpartition(":")
    if not colon:
        source, name = name, ""
    if source.endswith((".ts", ".js", ".mts", ".mjs", ".cts", ".cjs")):
        raise UsageError(f"{target} is JavaScript, and Perdure serves only Python.")
    if source.endswith(".py") or "/" in source or "\\" in source:
        source = os.path.normpath(_path(folder, source))
    return targets.find(f"{source}:{name}")


def _graph(id: str, entry: Any, folder: Path, file: str) -> Served:
    fields = entry if isinstance(entry, dict) else {"path": entry}
    if not id or not isinstance(path := fields.get("path"), str):
        raise UsageError(f'{file}: graph {id!r} needs a name, and a path like "./agent.py:graph".')
    return Served.of(id, _find(folder, path), path, fields.get("description"))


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
