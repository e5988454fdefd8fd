"""Notices when a node hands work to a process, or to a thread that does not inherit its context.

An effect there looks like one that is called outside any run, and would not be
recorded. Only the moment of handing over tells the two apart, so the standard library's ways to
start such work are wrapped, from when the first effect is defined. They behave as before.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from perdure._drive.scope import CURRENT, TaskScope, running_scope
from perdure._io import forks

_STARTED_BY = "_perdure_started_by"  # on a Thread
_POOL_METHODS = (
    *("apply_async", "imap", "imap_unordered"),
    *("map", "map_async", "starmap", "starmap_async"),
)

# Set while a pool's thread does a job. It counts for more than whoever started the thread.
_job_of: ContextVar[TaskScope] = ContextVar("perdure_job_of")
_submitting: ContextVar[bool] = ContextVar("perdure_submitting", default=False)
# Set while a pool's process does a job for a node that could run again.
_job_of_node: ContextVar[str] = ContextVar("perdure_job_of_node")
_forked_in: list[TaskScope] = []  # the tasks of other processes that this one has a copy of


def own_scope() -> TaskScope | None:
    """The running task, unless it belongs to the process that this one was forked from."""
    scope = running_scope()
    if _forked_in and scope and any(scope.run.root is one.run.root for one in _forked_in):
        return None
    return scope


def check_plain_call(effect: str) -> None:
    """Refuse an effect that is made, unrecorded, for a node that could run again."""
    if (node := _job_of_node.get(None)) is not None:
        raise _refusal(node, effect)
    if (scope := _handing_over()) is not None and _could_run_again(scope):
        scope.fail_with(_refusal(scope.top.node.name, effect))


def _could_run_again(scope: TaskScope) -> bool:
    return scope.run.root.journal is not None or scope.may_retry


def _refusal(node: str, effect: str) -> RuntimeError:
    return RuntimeError(
        f"Node {node!r} called effect {effect!r} on a thread or process of its own, where it could "
        "not be recorded, so the call was not made. Run parallel calls as @task functions, or with "
        "asyncio.to_thread or contextvars.copy_context().run."
    )


def working_for() -> TaskScope | None:
    """The task that started this thread, or gave it its present job."""
    return _job_of.get(getattr(threading.current_thread(), _STARTED_BY, None))


@cache
def watch() -> None:
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from multiprocessing.pool import Pool, ThreadPool

    start = threading.Thread.start

    @wraps(start)
    def noting_start(thread: threading.Thread) -> None:
        if not _submitting.get() and (scope := _handing_over()) is not None:
            setattr(thread, _STARTED_BY, scope)
        start(thread)

    setattr(threading.Thread, "start", noting_start)  # noqa: B010
    for pool, name in [(ThreadPoolExecutor, "submit"), *((ThreadPool, n) for n in _POOL_METHODS)]:
        setattr(pool, name, _noting_jobs(getattr(pool, name)))
    for pool, name in [(ProcessPoolExecutor, "submit"), *((Pool, n) for n in _POOL_METHODS)]:
        setattr(pool, name, _naming_the_node(getattr(pool, name)))
    forks.in_each_child(_note_fork)


def _note_fork() -> None:
    if (scope := running_scope()) is not None:
        _forked_in.append(scope)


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


def _naming_the_node(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def naming(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and (scope := _handing_over()) is not None and _could_run_again(scope):
            args = (partial(_as_job_of_node, scope.top.node.name, args[0]), *args[1:])
        return submit(pool, *args, **kwargs)

    return naming


def _as_job_of_node(node: str, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _job_of_node.set(node)
    try:
        return job(*args, **kwargs)
    finally:
        _job_of_node.reset(token)
