"""A compiled graph's methods for reading and editing threads."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from perdure._api import calls
from perdure._drive import outside, snapshots, updates
from perdure._drive.options import NO_OPTIONS, GraphSetup
from perdure._drive.run import Run, RunState
from perdure._drive.snapshots import History, Place
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._model import namespaces
from perdure._model.config import thread_id_of
from perdure._model.constants import CONF, CONFIG_KEY_SCOPE
from perdure._model.ports import Log
from perdure._model.records import Answer
from perdure._model.snapshots import Config, StateSnapshot, StateUpdate
from perdure._plan.plan import Plan

if TYPE_CHECKING:
    from perdure._api.graph import AnyGraph


def async_driver() -> Driver:
    from perdure._io.aio import ASYNC  # asyncio is slow to import

    return ASYNC


class ThreadMethods:
    _plan: Plan
    store: Any

    def get_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread as it is now or, if `config` names a checkpoint, as it was there."""
        return drive(self._get_state(SYNC, config, subgraphs))

    async def aget_state(self, config: Config, *, subgraphs: bool = False) -> StateSnapshot:
        """The thread as it is now or, if `config` names a checkpoint, as it was there.

        The async form of `get_state`.
        """
        return await self._get_state(async_driver(), config, subgraphs)

    def get_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> Iterator[StateSnapshot]:
        """The thread's checkpoints on all branches, newest first. `filter` matches metadata."""
        history = self._history(config, filter, before, limit)
        while (page := drive(history.page(SYNC))) is not None:
            yield from page

    async def aget_state_history(
        self,
        config: Config,
        *,
        filter: Mapping[str, Any] | None = None,
        before: Config | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[StateSnapshot]:
        """The thread's checkpoints on all branches, newest first.

        The async form of `get_state_history`.
        """
        history = self._history(config, filter, before, limit)
        while (page := await history.page(async_driver())) is not None:
            for snapshot in page:
                yield snapshot

    def update_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        """Write a checkpoint as if `as_node`, by default the last to run, had returned `values`.

        Returns the new checkpoint's config. At an old checkpoint, this starts a branch.
        """
        return self.bulk_update_state(config, [[StateUpdate(values, as_node, task_id)]])

    async def aupdate_state(
        self, config: Config, values: Any, as_node: str | None = None, task_id: str | None = None
    ) -> dict[str, Any]:
        """Write a checkpoint as if `as_node`, by default the last to run, had returned `values`.

        The async form of `update_state`.
        """
        return await self.abulk_update_state(config, [[StateUpdate(values, as_node, task_id)]])

    def bulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        """`update_state` for several steps of several updates each: all of them, or none."""
        return drive(self._update(SYNC, config, supersteps))

    async def abulk_update_state(
        self, config: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        """`update_state` for several steps of several updates each: all of them, or none.

        The async form of `bulk_update_state`.
        """
        return await self._update(async_driver(), config, supersteps)

    def signal(
        self, config: Config, name: str, payload: Any = None, *, key: str | None = None
    ) -> None:
        """Queue `payload` for the thread's `wait_for(name)`, whether or not it waits yet.

        Of the signals that one thread gets with the same name and `key`, only the first counts.
        """
        _, log, place = self._locate(config)
        from perdure._drive.timers_and_signals import checked_name

        send = partial(log.send, place.thread_id, self._plan, checked_name(name), payload, key)
        outside.on_another_thread("signal", [place.thread_id, name, payload], send)

    async def asignal(
        self, config: Config, name: str, payload: Any = None, *, key: str | None = None
    ) -> None:
        """Queue `payload` for the thread's `wait_for(name)`, whether or not it waits yet.

        The async form of `signal`.
        """
        await async_driver().blocking(lambda: self.signal(config, name, payload, key=key))

    def cancel(self, config: Config) -> bool:
        """Stop the thread's run, in whatever process, or keep workers from waking the thread.

        A run stops at its next step, and its call raises `GraphDrained`. The thread can still be
        continued. Returns False if there was nothing to cancel.
        """
        _, log, place = self._locate(config)
        cancel = partial(log.cancel, place.thread_id)
        return bool(outside.on_another_thread("cancel", place.thread_id, cancel))

    async def acancel(self, config: Config) -> bool:
        """Stop the thread's run, in whatever process, or keep workers from waking the thread.

        The async form of `cancel`.
        """
        return await async_driver().blocking(self.cancel, config)

    def get_answers(self, config: Config) -> list[Answer]:
        """Who answered which of the thread's questions, and when, on all branches, oldest first."""
        return drive(self._answers(SYNC, config))

    async def aget_answers(self, config: Config) -> list[Answer]:
        """Who answered which of the thread's questions, and when, on all branches, oldest first.

        The async form of `get_answers`.
        """
        return await self._answers(async_driver(), config)

    async def _answers(self, io: Driver, given: Config) -> list[Answer]:
        _, log, place = self._locate(given)
        return await snapshots.answers(io, log.reader(place.thread_id, self._plan))

    def _locate(self, given: Config) -> tuple[dict[str, Any], Log, Place]:
        config, caller, saver = calls.resolve(cast("AnyGraph", self), given)
        if saver is None or saver is True:
            raise ValueError("No checkpointer set. Compile the graph with one to keep threads.")
        thread_id, ns = thread_id_of(config), config[CONF].get("checkpoint_ns") or ""
        if caller is None:
            return config, calls.log_of(saver, config), snapshots.locate(self._plan, thread_id, ns)
        # Inside a node, with that node's config: a subgraph reads itself, the root its thread.
        if self._plan is caller.run.root.plan:
            ns = ""
        elif cast("AnyGraph", self).checkpointer is True:
            ns = namespaces.without_ids(ns)
        del config[CONF][CONFIG_KEY_SCOPE]
        return config, calls.log_of(saver, config), Place(thread_id, ns, self._plan)

    async def _get_state(self, io: Driver, given: Config, subgraphs: bool) -> StateSnapshot:
        config, log, place = self._locate(given)
        reader, id = log.reader(place.thread_id, self._plan), config[CONF].get("checkpoint_id")
        found = await snapshots.get_state(io, reader, self._plan, place, id or None, subgraphs)
        return found or snapshots.empty(dict(given))

    def _history(
        self, given: Config, wanted: Mapping[str, Any] | None, before: Config | None, limit: Any
    ) -> History:
        config, log, place = self._locate(given)
        only = config[CONF].get("checkpoint_id") or None
        older_than = before[CONF].get("checkpoint_id") if before else None
        reader = log.reader(place.thread_id, self._plan)
        return History(reader, place, only, wanted, older_than, limit)

    async def _update(
        self, io: Driver, given: Config, supersteps: Sequence[Sequence[StateUpdate]]
    ) -> dict[str, Any]:
        config, log, place = self._locate(given)
        if not supersteps:
            raise ValueError("No supersteps provided.")
        if not all(supersteps):
            raise ValueError("No updates provided for one of the supersteps.")
        if not place.declared:
            raise ValueError(
                f"Subgraph {'|'.join(namespaces.node_names(place.ns))} not found. Only "
                "a subgraph that is a node, or that a node names in its body, can be updated."
            )
        plan, setup = place.plan, GraphSetup(store=self.store)
        run = Run(plan, io, config, None, plan.state, setup, NO_OPTIONS, RunState(), ns=place.ns)
        id = config[CONF].get("checkpoint_id") or None
        return await updates.update(run, log, self._plan, id, supersteps)
