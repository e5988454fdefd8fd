"""`Threads`: reads and steers the threads of a database, without their graphs' code."""

from __future__ import annotations

import builtins
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing, suppress
from functools import partial, wraps
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar
from uuid import uuid4

from perdure._api.calls import check_user, one_of
from perdure._api.threads import async_driver
from perdure._core import access
from perdure._core.status import ThreadStatus
from perdure._drive.timers_and_signals import checked_name
from perdure._io import background
from perdure._model import labels
from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.errors import DamagedRecordError, unknown_thread
from perdure._model.numbers import whole_number
from perdure._model.records import ThreadInfo
from perdure._storage import copies
from perdure._storage.catalog import Catalog
from perdure._storage.log import RowLog
from perdure._storage.queue.spawns import ChildCounts
from perdure._threads import continuing, diagnosis, handles, inspection, listing, recordings, views
from perdure._threads.following import followers_of
from perdure._threads.handles import RunEvent
from perdure._threads.views import OpenQuestion, ThreadView

P = ParamSpec("P")
T = TypeVar("T")


def _async_form(
    method: Callable[Concatenate[Threads, P], T],
) -> Callable[Concatenate[Threads, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def off_loop(self: Threads, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await async_driver().blocking(partial(method, self, *args, **kwargs))

    return off_loop


class Threads:
    """The threads of a saver. Each method has an async form, such as `alist`.

    With a `user_id`, a call acts for that user, to whom another's thread does not exist. An unknown
    thread raises `UnknownThreadError`.
    """

    def __init__(self, saver: Any) -> None:
        if not isinstance(log := getattr(saver, "_log", None), RowLog):
            raise TypeError(
                "Threads takes one of Perdure's savers, such as connect('app.db'), "
                f"not {saver!r:.100}."
            )
        self._log = log

    def list(
        self,
        *,
        status: ThreadStatus | None = None,
        graph: str | None = None,
        user_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        parent_id: str | None = None,
        limit: int | None = None,
        after: ThreadView | str | None = None,
    ) -> builtins.list[ThreadView]:
        """Lists the threads that match these filters.

        The most recently updated come first. The next page is `after` the last, or its `cursor`.
        """
        limit = None if limit is None else whole_number("limit", limit, 0)
        statuses = (
            listing.STATUSES if status is None else [one_of("status", status, listing.STATUSES)]
        )
        place = listing.cursor_in(after.cursor if isinstance(after, ThreadView) else after)
        found = listing.listed(self._log, statuses, place, user_id)
        fitting = (
            info
            for info in found
            if graph in (None, info.graph)
            and parent_id in (None, info.parent)
            and self._has(info, metadata)
        )
        return [views.view_of(self._log, info) for info in islice(fitting, limit)]

    def get(self, thread_id: str, *, user_id: str | None = None) -> ThreadView:
        """Returns one thread, with its status, or raises `UnknownThreadError`."""
        return views.view_of(self._log, self._known(thread_id, user_id))

    def questions(
        self, *, user_id: str | None = None, limit: int | None = None
    ) -> builtins.list[OpenQuestion]:
        """The open questions that this user may answer, on anyone's thread. Without a user, all."""
        return builtins.list(islice(self._questions(user_id), limit))

    def answer(self, thread_id: str, answer: Any, *, user_id: str | None = None) -> None:
        """Queue the answer to the thread's question, or several as `{id: answer}`, for a worker.

        A question that has expired or has an answer raises `UnknownInterruptError` at once. If the
        node finds that the answer does not fit, the question is open again, with a `refusal`.
        """
        continuing.answer(self._log, self._known(thread_id, None), answer, user_id)

    def resume(
        self, thread_id: str, *, checkpoint_id: str | None = None, user_id: str | None = None
    ) -> None:
        """Queue a run that goes on without an answer, as from a breakpoint.

        With the `checkpoint_id` that the caller saw, a repeat raises `ThreadMovedError`.
        """
        continuing.resume(self._log, self._known(thread_id, user_id), checkpoint_id, user_id)

    def retry(self, thread_id: str, *, user_id: str | None = None) -> bool:
        """Have a worker go on with a thread that failed or was cancelled. False for any other."""
        return continuing.retry(self._log, self._known(thread_id, user_id))

    def signal(
        self,
        thread_id: str,
        name: str,
        payload: Any = None,
        *,
        key: str | None = None,
        user_id: str | None = None,
    ) -> None:
        """Queue `payload` for the thread's `wait_for(name)`, whether or not it waits yet.

        Of the signals that one thread gets with the same name and `key`, only the first counts.
        """
        self._log.send(
            self._known(thread_id, user_id).thread_id, None, checked_name(name), payload, key
        )

    def children(self, thread_id: str, *, user_id: str | None = None) -> ChildCounts:
        """How many of the children that it has spawned are done, have failed, or are waited for."""
        return diagnosis.child_counts(self._log, self._known(thread_id, user_id).thread_id)

    def calls(self, thread_id: str, *, user_id: str | None = None) -> builtins.list[dict[str, Any]]:
        """The thread's recorded calls as JSON data, oldest first.

        Each has its `kind`, `name`, `node`, `at`, `seconds` and `error`. A model's has its
        `messages`, `tools`, `parameters`, `reply`, `usage` and `cost`, and any other its `request`
        and `result`.
        """
        return [*recordings.calls(self._log, self._known(thread_id, user_id).thread_id)]

    def events(
        self, thread_id: str, after: int = 0, *, user_id: str | None = None
    ) -> Iterator[RunEvent]:
        """The events, after this id, of all that workers run on the thread.

        It ends when the thread has no work ahead and no open question. Leaving it stops no run.
        """
        return background.iterated(self.aevents(thread_id, after, user_id=user_id))

    async def aevents(
        self, thread_id: str, after: int = 0, *, user_id: str | None = None
    ) -> AsyncGenerator[RunEvent]:
        """Yields the stored events as they come. The async form of `events`."""
        after, io = handles.checked_after(after), async_driver()
        thread = await io.blocking(self._known, thread_id, user_id)
        async with aclosing(
            followers_of(self._log, True).follow(thread.thread_id, after)
        ) as chunks:
            async for chunk in chunks:
                await io.blocking(self._known, thread_id, user_id)  # another may have its id by now
                for event in chunk:
                    yield handles.shown(event)

    def cancel(self, thread_id: str, *, user_id: str | None = None) -> bool:
        """Stop its live and queued runs, its waking and its children. False if it has none."""
        return self._log.cancel(self._known(thread_id, user_id).thread_id)

    def fork(
        self,
        thread_id: str,
        new_id: str | None = None,
        *,
        checkpoint_id: str | None = None,
        user_id: str | None = None,
    ) -> ThreadView:
        """Copy the thread, or its history up to a checkpoint, without signals and queued runs."""
        log, source = self._log, self._known(thread_id, user_id).thread_id
        new_id = thread_id_of({CONF: {"thread_id": uuid4() if new_id is None else new_id}})
        if not copies.fork(log, source, new_id, checkpoint_id):
            raise ValueError(f"Thread {source!r} has not run yet, so there is nothing to copy.")
        if log.tables.database and (old := Catalog(log.rows).get(source)) and old.metadata:
            log.queue.catalog.update(old._replace(thread_id=new_id, revision=0), {})
        return self.get(new_id)

    def assign(self, thread_id: str, owner: str) -> None:
        """Give a thread that has no owner to a user, with all that it holds and its children.

        One that has another owner raises `PermissionError`, and a live run `ThreadBusyError`.
        """
        check_user(owner, None)
        thread_id = self._known(thread_id, None).thread_id
        with self._log.editing(thread_id, touch=False) as writer:
            if writer.thread.owner not in (None, owner):
                raise PermissionError(
                    f"Thread {thread_id!r} belongs to another user than {owner!r}, and keeps its "
                    "owner. Nothing was changed."
                )
            writer.thread.owner = owner
        for child in self._log.children(thread_id):
            if child.owner is None:
                self.assign(child.thread_id, owner)

    def delete(self, thread_id: str, *, user_id: str | None = None) -> None:
        """Deletes a thread.

        All that it has goes with it, children included. A live run raises `ThreadBusyError`.
        """
        self._log.delete(self._known(thread_id, user_id).thread_id)

    alist, aget, aquestions = _async_form(list), _async_form(get), _async_form(questions)
    aanswer, aresume, aretry = _async_form(answer), _async_form(resume), _async_form(retry)
    asignal, acancel, acalls = _async_form(signal), _async_form(cancel), _async_form(calls)
    afork, adelete, achildren = _async_form(fork), _async_form(delete), _async_form(children)
    aassign = _async_form(assign)

    def _known(self, thread_id: str, user_id: str | None) -> ThreadInfo:
        info = self._log.thread(str(thread_id))
        if info is None or not access.is_theirs(user_id, info.owner):
            raise unknown_thread(str(thread_id))
        return info

    def _has(self, info: ThreadInfo, wanted: Mapping[str, Any] | None) -> bool:
        with suppress(DamagedRecordError):
            return not wanted or labels.within(wanted) <= labels.of(
                views.position_of(self._log, info)[1]
            )
        return False

    def _questions(self, user_id: str | None) -> Iterator[OpenQuestion]:
        log = self._log
        for info in map(log.info, log.listed(("paused", "stopped", "error", "running"))):
            is_guest = not access.is_theirs(user_id, info.owner)
            with suppress(DamagedRecordError):
                asked = views.open_questions(log, info, inspection.newest(log, info.thread_id))
                if user_id is not None:
                    asked = [one for one in asked if access.may_answer(one, user_id, is_guest)]
                yield from views.shown(log, info, asked)
