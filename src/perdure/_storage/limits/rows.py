"""The rows of limits: read together, and written together if none has changed meanwhile."""

from __future__ import annotations

from collections.abc import Mapping
from time import time

from msgspec import DecodeError, msgpack

from perdure._core.limits import Tally
from perdure._model.errors import DamagedRecordError
from perdure._model.ids import digest
from perdure._model.limits import Limit, Terms
from perdure._storage.live import new_token
from perdure._storage.rows import Rows, Transaction, in_lists
from perdure._storage.sql import Database

_READ = "SELECT key, revision, body FROM perdure_limits WHERE key IN ({})"
_CREATE = (
    "INSERT INTO perdure_limits (revision, body, forget_at, key) VALUES (?, ?, ?, ?) "
    "ON CONFLICT DO NOTHING"
)
_UPDATE = (
    "UPDATE perdure_limits SET revision = ?, body = ?, forget_at = ? WHERE key = ? AND revision = ?"
)
_NOTICEABLE = 0.02  # seconds between two clocks


class Changed(Exception):
    """Another process has written first."""


class LimitRows:
    def __init__(self, database: Database) -> None:
        database.ensure("limits")
        self._rows = Rows(database, None)

    def clock_offset(self) -> float:
        """What to add to this machine's time, so that all machines count by the database's."""
        if self._rows.database.file is not None:
            return 0.0
        samples = []
        for _ in range(3):
            before = time()
            [[theirs]] = self._rows.query("SELECT extract(epoch FROM clock_timestamp())::float8")
            samples.append((time() - before, theirs - before))
        took, ahead = min(samples)
        return 0.0 if -_NOTICEABLE < ahead < took + _NOTICEABLE else float(ahead - took / 2)

    def read(self, limits: Mapping[str, Limit]) -> Reading:
        keys = sorted({*limits, *map(_settings_key, limits.values())})
        rows = (row for query in in_lists(_READ, keys) for row in self._rows.query(*query))
        try:
            return Reading(limits, {key: (revision, body) for key, revision, body in rows})
        except DecodeError as error:
            raise DamagedRecordError(
                f"A row of perdure_limits is damaged: {error}. Empty that table to count afresh."
            ) from None

    def write(self, reading: Reading, now: float) -> None:
        """Raises `Changed`, with nothing written."""
        bodies: dict[str, tuple[bytes, float | None]] = {
            key: (body, None) for key, body in reading.newer_settings.items()
        }
        for key, tally in reading.tallies.items():
            if (body := msgpack.encode(tally)) != reading.stored.get(key, (0, _EMPTY))[1]:
                bodies[key] = (body, tally.needed_until(reading.terms[key], now))

        def work(execute: Transaction) -> None:
            for key in sorted(bodies):  # in one order, so that two processes cannot deadlock
                old = reading.stored.get(key, ())[:1]
                if not execute(_UPDATE if old else _CREATE, new_token(), *bodies[key], key, *old):
                    raise Changed

        if bodies:
            self._rows.atomically(work)

    def forget_old(self, before: float) -> None:
        self._rows.execute("DELETE FROM perdure_limits WHERE forget_at < ?", before)


class Reading:
    """The terms and the tally of each key. The tallies are the caller's to change."""

    def __init__(self, limits: Mapping[str, Limit], stored: dict[str, tuple[int, bytes]]) -> None:
        self.stored, self.newer_settings = stored, dict[str, bytes]()
        self.terms = {key: self._newest_terms(limit) for key, limit in limits.items()}
        self.tallies = {
            key: msgpack.decode(stored.get(key, (0, _EMPTY))[1], type=Tally) for key in limits
        }

    def _newest_terms(self, limit: Limit) -> Terms:
        if (row := self.stored.get(key := _settings_key(limit))) is not None:
            made_at, terms = msgpack.decode(row[1], type=tuple[float, Terms])
            if made_at >= limit._made_at:
                return terms
        self.newer_settings[key] = msgpack.encode((limit._made_at, limit._terms))
        return limit._terms


def _settings_key(limit: Limit) -> str:
    return f"settings {digest(limit.name)}"


_EMPTY = msgpack.encode(Tally())
