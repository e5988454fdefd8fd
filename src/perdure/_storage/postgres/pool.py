"""The connections to one database: opened on demand, shared, and replaced when they fail."""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

import psycopg

from perdure._io import baton, forks
from perdure._model.errors import StorageError, UnstorableValueError
from perdure._storage.postgres.address import Source
from perdure._storage.postgres.connection import SILENT, UNREACHABLE, Connection, Fault

T = TypeVar("T")

LOCKED = "55P03"
_EXHAUSTED = "exhausted"
# The link or the server went, the server is a standby now, or a pooler lost our statements.
_BROKEN = ("08", "57P", "25006", "25P03", "26000", "42P05", "53300")
_CONTENDED = ("40", LOCKED)
_HOPELESS = re.compile(
    r"authentication failed|no password supplied|does not exist|no pg_hba|permission denied"
    r"|no such (database|user)|invalid .*(option|value)|unsupported startup parameter"
)
_FIRST_CONTACT = 2.0  # seconds; a server that was never reached is more likely a wrong URL
_AFTERMATH = 1.0  # seconds after giving up in which calls, such as a run's last, try only once


class ConnectionPool:
    def __init__(self, source: Source, timeout: float, size: int) -> None:
        self.source, self.timeout, self._size = source, timeout, size
        self.broke_at = self._gave_up_at = float("-inf")
        self.reached = self.closed = False
        self._start()
        forks.register(self, in_child=ConnectionPool._start)  # the sessions stay the parent's

    def _start(self) -> None:
        self._idle: list[Connection] = []
        self._turns: SimpleQueue[None] = SimpleQueue()  # a semaphore, at a tenth of the cost
        for _ in range(self._size):
            self._turns.put(None)
        self._connecting = threading.RLock()

    def retrying(self, work: Callable[[Connection], T]) -> T:
        """Call `work` until it gets through or time is up. Raises the last `Fault`."""
        deadline, pause = None, 0.01
        while True:
            try:
                return self.once(work)
            except Fault as fault:
                if not fault.code.startswith(_BROKEN + _CONTENDED):
                    raise
                if fault.code == UNREACHABLE and _HOPELESS.search(str(fault)):
                    raise
                now = time.monotonic()
                if deadline is None and now < self._gave_up_at + _AFTERMATH:
                    raise
                patience = self.timeout if self.reached else min(self.timeout, _FIRST_CONTACT)
                deadline = deadline or now + patience
                if now >= deadline:
                    self._gave_up_at = now
                    raise Fault(fault.code, f"{fault} (tried for {patience:g}s)") from None
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, 0.25)

    def once(self, work: Callable[[Connection], T]) -> T:
        if self.closed:
            raise StorageError(
                f"{self.source.known} has been closed. Use it inside its `with` block."
            )
        turns, taken = self._turns, list[None]()
        if not self._idle:  # it will wait for a connection
            baton.give()
        try:
            # One C call takes the turn and notes it, so that no signal handler can come between.
            taken.extend(map(turns.get, [True], [self.timeout]))
            return self._on(self._spare() or self._connect(), work)
        except Empty:
            busy = f"all {self._size} connections stayed busy for {self.timeout:g}s"
            raise Fault(_EXHAUSTED, busy) from None
        finally:
            if taken:
                turns.put(None)

    def _on(self, connection: Connection, work: Callable[[Connection], T]) -> T:
        try:
            return work(connection)
        except Fault as fault:
            if fault.code.startswith(_BROKEN):
                self.broke_at = time.monotonic()
                connection.close()
            raise
        finally:
            try:
                keep = connection.reusable and not self.closed
                if not keep:
                    connection.close()
            except BaseException:  # interrupted, perhaps with a transaction open
                connection.close()
                raise
            if keep:
                self._idle.append(connection)

    def _spare(self) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if not connection.hung_up():
                return connection
            self.broke_at = time.monotonic()
            connection.close()

    def _connect(self) -> Connection:
        # One at a time: in a burst, a connection usually comes free sooner than a new one opens.
        asked = time.monotonic()
        with self._connecting:
            if connection := self._spare():
                return connection
            if time.monotonic() - asked > self.timeout:
                raise Fault(SILENT, f"no connection could be made in {self.timeout:g}s")
            try:
                connection = Connection(self.source.address(), self.timeout)
            except psycopg.Error as error:
                fault = Fault(UNREACHABLE, error)
            else:
                self.reached = True
                return connection
        self.broke_at = time.monotonic()
        raise fault

    def explain(self, fault: Fault) -> Exception:
        where = self.source.known
        if fault.code == "54000":
            return UnstorableValueError(
                f"{where} cannot hold this: {fault}. Nothing was changed. A graph's name, and a "
                "store item's namespace and key together, may have 2,600 bytes."
            )
        if fault.code == UNREACHABLE and not self.reached:
            return StorageError(
                f"Cannot connect to {where}: {fault}. Check the URL, and that the server is up."
            )
        advice = {
            "42501": " Grant the right, or run setup() once as a role that has it.",
            "53100": " Free some space on the server.",
            LOCKED: " End the transaction that holds the lock.",
        }.get(fault.code, "")
        return StorageError(
            f"Cannot use {where}: {fault}.{advice} What was committed is intact, and the thread "
            "can be continued."
        )

    def close(self) -> None:
        self.closed = True
        while connection := self._spare():
            connection.close()
