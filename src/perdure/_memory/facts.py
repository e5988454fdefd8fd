"""Facts, the entries that they are stored as, and how entries add up to a timeline."""

from __future__ import annotations

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from datetime import UTC, date, datetime, time
from operator import attrgetter
from typing import Any, NamedTuple

Value = str | int | float | bool
Moment = datetime | date | str

MAX_TEXT = 100_000  # characters in each part of a fact
_TIMES = ("valid_from", "valid_until", "recorded_at")


@dataclass(frozen=True, slots=True)
class Fact:
    """One thing that a `Memory` knows of a user, as a subject, a predicate and an object.

    It holds from `valid_from` until just before `valid_until`, and has been known since
    `recorded_at`.

    The memory fills in `id`, `user_id`, `recorded_at` and, if it is not given, `valid_from`.
    """

    subject: str
    predicate: str
    object: Value
    _: KW_ONLY
    valid_from: datetime | None = None
    valid_until: datetime | None = None
    confidence: float = 1.0
    sources: tuple[str, ...] = ()
    id: str | None = None
    user_id: str | None = None
    recorded_at: datetime | None = None

    def __post_init__(self) -> None:
        _check_part("subject", self.subject, (str,))
        _check_part("predicate", self.predicate, (str,))
        _check_part("object", self.object, (str, int, float, bool))
        for name in _TIMES:
            object.__setattr__(self, name, moment(name, getattr(self, name)))
        sources = [self.sources] if isinstance(self.sources, str) else self.sources
        object.__setattr__(self, "sources", tuple(map(str, sources)))
        if not (isinstance(self.confidence, int | float) and 0 <= self.confidence <= 1):
            raise ValueError(f"A fact's confidence is from 0 to 1, not {self.confidence!r:.100}.")

    def __str__(self) -> str:
        return f"{self.subject} {self.predicate.replace('_', ' ')} {self.object}"

    def to_dict(self) -> dict[str, Any]:
        """As data that JSON can hold."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        times = {name: fields[name] and fields[name].isoformat() for name in _TIMES}
        return {**fields, **times, "sources": list(self.sources)}


def _check_part(name: str, value: Any, kinds: tuple[type, ...]) -> None:
    if not isinstance(value, kinds):
        wanted = "text" if len(kinds) == 1 else "text, a number or a bool"
        raise TypeError(f"A fact's {name} must be {wanted}, not {value!r:.100}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"A fact's {name} must be a finite number, not {value}.")
    if isinstance(value, str) and not (value.strip() and len(value) <= MAX_TEXT):
        raise ValueError(f"A fact's {name} must have 1 to {MAX_TEXT:,} characters, not all blank.")


def moment(name: str, given: Any) -> datetime | None:
    """In UTC. A date is its midnight in UTC; a time without a zone is local, as in Python."""
    try:
        if isinstance(given, str):
            given = (date if len(given) <= 10 else datetime).fromisoformat(given)
        if isinstance(given, datetime):
            return given.astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"Cannot read {name}={given!r:.100} as a time: {error}.") from None
    if isinstance(given, date):
        return datetime.combine(given, time(), UTC)
    if given is not None:
        raise TypeError(f"{name} must be a datetime, a date or ISO 8601 text, not {given!r:.100}.")
    return None


class Entry(NamedTuple):
    """One thing that was said, and that is never changed: a fact, or its retraction."""

    id: str
    fact: Fact
    start: datetime
    recorded_at: datetime
    order: int  # among entries recorded at the same time
    replaces: bool  # it ends the other objects of its subject and predicate
    retracts: tuple[str, ...]  # entries that end at `fact.valid_until` or, without it, never held
    vector: str | None

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Entry:
        fact = Fact(**stored["fact"])
        assert fact.id and fact.valid_from and fact.recorded_at
        rest = (stored["order"], stored["replaces"], tuple(stored["retracts"]), stored["vector"])
        return cls(fact.id, fact, fact.valid_from, fact.recorded_at, *rest)

    def to_dict(self) -> dict[str, Any]:
        return {**self.fact.to_dict(), "replaces": self.replaces, "retracts": list(self.retracts)}


@dataclass(slots=True)
class Span:
    """The time for which a fact held, and the entries that said so."""

    entries: list[Entry]
    end: datetime | None

    @property
    def start(self) -> datetime:
        return self.entries[0].start

    @property
    def fact(self) -> Fact:
        said = [entry.fact for entry in self.entries]
        sources = tuple(dict.fromkeys(source for fact in said for source in fact.sources))
        latest = said[-1].confidence
        return replace(said[0], valid_until=self.end, confidence=latest, sources=sources)

    def holds_at(self, when: datetime) -> bool:
        return self.start <= when and (self.end is None or when < self.end)


def timeline(entries: Iterable[Entry], known_at: datetime | None = None) -> list[Span]:
    """What was believed at `known_at`, or is now, in order of validity."""
    known = [entry for entry in entries if known_at is None or entry.recorded_at <= known_at]
    topics: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in sorted(_unretracted(known), key=attrgetter("start", "recorded_at", "order", "id")):
        topics[folded(entry.fact.subject), folded(entry.fact.predicate)].append(entry)
    spans = (span for topic in topics.values() for span in _spans(topic))
    held = (span for span in spans if span.holds_at(span.start))
    return sorted(held, key=lambda span: (span.start, span.entries[0].order))


def _unretracted(entries: list[Entry]) -> Iterator[Entry]:
    ends = defaultdict(list)
    for entry in entries:
        for id in entry.retracts:
            ends[id].append(entry.fact.valid_until)
    for entry in (entry for entry in entries if not entry.retracts):
        if entry.id not in ends:
            yield entry
        elif None not in ends[entry.id]:
            end = min(filter(None, [*ends[entry.id], entry.fact.valid_until]))
            if entry.start < end:
                yield entry._replace(fact=replace(entry.fact, valid_until=end))


def _spans(topic: list[Entry]) -> Iterator[Span]:
    """Of one subject and predicate. An object that is stated again while it holds is one fact."""
    latest: dict[Any, Span] = {}
    for entry in topic:
        value = entry.fact.object
        key = folded(value) if isinstance(value, str) else (value, isinstance(value, bool))
        same = latest.pop(key, None)
        if entry.replaces:
            for other in latest.values():
                other.end = min(other.end or entry.start, entry.start)
            yield from latest.values()
            latest.clear()
        if same is not None and same.holds_at(entry.start):
            same.entries.append(entry)
            same.end, latest[key] = entry.fact.valid_until, same
        else:
            yield from [same] if same else []
            latest[key] = Span([entry], entry.fact.valid_until)
    yield from latest.values()


def folded(text: str) -> str:
    """The spelling by which "Lives in" and "lives_in" are the same."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())
