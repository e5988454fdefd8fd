"""One round of a process's calls at the tallies: what they report, and which of them may begin.

A round changes only the tallies that it was given, so it can be dropped if its write fails.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure._core.limits import OpenCall, Tally, Use, blocked_until, margin
from perdure._io.driver import is_real
from perdure._model.limits import Limit, LimitedCall, LongWait
from perdure._storage.limits.rows import Reading

IN_PLACE = 30.0  # seconds that a call waits at most for a window, before its thread pauses

_SAYS_SO_EVERY, _LEAVES_LINE_AFTER = 0.4, 1.0  # seconds, of a process that waits
_LONGEST_LINE = 64
_LAST_REQUESTS = 1.0  # seconds for which a provider may still be at a dead process's request


@dataclass(eq=False)
class Ticket:
    """A call, from when it asks until its end is stored."""

    id: str  # begins with that of its process
    party: str  # its process and its user, who have one place in a line
    call: LimitedCall
    asked_at: float
    admission: Future[LongWait | None]
    return_of: Future[None] | None = None
    counted: set[str] = field(default_factory=set)  # the keys whose windows have it


class Report(NamedTuple):
    limits: Mapping[str, Limit]
    tokens: int = 0
    cost: float = 0.0
    closed_for: float = 0.0  # seconds


class Round:
    """`offset` turns the times of calls into those of tallies, as `now` is."""

    def __init__(
        self, process: str, reading: Reading, held: Sequence[Ticket], now: float, offset: float
    ) -> None:
        self._process, self._tallies, self._terms = process, reading.tallies, reading.terms
        self._now, self._offset = now, offset
        self._held = [ticket for ticket in held if ticket.call.ended_at is None]
        self.returned = [ticket for ticket in held if ticket not in self._held]
        self.counted: list[tuple[Ticket, str]] = []
        self.answers: dict[Ticket, LongWait | None] = {}
        self.next_at = float("inf")  # when another round may let a call in
        for key, tally in self._tallies.items():
            tally.slide(self._terms[key], now)

    def note_calls(self, reports: Iterable[Report]) -> None:
        for ticket in (*self._held, *self.returned):
            for key in ticket.call.limits.keys() & self._tallies.keys():
                self._enter_window(ticket, key)
        ours = {ticket.id for ticket in self._held}
        for tally in self._tallies.values():
            for id in [id for id in tally.calls if id.startswith(self._process) and id not in ours]:
                del tally.calls[id]
        for report in reports:
            for key in report.limits:
                tally, terms = self._tallies[key], self._terms[key]
                if (terms.tokens and report.tokens) or (terms.cost and report.cost):
                    tally.add(Use(self._now, 0, report.tokens, report.cost))
                if report.closed_for:
                    tally.closed_until = max(tally.closed_until, self._now + report.closed_for)

    def _enter_window(self, ticket: Ticket, key: str) -> None:
        call, tally, terms = ticket.call, self._tallies[key], self._terms[key]
        if call.began_at is None or key in ticket.counted:
            return
        at = min(call.began_at + margin(terms), call.ended_at or float("inf")) + self._offset
        if at <= self._now or call.ended_at is not None:
            self.counted.append((ticket, key))
            if (open := tally.calls.get(ticket.id)) is not None and not open.is_in_window:
                open.is_in_window = True
                if terms.rate:
                    tally.add(Use(at, 1))

    def reclaim(self, is_alive: Callable[[int], bool], at_once: bool) -> None:
        """Take back what dead processes hold."""
        for key, tally in self._tallies.items():
            for id, open in list(tally.calls.items()):
                is_ours = id.startswith(self._process)
                if open.lost_at is None and not is_ours and not is_alive(open.run):
                    open.lost_at = self._now
                    if not open.is_in_window and self._terms[key].rate:
                        tally.add(Use(self._now, 1))
                    open.is_in_window = True
                if open.lost_at is not None and (
                    at_once or open.lost_at + _LAST_REQUESTS <= self._now
                ):
                    del tally.calls[id]

    def admit(self, lines: Iterable[Sequence[Ticket]]) -> None:
        """The first of each line in turn. The calls of one line have the same user and limits."""
        turns = deque((line, 0) for line in lines)
        waiting: dict[str, list[str]] = {key: [] for key in self._tallies}
        for tally in self._tallies.values():
            since = self._now - _LEAVES_LINE_AFTER
            tally.line = {party: at for party, at in tally.line.items() if at > since}
        while turns:
            line, place = turns.popleft()
            ticket = line[place]
            if not (blocks := self._blocks(ticket)):
                self._let_in(ticket)
            elif (pause := self._pause(ticket, blocks)) is not None:
                self.answers[ticket] = pause
            else:
                self.next_at = min(self.next_at, max(blocks.values()))
                for key in blocks.keys() - ticket.call.lenders.keys():
                    waiting[key].append(ticket.party)
                continue
            if place + 1 < len(line):
                turns.append((line, place + 1))
        for key, parties in waiting.items():
            self._keep_places(self._tallies[key], parties)

    def _blocks(self, ticket: Ticket) -> dict[str, float]:
        """Until when each limit keeps the call out."""
        found = {}
        for key in ticket.call.limits:
            tally, terms = self._tallies[key], self._terms[key]
            lender = ticket.call.lenders.get(key)
            ahead = 0 if lender else self._ahead_of(ticket.party, tally)
            # After a pause, the calls that enclose it are made again too.
            until = blocked_until(
                tally, terms, self._now, not lender, ahead, _depth(ticket.call, key)
            )
            is_lent = lender and any(one.call.lenders.get(key) is lender for one in self._held)
            if until is not None or (is_lent and terms.concurrency):
                found[key] = until or self._now
        return found

    def _ahead_of(self, party: str, tally: Tally) -> int:
        parties = list(tally.line)
        before = parties[: parties.index(party)] if party in tally.line else parties
        return sum(not other.startswith(self._process) for other in before)

    def _let_in(self, ticket: Ticket) -> None:
        self.answers[ticket] = None
        self._held.append(ticket)
        for key in ticket.call.limits:
            tally = self._tallies[key]
            tally.calls[ticket.id] = OpenCall(ticket.call.run, key not in ticket.call.lenders)
            tally.line.pop(ticket.party, None)

    def _pause(self, ticket: Ticket, blocks: Mapping[str, float]) -> LongWait | None:
        call, key = ticket.call, max(blocks, key=blocks.__getitem__)
        wait, name = blocks[key] - self._now, call.limits[key].name
        if wait > (IN_PLACE if is_real(call.clock) else 0):  # a test's clock stands still
            return LongWait(name, blocks[key] - self._offset)
        if wait == 0 and self._may_deadlock(ticket, key):
            return LongWait(name, self._now - self._offset + call.clock.random())
        return None

    def _may_deadlock(self, ticket: Ticket, key: str) -> bool:
        """Whether the holders of the slots may be waiting for this call. A pause frees them."""
        call = ticket.call
        if call.holds_other_slots and ticket.asked_at + IN_PLACE < self._now - self._offset:
            return True
        lender = call.lenders.get(key)
        rivals = (one.call for one in self._held if key in one.call.limits)
        on_its_thread = (one for one in rivals if one.thread == call.thread)
        return call.blocks_loop and any(one.lenders.get(key) is lender for one in on_its_thread)

    def _keep_places(self, tally: Tally, parties: Sequence[str]) -> None:
        for party in [party for party in tally.line if party.startswith(self._process)]:
            if party not in parties:
                del tally.line[party]
        for party in parties:
            is_stale = tally.line.get(party, 0.0) + _SAYS_SO_EVERY <= self._now
            if is_stale and (party in tally.line or len(tally.line) < _LONGEST_LINE):
                tally.line[party] = self._now


def _depth(call: LimitedCall, key: str) -> int:
    return 1 + _depth(lender, key) if (lender := call.lenders.get(key)) else 1
