"""What every worker does by the way: webhooks, and removing what has expired."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from perdure._io.aio import ASYNC
from perdure._io.driver import now
from perdure._model.errors import StorageError, ThreadBusyError
from perdure.server import wire
from perdure.server.backend import Backend
from perdure.server.failures import Audience, Teller, logger
from perdure.server.tables.runs import Run

_OFTEN, _SELDOM = 0.25, 5.0  # seconds
_BATCH = 500
_HOOKS = 32  # in flight at a time
_HOOK_TIMEOUT = 20.0  # seconds
_HOOK_PAUSES = (1, 10, 60, 600, 3600)  # seconds before each further try


async def forever(backend: Backend) -> None:
    ttl = backend.project.store.get("ttl") or {}
    async with asyncio.TaskGroup() as group:
        for seconds, chore in (
            (_OFTEN, partial(_call_hooks, backend, group, set())),
            (_SELDOM, partial(ASYNC.blocking, sweep, backend)),
            (
                60.0 * (ttl.get("sweep_interval_minutes") or 5),
                partial(ASYNC.blocking, backend.store.sweep_ttl),
            ),
        ):
            group.create_task(_repeat(seconds, chore))


async def _repeat(seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
    failing = False
    while True:
        try:
            await chore()
            failing = False
        except Exception as error:
            if not failing:
                known = isinstance(error, StorageError)
                logger.error("A chore will be tried again. %s", error, exc_info=not known)
            failing = True
        await asyncio.sleep(seconds)


def sweep(backend: Backend) -> None:
    backend.runs.forget_old()
    for thread in (expired := backend.threads.expired(_BATCH)):
        with suppress(ThreadBusyError):
            if thread.expiry == "keep_latest":
                backend.saver.prune([thread.thread_id])
                backend.threads.spare(thread)
            else:
                backend.log.delete(thread.thread_id, "idle")
    if expired:
        backend.log.tables.erase_deleted()


async def _call_hooks(
    backend: Backend, group: asyncio.TaskGroup, calls: set[asyncio.Task[None]]
) -> None:
    due = await ASYNC.blocking(backend.runs.take_hooks, _HOOKS - len(calls), 1.5 * _HOOK_TIMEOUT)
    for run, tries in due:
        calls.add(task := group.create_task(_call_hook(backend, run, tries)))
        task.add_done_callback(calls.discard)


async def _call_hook(backend: Backend, run: Run, tries: int) -> None:
    again_at = None
    try:
        await _post(backend, run)
    except Exception as error:
        if tries <= len(_HOOK_PAUSES):
            again_at = now() + _HOOK_PAUSES[tries - 1]
        # Not the error's text, which has the URL and any token in that.
        cause = getattr(getattr(error, "response", None), "status_code", type(error).__name__)
        then = "It will be tried again" if again_at else "That was the last try"
        logger.warning("The webhook of run %s failed (%s). %s.", run.run_id, cause, then)
    with suppress(StorageError):  # then its lease runs out, and it is sent again
        await ASYNC.blocking(backend.runs.settle_hook, run.run_id, again_at)


async def _post(backend: Backend, run: Run) -> None:
    import httpx

    url, output, error = await ASYNC.blocking(
        backend.runs.parts, run.run_id, "hook", "output", "error"
    )
    operator = bool(error and error.get("by_operator"))
    error = Teller.of_run(Audience(operator, not operator), run.run_id).record(error)
    body = {**await ASYNC.blocking(backend.run_json, run), "values": output, "error": error}
    content, headers = wire.dumps(body), {"Content-Type": "application/json"}
    async with (
        asyncio.timeout(_HOOK_TIMEOUT),
        await ASYNC.blocking(partial(httpx.AsyncClient, timeout=None)) as client,
        client.stream("POST", url, content=content, headers=headers) as response,
    ):
        response.raise_for_status()  # for a redirect too, which is never followed
