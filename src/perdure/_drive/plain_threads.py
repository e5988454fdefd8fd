"""Notices when a node hands work to a thread that does not inherit its context.

An effect on such a thread looks like one that is called outside any run, and would not be
recorded. Only the moment of handing over tells the two apart, so the standard library's ways to
start work on a thread are wrapped, from when the first effect is defined. They behave as before.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from perdure._drive.scope import CURRENT, TaskScope

_STARTED_BY = "_perdure_started_by"  # on a Thread
_POOL_METHODS = (
    *("apply_async", "imap", "imap_unordered"),
    *("map", "map_async", "starmap", "starmap_async"),
)

# Set while a pool's thread does a job. It counts for more than whoever started the thread.
_job_of: ContextVar[TaskScope] = ContextVar("perdure_job_of")
_submitting: ContextVar[bool] = ContextVar("perdure_submitting", default=False)


def working_for() -> TaskScope | None:
    """The task that started this thread, or gave it its present job."""
    return _job_of.get(getattr(threading.current_thread(), _STARTED_BY, None))


@cache
def watch() -> None:
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool

    start = threading.Thread.start

    @wraps(start)
    def noting_start(thread: threading.Thread) -> None:
        if not _submitting.get() and (scope := _handing_over()) is not None:
            setattr(thread, _STARTED_BY, scope)
        start(thread)

    setattr(threading.Thread, "start", noting_start)  # noqa: B010
    for pool, name in [(ThreadPoolExecutor, "submit"), *((ThreadPool, n) for n in _POOL_METHODS)]:
        setattr(pool, name, _noting_jobs(getattr(pool, name)))


def _handing_over() -> TaskScope | None:
    return CURRENT.get() or working_for()


def _noting_jobs(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def noting(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not args or (scope := _handing_over()) is None:
            return submit(pool, *args, **kwargs)
        token = _submitting.set(True)  # a thread that the pool starts now will serve others too
        try:
            return submit(pool, partial(_as_job_of, scope, args[0]), *args[1:], **kwargs)
        finally:
            _submitting.reset(token)

    return noting


def _as_job_of(scope: TaskScope, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _job_of.set(scope)
    try:
        return job(*args, **kwargs)
    finally:
        _job_of.reset(token)
