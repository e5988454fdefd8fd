"""The count of one limit for one tenant, and when it lets the next call in."""

from __future__ import annotations

from bisect import insort

from msgspec import Struct

from perdure._model.limits import Terms

_MOST_USES = 256  # that are kept apart
# A request reaches its provider a little after its call has begun, so a call stays in the window
# from its end, or from this share of the window after its beginning if that is sooner.
_MARGIN, _LONGEST_MARGIN = 0.05, 1.0


class OpenCall(Struct, array_like=True):
    run: int
    has_slot: bool
    is_in_window: bool = False  # until it is, it counts against the rate and never leaves
    lost_at: float | None = None  # when its process was found dead


class Use(Struct, array_like=True, order=True):
    at: float
    calls: int = 0
    tokens: int = 0
    cost: float = 0.0


class Tally(Struct):
    calls: dict[str, OpenCall] = {}  # by id
    window: list[Use] = []  # oldest first
    line: dict[str, float] = {}  # who waits, in their order, and when each last said so
    closed_until: float = 0.0  # as a provider has asked
    limit: str = ""  # its name, which the row's key does not tell

    def add(self, use: Use) -> None:
        insort(self.window, use)
        if len(self.window) > _MOST_USES:
            # The two that are closest become one at the later time, which errs on the safe side.
            window = self.window
            n = min(range(len(window) - 1), key=lambda n: window[n + 1].at - window[n].at)
            early, late = window.pop(n), window[n]
            window[n] = Use(
                late.at,
                early.calls + late.calls,
                early.tokens + late.tokens,
                early.cost + late.cost,
            )

    def slide(self, terms: Terms, now: float) -> None:
        self.window = [use for use in self.window if use.at + terms.per > now]

    def needed_until(self, terms: Terms, now: float) -> float | None:
        """None while a call is open."""
        last = self.window[-1].at + terms.per if self.window else now
        return None if self.calls else max(last, self.closed_until, now)


def margin(terms: Terms) -> float:
    return min(terms.per * _MARGIN, _LONGEST_MARGIN)


def blocked_until(
    tally: Tally, terms: Terms, now: float, needs_slot: bool, ahead: int, calls: int = 1
) -> float | None:
    """None if a call may begin. Otherwise the soonest that it might, which is `now` for a slot.

    One slot and one call of the rate are left for each of those who are `ahead` in the line. If it
    has to wait for the rate, it waits until there is room for this many `calls`.
    """
    times = [tally.closed_until] if tally.closed_until > now else []
    slots = sum(call.has_slot for call in tally.calls.values())
    if needs_slot and terms.concurrency and slots + ahead >= terms.concurrency:
        times.append(now)
    if terms.rate:
        beginning = sum(not call.is_in_window for call in tally.calls.values())
        room = terms.rate - beginning
        if sum(use.calls for use in tally.window) + ahead >= room:
            times.append(_when_below(tally, terms, now, "calls", room - min(calls, terms.rate) + 1))
    for name, most in (("tokens", terms.tokens), ("cost", terms.cost)):
        if most and sum(getattr(use, name) for use in tally.window) >= most:
            times.append(_when_below(tally, terms, now, name, most))
    return max(times, default=None)


def _when_below(tally: Tally, terms: Terms, now: float, name: str, amount: float) -> float:
    """When the window holds less than `amount`, as it slides."""
    if amount <= 0:  # the calls that are only beginning have filled it
        return now + terms.per
    held = 0.0
    for use in reversed(tally.window):
        if (held := held + getattr(use, name)) >= amount:
            return use.at + terms.per
    return now
