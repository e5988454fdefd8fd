"""Looks a task's result up in the graph's cache, and puts it there."""

from __future__ import annotations

from typing import Any

from perdure._drive import outside
from perdure._drive.attempt import input_of, retried, route
from perdure._drive.scope import TaskScope
from perdure._model.constants import CONF
from perdure._model.crossings import Crossing
from perdure._model.fingerprints import fingerprint, plain
from perdure._model.ports import either
from perdure._model.records import TaskRecord
from perdure._model.withheld import WITHHELD_CONTEXT
from perdure._plan.plan import Node

_USER_KEYS = ("user_id", "langgraph_auth_user_id")  # of `configurable`
_OBJECTS = 3  # deep enough for a user in a session in a context, and short of a client's innards


def namespace(node: Node) -> tuple[str, ...]:
    return ("writes", node.identity, node.name)


async def cached(scope: TaskScope) -> tuple[TaskRecord, bool]:
    """The task's record, and whether the cache had it. Routers are asked either way."""
    node, cache, io = scope.node, scope.run.setup.cache, scope.io
    assert node.cache is not None
    arg = input_of(scope)
    args, kwargs = arg if node.unpacks else ((arg,), {})
    by = node.cache.key_func
    asked: Any = by(*args, **kwargs) if by else (args, kwargs)
    key = (namespace(node), fingerprint((asked, _for_whom(scope, with_context=not by))))

    async def look() -> Any:
        return (await either(io, cache.get, cache.aget, [key])).get(key)

    if hit := await outside.cross(scope, io, Crossing("cache", node.name, None), look):
        writes, goto = hit
        writes = [(name, value) for name, value in writes]
        routed = await route(scope, writes) if node.routers else []
        return TaskRecord(node.name, True, writes, [*goto, *routed]), True
    record = await retried(scope)
    # What a person answered holds for that one run, and is not to be replayed to others.
    may_have_asked = any(scope.attempt.counters)
    if not (may_have_asked and scope.root.task.record and scope.root.task.record.answers):
        entry = ([list(write) for write in record.writes], list(scope.attempt.outcome[1]))
        await either(io, cache.set, cache.aset, {key: (entry, node.cache.ttl)})
    return record, False


def _for_whom(scope: TaskScope, with_context: bool) -> Any:
    """What a node can see beside its input, that differs from one user to the next."""
    run = scope.run
    context = run.options.context if with_context else None
    if context is WITHHELD_CONTEXT:
        return run.config[CONF].get("thread_id"), "withheld"
    return (
        run.options.user_id,
        plain([run.config[CONF].get(key) for key in _USER_KEYS]),
        plain(context, objects=_OBJECTS),
    )
