"""Catches a destructive tool that a trial calls on a thread which does not inherit its context.

No stand-in is in force there. An effect refuses such a thread by itself, and a tool does not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from langchain_core.tools import BaseTool

from perdure._drive import plain_threads
from perdure._drive.outside import STAND_IN
from perdure._drive.scope import TaskScope

Check = Callable[[TaskScope, str], None]  # of the task that handed the work over, and a tool's name

_checks: dict[int, Check] = {}  # by the id of the trial's run


@contextmanager
def checked_by(trial: TaskScope, check: Check) -> Iterator[None]:
    _wrap_methods()
    _checks[id(trial.run)] = check
    try:
        yield
    finally:
        del _checks[id(trial.run)]


@cache
def _wrap_methods() -> None:
    plain_threads.watch()
    run, arun = BaseTool.run, BaseTool.arun

    @wraps(run)
    def blocking(tool: BaseTool, /, *args: Any, **options: Any) -> Any:
        _check(tool)
        return run(tool, *args, **options)

    @wraps(arun)
    async def awaited(tool: BaseTool, /, *args: Any, **options: Any) -> Any:
        _check(tool)
        return await arun(tool, *args, **options)

    BaseTool.run, BaseTool.arun = blocking, awaited  # type: ignore[method-assign, assignment]


def _check(tool: BaseTool) -> None:
    is_stray = STAND_IN.get() is None and (tool.metadata or {}).get("destructive")
    scope = plain_threads.working_for() if is_stray else None
    if scope is not None and (check := _checks.get(id(scope.run.root))):
        check(scope, tool.name)
