"""Calls the webhook of each run that has ended, until that succeeds or its tries are used up."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from functools import partial

from perdure._io.aio import ASYNC
from perdure._io.driver import now
from perdure._io.periodic import every
from perdure._model.errors import StorageError
from perdure._storage.queue.runs import Queue, QueuedRun
from perdure._threads.plain_json import dumps
from perdure.server.backend import Backend
from perdure.server.failures import ErrorMask, Reader, logger

_EVERY = 0.25  # seconds
_HOOKS = 32  # in flight at a time
_HOOK_TIMEOUT = 20.0  # seconds
_HOOK_PAUSES = (1, 10, 60, 600, 3600)  # seconds before each further try

_DUE = "SELECT run_id, hook_tries FROM perdure_runs WHERE hook_at <= ? LIMIT ?"
_TAKE = (
    "UPDATE perdure_runs SET hook_at = ?, hook_tries = hook_tries + 1 "
    "WHERE run_id = ? AND hook_tries = ? AND hook_at IS NOT NULL"
)


async def keep_sending(backend: Backend) -> None:
    calls: set[asyncio.Task[None]] = set()

    async def start_due() -> None:
        for run, tries in await ASYNC.blocking(_take_due, backend.queue, _HOOKS - len(calls)):
            calls.add(task := group.create_task(_call_hook(backend, run, tries)))
            task.add_done_callback(calls.discard)

    async with asyncio.TaskGroup() as group:
        await every(_EVERY, "Sending webhooks", start_due)


def _take_due(queue: Queue, limit: int) -> list[tuple[QueuedRun, int]]:
    """Each with the number of this try. Should it go unanswered, another worker gets it later."""
    again_at = now() + 1.5 * _HOOK_TIMEOUT
    return [
        (run, tries + 1)
        for run_id, tries in queue.rows.query(_DUE, now(), limit)
        if queue.rows.execute(_TAKE, again_at, run_id, tries) and (run := queue.get(run_id))
    ]


async def _call_hook(backend: Backend, run: QueuedRun, tries: int) -> None:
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
        change = "hook_at = ?" if again_at else "hook_at = ?, hook = NULL"
        sql = f"UPDATE perdure_runs SET {change} WHERE run_id = ?"
        await ASYNC.blocking(backend.queue.rows.execute, sql, again_at, run.run_id)


async def _post(backend: Backend, run: QueuedRun) -> None:
    import httpx

    url, output, error = await ASYNC.blocking(
        backend.queue.parts, run.run_id, "hook", "output", "error"
    )
    operator = bool(error and error.get("by_operator"))
    error = ErrorMask.of_run(Reader(operator, not operator), run.run_id).record(error)
    body = {**await ASYNC.blocking(backend.run_json, run), "values": output, "error": error}
    content, headers = dumps(body), {"Content-Type": "application/json"}
    async with (
        asyncio.timeout(_HOOK_TIMEOUT),
        await ASYNC.blocking(partial(httpx.AsyncClient, timeout=None)) as client,
        client.stream("POST", url, content=content, headers=headers) as response,
    ):
        response.raise_for_status()  # for a redirect too, which is never followed
