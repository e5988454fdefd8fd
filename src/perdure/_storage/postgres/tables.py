"""The log's tables on Postgres: the shared SQL, with shared commits and leases."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from perdure._drive.sync import pool
from perdure._storage.postgres import presence
from perdure._storage.postgres.commits import Committer
from perdure._storage.postgres.database import PostgresDatabase
from perdure._storage.sql import Execute, SqlRows
from perdure._storage.tables import Batch, Settle

T = TypeVar("T")

_all: weakref.WeakSet[PostgresTables] = weakref.WeakSet()


class PostgresTables(SqlRows):
    def __init__(self, database: PostgresDatabase) -> None:
        super().__init__(database)
        database.ensure("perdure_processes", presence.SCHEMA)
        self._database = database
        self._start()
        _all.add(self)

    def _start(self) -> None:
        self._presence = presence.Presence(self._database)
        self._committer = Committer(self._database, self._presence)

    def _atomically(self, work: Callable[[Execute], T]) -> T:
        return self._database.atomically(work)

    def write(self, batch: Batch) -> None:
        if not batch.needs and not batch.removed:
            self._committer.write(batch)
            return
        # This one may have to be rolled back, so it cannot share its transaction.
        if batch.claim is not None:
            self._database.open()
            with self._database.explaining():
                self._presence.claiming(batch.run)
        super().write(batch)
        if batch.release is not None and batch.release.status != "running":
            self._presence.released(batch.run)

    def submit(self, batch: Batch, settle: Settle) -> Awaitable[None]:
        if not batch.needs and not batch.removed:
            return self._committer.submit(batch, settle)
        future = pool().submit(self.write, batch)
        future.add_done_callback(lambda _: settle(future.exception()))
        return asyncio.shield(asyncio.wrap_future(future))

    def new_run(self) -> int:
        return self._presence.new_run()

    def hold(self, run: int) -> None:
        self._presence.hold(run)

    def announce(self, run: int) -> None:
        self._database.open()
        with self._database.explaining():
            self._presence.claiming(run)

    def drop(self, run: int) -> None:
        self._presence.drop(run)

    def alive(self, run: int) -> bool:
        return self._presence.alive(run)

    def close(self) -> None:
        self._presence.close()
        self._database.close()


def _become_another_process() -> None:
    for tables in _all:
        tables._start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_become_another_process)
