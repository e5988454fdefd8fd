"""Tells whether a target or an evaluator is still the one that an experiment was begun with.

A worker may go on with a thread whose graph has been edited, but the scores of two editions must
never mix. So this sees more than a graph's identity does: settings, classes and globals.
"""

from __future__ import annotations

import dis
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any, get_args, get_origin

from perdure._api.graph import Pregel
from perdure._model.constants import CONF
from perdure._model.ids import digest
from perdure._model.secrets import looks_secret
from perdure._plan.discovery import codes_in
from perdure._plan.identity import Description, is_users
from perdure._plan.schema import is_pydantic

Edition = dict[str, str]  # a digest of each global that the code reaches, by name, and of `ITSELF`

ITSELF = ""
_MOST_PARTS = 200_000  # of each

# From a name and its digest after trials have run, to its digest before them.
_before_trials: dict[tuple[str, str], str] = {}


def edition_of(code: Any) -> Edition:
    """It is the same in every process, and after trials have changed a count or a cache."""
    return {name: _before_trials.get((name, now), now) for name, now in _digests(code).items()}


def without(edition: Edition, ignored: Collection[str]) -> Edition:
    return {name: found for name, found in edition.items() if name == ITSELF or name not in ignored}


def excuse_changes(code: Any, before: Edition) -> None:
    """Whatever has changed in `code` since it was `before`, its own trials have changed."""
    for name, now in _digests(code).items():
        if before.get(name, now) != now:
            _before_trials[name, now] = before[name]


def _digests(code: Any) -> Edition:
    texts, queue = defaultdict(list), [(ITSELF, code)]
    seen: set[tuple[str, int]] = set()
    for name, value in queue:
        if (name, id(value)) not in seen:
            seen.add((name, id(value)))
            texts[name].append(digest(_Thorough(queue).of(value, by_user=True)))
    return {name: digest(repr(sorted(found)))[:12] for name, found in texts.items()}


class _Thorough(Description):
    """It adds the globals that the user's functions read to `reached`."""

    def __init__(self, reached: list[tuple[str, Any]]) -> None:
        super().__init__(by_place=False, most_parts=_MOST_PARTS)
        self._reached = reached
        self._known: dict[int, tuple[str, Any]] = {}  # with the value, so that its id stays taken

    def _of_scalar(self, value: Any, by_user: bool) -> str | None:
        is_class = issubclass(type(value), type) and is_users(value.__module__)
        return None if is_class else super()._of_scalar(value, by_user)

    def _of_compound(self, value: Any, by_user: bool) -> str:
        if id(value) not in self._known:
            try:
                text = super()._of_compound(_parts_of(value) or value, by_user)
            except Exception:  # a proxy, such as Flask's `request`, may refuse every look
                text = type(value).__name__
            self._known[id(value)] = digest(text), value
        return self._known[id(value)][0]

    def _of_function(self, function: FunctionType) -> str:
        if is_users(function.__globals__.get("__name__", "")):
            self._reached += _globals_read(function)
        return super()._of_function(function)


def _parts_of(value: Any) -> Any:
    """What stands for a value of which a `Description` says too little. None for any other."""
    kind = type(value)
    if issubclass(kind, Pregel):
        plan, config = value._plan, value.config or {}
        return [
            [plan, plan.schemas, plan.context_schema, plan.reducers, value.budget],
            [(node.action, node.retry, node.timeout, node.defer) for node in plan.nodes.values()],
            [config.get(CONF), config.get("recursion_limit")],
            [value.interrupt_before_nodes, value.interrupt_after_nodes],
        ]
    if issubclass(kind, type):
        members = {name: one for name, one in vars(value).items() if not _is_machinery(name, one)}
        fields = value.model_fields if is_pydantic(value) else {}
        told = {name: (one.default, one.description) for name, one in fields.items()}
        annotations = vars(value).get("__annotations__")
        return [value.__name__, value.__bases__, members, annotations, told]
    if get_origin(value) is not None:
        return [get_origin(value), get_args(value)]
    if kind in (staticmethod, classmethod, property):
        return [value.fget if kind is property else value.__func__]
    held = getattr(value, "__dict__", None) if kind is not FunctionType else None
    if held and kind.__module__.startswith("perdure.agents."):
        settings = {k: v for k, v in held.items() if not (k[0] == "_" or hasattr(kind, k))}
        return [kind.__name__, settings, held.get("_design")]  # which has a workflow's nodes
    if held and kind.__module__ == "functools" and "__wrapped__" in held:  # it is cached
        return [held["__wrapped__"]]
    return None


def _is_machinery(name: str, member: Any) -> bool:
    """Whether Python or a library has put it into a class."""
    if type(member) is FunctionType:
        return not is_users(member.__module__ or "")
    return name.startswith("_") and name != "__doc__"


def _globals_read(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """With those of the user's other modules, as in `prompts.ROUTER`, and the variables of the
    environment that it names. Secrets may be rotated.
    """
    codes = [*codes_in(function.__code__)]
    steps = (step for code in codes for step in dis.get_instructions(code))
    if any({"environ", "getenv"}.intersection(code.co_names) for code in codes):
        texts = {text for code in codes for text in code.co_consts if isinstance(text, str)}
        named = (text for text in texts & os.environ.keys() if not looks_secret(text))
        yield from ((f"${name}", os.environ[name]) for name in named)
    places = [(function.__globals__, [s.argval for s in steps if s.opname == "LOAD_GLOBAL"])]
    for held, names in places:
        for name in (name for name in names if name in held and not name.startswith("__")):
            if not isinstance(value := held[name], ModuleType):
                if not (isinstance(value, str) and looks_secret(name)):
                    yield name, value
            elif is_users(value.__name__) and all(vars(value) is not one for one, _ in places):
                places.append((vars(value), [name for code in codes for name in code.co_names]))
