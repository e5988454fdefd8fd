"""The steps of a thread's current branch, each with what was recorded of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from perdure._model.constants import APPROVAL_PREFIX
from perdure._model.crossings import RecordedCall
from perdure._model.errors import NotRecordedError
from perdure._model.records import PATCH, Saved, ThreadInfo
from perdure._plan.plan import Plan
from perdure._storage import copies
from perdure._storage.dedup import SENT
from perdure._storage.log import RowLog
from perdure._storage.memory import MemoryTables
from perdure._storage.reader import Stored
from perdure._storage.tables import ThreadRow
from perdure._threads import recordings


def is_approval(thread: ThreadRow | ThreadInfo) -> bool:
    """Only its session can run such a thread."""
    return thread.parent is not None and thread.thread_id.startswith(APPROVAL_PREFIX)


@dataclass
class Scene:
    """One step of the root graph."""

    number: int
    turn: int
    start: Stored
    end: Stored | None  # the checkpoint that it closed into, if it did
    was_begun: bool  # on this branch
    given: dict[str, Any]  # to the last run that worked on it
    calls: dict[str, list[RecordedCall]]  # of each task's last attempt, by place
    earlier: dict[str, list[RecordedCall]]  # that it may have kept from before an edit


class Script:
    def __init__(self, copy: copies.Copy, serde: Any, plan: Plan) -> None:
        self.copy, self.serde, self.thread_id = copy, serde, copy.thread.thread_id
        if is_approval(copy.thread):
            raise NotRecordedError(
                f"Thread {self.thread_id!r} holds one approval, and cannot be replayed alone. "
                f"Replay its session, {copy.thread.parent!r}."
            )
        copies.write(log := RowLog(MemoryTables(), serde), copy)
        self.failure = log.failure(copy.thread.error)
        self._reader = log.reader(self.thread_id, plan)
        self._stored = {one.row.id: one for one in self._reader.all_stored("")}
        self.scenes = list(self._scenes(recordings.calls_by_step(log, self.thread_id, plan)))
        if not any(scene.was_begun for scene in self.scenes):
            self._refuse("has no step left whose start is stored, since it was pruned or never ran")

    def saved(self, stored: Stored) -> Saved:
        """With new objects each time."""
        return self._reader.thaw(stored._replace(chain=stored.chain.bare()))

    def before(self, scene: Scene) -> Scene | None:
        return self.scenes[scene.number - 1] if scene.number else None

    def _branch(self) -> list[Stored]:
        branch = [self._stored[max(self._stored)]] if self._stored else []
        while branch and (parent := self._stored.get(branch[-1].row.parent or "")) is not None:
            branch.append(parent)
        return branch[::-1]

    def _scenes(self, calls: dict[str, list[RecordedCall]]) -> Iterator[Scene]:
        branch, turn, given = self._branch(), 0, dict[str, Any]()
        closed = {one.row.parent for one in self._stored.values() if one.row.source == "loop"}
        earlier: dict[str, list[RecordedCall]] = {}
        for n, (start, following) in enumerate(zip_longest(branch, branch[1:])):
            turn += start.row.source == "input" or not turn
            end = following if following and following.row.source == "loop" else None
            made = calls.get(start.row.id, []) if end or start.row.id not in closed else []
            given = next((call.request for call in reversed(made) if call.kind == "run"), given)
            was_begun = end is not None or (start.row.id not in closed and _was_begun(start))
            if given.get("exit"):
                self._refuse("ran with durability='exit', which stores none of its steps")
            if was_begun and SENT not in (end or start).chain.document:
                self._refuse(f"was not recorded{f' in turn {turn}' * (turn > 1)}")
            scene = Scene(n, turn, start, end, was_begun, given, _last_attempts(made), earlier)
            is_edited = following is not None and following.row.source == "update"
            earlier = {**earlier, **scene.calls} if is_edited else {}
            yield scene

    def _refuse(self, why: str) -> None:
        raise NotRecordedError(
            f"Thread {self.thread_id!r} {why}, so it cannot be replayed. To record new threads, "
            "compile the graph with record=True, or pass --record to `perdure run`, `serve` or "
            "`worker`. An Agent records by default."
        )


def _was_begun(step: Stored) -> bool:
    return any("name" in record and key != PATCH for key, record in step.records.items())


def _last_attempts(calls: list[RecordedCall]) -> dict[str, list[RecordedCall]]:
    by_place: dict[str, list[RecordedCall]] = {}
    for call in (call for call in calls if call.kind != "run"):
        if call.is_first:
            by_place[call.place] = []
        by_place.setdefault(call.place, []).extend([] if call.is_inner else [call])
    return by_place
