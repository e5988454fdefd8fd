"""The rows of limits: read together, and written together if none has changed meanwhile."""

from __future__ import annotations

from collections import defaultdict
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
_SETTINGS = "settings "  # the start of a key

_Settings = tuple[float, Terms, str]  # when the limit was made, its terms and its name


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

    def write(self, reading: Reading, now: float, may_repeat: bool) -> None:
        """Raises `Changed`, with nothing written or, if the round `may_repeat`, perhaps all."""
        bodies: dict[str, tuple[bytes, float | None]] = {
            key: (body, None) for key, body in reading.newer_settings.items()
        }
        for key, tally in reading.tallies.items():
            if (body := msgpack.encode(tally)) != reading.tally_as_read(key, tally.limit):
                bodies[key] = (body, tally.needed_until(reading.terms[key], now))

        def work(execute: Transaction) -> None:
            for key in sorted(bodies):  # in one order, so that two processes cannot deadlock
                old = reading.stored.get(key, ())[:1]
                if not execute(_UPDATE if old else _CREATE, new_token(), *bodies[key], key, *old):
                    raise Changed

        if may_repeat and len(bodies) == 1:  # one round trip, so that others seldom wait or lose
            work(self._rows.execute)
        elif bodies:
            self._rows.atomically(work)

    def forget_old(self, before: float) -> None:
        self._rows.execute("DELETE FROM perdure_limits WHERE forget_at < ?", before)


class Reading:
    """The terms and the tally of each key. The tallies are the caller's to change."""

    def __init__(self, limits: Mapping[str, Limit], stored: dict[str, tuple[int, bytes]]) -> None:
        self.stored, self.newer_settings = stored, dict[str, bytes]()
        self.terms = {key: self._newest_terms(limit) for key, limit in limits.items()}
        self.tallies = {
            key: msgpack.decode(self.tally_as_read(key, limit.name), type=Tally)
            for key, limit in limits.items()
        }

    def tally_as_read(self, key: str, name: str) -> bytes:
        return self.stored[key][1] if key in self.stored else msgpack.encode(Tally(limit=name))

    def _newest_terms(self, limit: Limit) -> Terms:
        if (row := self.stored.get(key := _settings_key(limit))) is not None:
            made_at, terms, _ = msgpack.decode(row[1], type=_Settings)
            if made_at >= limit._made_at:
                return terms
        self.newer_settings[key] = msgpack.encode((limit._made_at, limit._terms, limit.name))
        return limit._terms


def all_limits(rows: Rows) -> list[tuple[str, Terms, list[Tally]]]:
    """By name, each that has been used, with its tenants' tallies. It creates no table."""
    if "perdure_limits" not in rows.database.tables():
        return []
    terms, tallies = dict[str, Terms](), defaultdict[str, list[Tally]](list)
    for key, body in rows.query("SELECT key, body FROM perdure_limits"):
        if key.startswith(_SETTINGS):
            _, own, name = msgpack.decode(body, type=_Settings)
            terms[name] = own
        else:
            tally = msgpack.decode(body, type=Tally)
            tallies[tally.limit].append(tally)
    return [(name, terms[name], tallies[name]) for name in sorted(terms)]


def _settings_key(limit: Limit) -> str:
    return _SETTINGS + digest(limit.name)
