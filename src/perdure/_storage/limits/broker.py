"""Speaks to the database for all the limited calls of one process, on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import chain, count
from queue import Empty, SimpleQueue
from time import monotonic, time

from perdure._io import forks, thread_pool
from perdure._io.driver import CLOCK, is_real
from perdure._model.errors import GraphDrained
from perdure._model.ids import digest
from perdure._model.limits import Limit, LimitedCall, LongWait
from perdure._storage import live
from perdure._storage.limits.rounds import Report, Round, Ticket
from perdure._storage.limits.rows import Changed, LimitRows
from perdure._storage.sqlite import SqliteDatabase
from perdure._storage.tables import Tables

_POLL = 0.01  # seconds between rounds while a call waits for another process's slot
_LOOK_AROUND = 0.2  # seconds between looks for cancelled runs and dead processes
_IDLE = 1.0  # seconds after which the thread ends
_TIDY = 3600.0  # seconds between removals of the tallies that have been empty for as long


class Broker:
    """A `Limiter`. Callers only post to it, so a signal handler cannot leave it half changed."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._rows = tables, LimitRows(tables.database or SqliteDatabase())
        self._lock = threading.RLock()
        self._start_afresh()
        forks.register(self, "_lock", in_child=Broker._start_afresh)

    def _start_afresh(self) -> None:
        self._process, self._numbers = f"{live.new_token():016x} ", count()
        self._mail: SimpleQueue[Ticket | Report | tuple[LimitedCall, Future[None]]] = SimpleQueue()
        self._thread: threading.Thread | None = None
        # Only that thread uses the rest.
        self._lines: dict[object, list[Ticket]] = {}
        self._tickets: dict[LimitedCall, Ticket] = {}
        self._held: list[Ticket] = []
        self._reports: list[Report] = []
        self._clock, self._offset = CLOCK.get(), 0.0
        self._looked_at = self._tidied_at = float("-inf")

    def ask(self, call: LimitedCall) -> Future[LongWait | None]:
        id, party = f"{self._process}{next(self._numbers)}", digest(repr(call.user))[:8]
        at = call.clock.time_ns() / 1e9
        self._post(ticket := Ticket(id, self._process + party, call, at, thread_pool.new_future()))
        return ticket.admission

    def end(self, call: LimitedCall) -> Future[None]:
        done: Future[None] = thread_pool.new_future()
        self._post((call, done))
        return done

    def count(self, limits: Mapping[str, Limit], tokens: int, cost: float) -> None:
        self._post(Report(limits, tokens, cost))

    def hold_back(self, limits: Mapping[str, Limit], seconds: float) -> None:
        self._post(Report(limits, closed_for=seconds))

    def _post(self, letter: Ticket | Report | tuple[LimitedCall, Future[None]]) -> None:
        with self._lock:
            self._mail.put(letter)
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="perdure-limits", daemon=True)
                thread.start()
                self._thread = thread

    def _serve(self) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return  # its start was interrupted, so another takes its place
        wait = _IDLE
        while True:
            self._read_mail(wait)
            if self._lines or self._held or self._reports:
                try:
                    wait = self._take_turn()
                except BaseException as error:
                    self._fail(error)
                    wait = _IDLE
                continue
            with self._lock:
                if self._mail.empty():
                    self._thread = None
                    return

    def _read_mail(self, wait: float) -> None:
        with suppress(Empty):
            while True:
                letter, wait = self._mail.get(timeout=wait), 0
                if isinstance(letter, Report):
                    self._reports.append(letter)
                elif isinstance(letter, Ticket):
                    call = letter.call
                    kind = (call.user, *call.limits, *call.lenders.values(), call.blocks_loop)
                    self._lines.setdefault(kind, []).append(letter)
                    self._tickets[call], self._clock = letter, call.clock
                else:
                    self._note_end(*letter)

    def _note_end(self, call: LimitedCall, done: Future[None]) -> None:
        call.ended_at = call.ended_at or call.clock.time_ns() / 1e9
        ticket = self._tickets.pop(call, None)
        if ticket is not None and ticket in self._held:
            ticket.return_of = done
        else:
            done.set_result(None)
            if ticket is not None and not ticket.admission.done():
                ticket.admission.set_exception(GraphDrained("cancelled"))

    def _take_turn(self) -> float:
        """Returns the seconds until the next."""
        if looks_around := monotonic() >= self._looked_at + _LOOK_AROUND:
            self._looked_at = monotonic()
            self._look_after_waiting()
        self._drop_answered()
        while True:
            with suppress(Changed):
                round, now = self._round(looks_around)
                break
        self._reports.clear()
        for ticket, key in round.counted:
            ticket.counted.add(key)
        self._give_back(round.returned)
        for ticket, answer in round.answers.items():
            self._held += [ticket] * (answer is None)
            ticket.admission.set_result(answer)
        # Those that have just had a turn go to the back.
        for kind in [kind for kind, line in self._lines.items() if line[0] in round.answers]:
            self._lines[kind] = self._lines.pop(kind)
        self._drop_answered()
        wait = min(max(round.next_at - now, _POLL), _LOOK_AROUND)
        return wait if self._lines or self._held else _IDLE

    def _round(self, reclaims: bool) -> tuple[Round, float]:
        changed = [
            one
            for one in self._held
            if one.call.ended_at or len(one.counted) < len(one.call.limits)
        ]
        calls = [ticket.call for ticket in (*changed, *(line[0] for line in self._lines.values()))]
        named = [*(call.limits for call in calls), *(report.limits for report in self._reports)]
        limits = {key: limit for some in named for key, limit in some.items()}
        reading, is_tested = self._rows.read(limits), not is_real(self._clock)
        now = self._clock.time_ns() / 1e9 + self._offset
        round = Round(self._process, reading, self._held, now, self._offset)
        round.note_calls(self._reports)
        if self._lines and (reclaims or is_tested):
            round.reclaim(partial(live.is_alive, self._tables), at_once=is_tested)
        round.admit(self._lines.values())
        self._rows.write(reading, now, may_repeat=not self._reports)  # those would count twice
        return round, now

    def _look_after_waiting(self) -> None:
        if monotonic() >= self._tidied_at + _TIDY:
            self._offset, self._tidied_at = self._rows.clock_offset(), monotonic()
            self._rows.forget_old(min(time(), self._clock.time_ns() / 1e9) - _TIDY)
        cancelled = self._tables.cancelling() if self._lines else ()
        for ticket in self._waiting():
            try:
                ticket.call.check()
                if ticket.call.run in cancelled:
                    raise GraphDrained("cancelled")
            except BaseException as error:
                ticket.admission.set_exception(error)

    def _waiting(self) -> Iterator[Ticket]:
        return chain.from_iterable(map(_unanswered, self._lines.values()))

    def _drop_answered(self) -> None:
        left = ((kind, list(_unanswered(line))) for kind, line in self._lines.items())
        self._lines = {kind: line for kind, line in left if line}

    def _give_back(self, returned: list[Ticket]) -> None:
        self._held = [ticket for ticket in self._held if ticket not in returned]
        for ticket in returned:
            _finish(ticket)

    def _fail(self, error: BaseException) -> None:
        """Calls that wait get the error. One that has ended keeps its result."""
        for ticket in self._waiting():
            ticket.admission.set_exception(error)
        self._lines.clear()
        for ticket in self._held:
            _finish(ticket)
        if self._tables.database is not None and self._tables.database.closed:
            self._held, self._reports = [], []


def _unanswered(line: list[Ticket]) -> Iterator[Ticket]:
    return (ticket for ticket in line if not ticket.admission.done())


def _finish(ticket: Ticket) -> None:
    if ticket.return_of is not None and not ticket.return_of.done():
        ticket.return_of.set_result(None)
