"""Limits one attempt of an async node: in all, and between two signs of progress."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from perdure._drive.scope import TaskScope
from perdure._model.errors import NodeTimeoutError
from perdure._model.policies import TimeoutPolicy
from perdure._plan.compiler import checked_timeout


async def limited(
    scope: TaskScope, policy: TimeoutPolicy, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    name, action = scope.node.name, scope.node.action
    assert action is not None
    checked_timeout(name, action, policy)
    if not scope.io.is_async:
        raise ValueError(
            f"Timeouts are only supported for async nodes. Run {name!r} with ainvoke or astream."
        )
    loop = asyncio.get_running_loop()
    began = active = loop.time()
    run_for: Any = policy.run_timeout
    idle_for: Any = policy.idle_timeout

    def heartbeat() -> None:
        nonlocal active
        active = loop.time()

    def first_limit() -> tuple[float, Any]:
        limits = [(run_for and began + run_for, "run"), (idle_for and active + idle_for, "idle")]
        return min(limit for limit in limits if limit[0])

    alarm: asyncio.Handle
    kind: Any

    def check() -> None:
        nonlocal alarm, kind
        due, kind = first_limit()
        if due <= loop.time():
            timeout.reschedule(due)
        else:
            alarm = loop.call_at(due, check)

    scope.watch(heartbeat, automatic=policy.refresh_on == "auto")
    due, kind = first_limit()
    alarm = loop.call_at(due, check)
    try:
        async with asyncio.timeout(None) as timeout:
            returned = await scope.call(action, args, kwargs)
    except TimeoutError:
        if not timeout.expired():
            raise
    finally:
        alarm.cancel()
    if not timeout.expired():
        return returned
    elapsed = loop.time() - began
    raise NodeTimeoutError(name, elapsed, kind=kind, idle_timeout=idle_for, run_timeout=run_for)
