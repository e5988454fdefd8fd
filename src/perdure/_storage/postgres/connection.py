"""One connection, driven through psycopg's libpq layer: many statements in one round trip.

A step costs less than a cursor does, and a cursor cannot bound its wait for a silent server.
"""

from __future__ import annotations

import os
import selectors
from collections.abc import Sequence
from hashlib import sha256
from itertools import repeat
from typing import Any

import psycopg
from psycopg import postgres, pq
from psycopg.adapt import AdaptersMap, Transformer
from psycopg.pq.abc import PGresult

from perdure._io import baton
from perdure._storage.postgres.address import Address

Command = tuple[bytes, Sequence[Any]]

LOST, SILENT, UNREACHABLE = "08006", "silent", "08001"

_MOST_PREPARED = 200
_LARGE = 2**20
_BINARY = repeat(bytes)
# A dead link is noticed in about ten seconds, and not in the system's quarter of an hour.
_DEFAULTS: dict[str, Any] = {
    "fallback_application_name": "perdure",
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_SYNC, _FAILED = int(pq.ExecStatus.PIPELINE_SYNC), int(pq.ExecStatus.FATAL_ERROR)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

_LOADERS = AdaptersMap(types=postgres.types)  # apart from the shared ones, which an app may replace
postgres.register_default_adapters(_LOADERS)


class Fault(Exception):
    """A failure with its SQLSTATE. Unlike psycopg's errors, it holds no connection or password."""

    def __init__(self, code: str, message: object) -> None:
        super().__init__(" ".join(str(message).split()).rstrip("."))
        self.code = code


class Connection:
    def __init__(self, address: Address, timeout: float) -> None:
        waits = {"connect_timeout": max(2, min(int(timeout), 10))}
        options: dict[str, Any] = _DEFAULTS | waits | address.options
        options["client_encoding"] = "UTF8"
        self._connection = psycopg.connect(autocommit=True, **options)
        self._raw = self._connection.pgconn
        self._timeout, self._pid = timeout, os.getpid()
        self._selector = _Selector()
        self._socket = self._raw.socket
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._prepared: dict[bytes, bytes] = {}
        self._prepares = False
        self._raw.enter_pipeline_mode()
        # A pooler makes up the process id that it greets us with.
        (found,) = self.run([(b"SELECT pg_backend_pid()", ())])
        self._prepares = rows(found) == [(self._raw.backend_pid,)]

    @property
    def reusable(self) -> bool:
        return self._raw.transaction_status == pq.TransactionStatus.IDLE

    def hung_up(self) -> bool:
        """Whether the server has spoken unasked, which it does to say goodbye."""
        return bool(self._selector.select(0))

    def run(self, commands: Sequence[Command]) -> list[PGresult]:
        """Outside BEGIN and COMMIT, the commands are one transaction."""
        try:
            new = self._send(commands)
            results = self._receive()
        except psycopg.Error as error:
            fault = Fault(LOST, error)
        except BaseException:
            self.close()
            raise
        else:
            return self._checked(results, new)
        self.close()
        raise fault

    def _send(self, commands: Sequence[Command]) -> dict[int, bytes]:
        """Returns the statements that it prepared, by the place of the answer to that."""
        raw, new, self._patience = self._raw, dict[int, bytes](), self._timeout
        for place, (sql, arguments) in enumerate(commands):
            values, formats, size = _encoded(arguments)
            name = self._prepared.get(sql)
            if name is None and self._prepares and len(self._prepared) < _MOST_PREPARED:
                name = self._prepared[sql] = sha256(sql).hexdigest()[:32].encode()
                raw.send_prepare(name, sql)
                new[place + len(new)] = sql
            if size > _LARGE:
                self._patience += size / _LARGE  # a second for each megabyte
                raw.nonblocking = 0  # or libpq moves all that is left after each partial send
            if name is None:
                raw.send_query_params(sql, values, None, formats, 1)
            else:
                raw.send_query_prepared(name, values, formats, 1)
            if size > _LARGE:
                raw.nonblocking = 1
        raw.pipeline_sync()
        while raw.flush():
            self._selector.modify(self._socket, selectors.EVENT_READ | selectors.EVENT_WRITE)
            self._wait()
            self._selector.modify(self._socket, selectors.EVENT_READ)
        return new

    def _receive(self) -> list[PGresult]:
        raw, results = self._raw, list[PGresult]()
        self._wait()
        while True:
            while raw.is_busy():
                self._wait()
            if (result := raw.get_result()) is None:
                if raw.status:
                    raise Fault(LOST, "the server closed the connection")
            elif result.status == _SYNC:
                return results
            else:
                results.append(result)

    def _wait(self) -> None:
        if not baton.aside(self._selector.select, self._patience):
            raise Fault(SILENT, f"the server gave no answer for {self._patience:g}s")
        self._raw.consume_input()

    def _checked(self, results: list[PGresult], new: dict[int, bytes]) -> list[PGresult]:
        for place, result in enumerate(results):
            if result.status == _FAILED:
                for sql in (sql for at, sql in new.items() if at >= place):
                    del self._prepared[sql]
                code = result.error_field(pq.DiagnosticField.SQLSTATE) or LOST.encode()
                message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY)
                raise Fault(
                    code.decode(), (message or result.error_message).decode(errors="replace")
                )
        return [r for place, r in enumerate(results) if place not in new] if new else results

    def close(self) -> None:
        if os.getpid() == self._pid:  # in a forked child, this would end the parent's session
            self._connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_pid"):
            self.close()


def _encoded(arguments: Sequence[Any]) -> tuple[list[bytes | None], list[int], int]:
    """Bytes go as they are, and the rest as text, whose type the server infers."""
    values = [v if v is None or type(v) is bytes else str(v).encode() for v in arguments]
    return values, list(map(isinstance, arguments, _BINARY)), sum(map(len, filter(None, values)))


def rows(result: PGresult) -> list[Any]:
    if not result.ntuples:
        return []
    loader = Transformer(_LOADERS)
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)


def array(numbers: Any) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"
