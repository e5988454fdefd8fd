"""The steps of one namespace as a tree: its branches, a page of its rows, and the path taken.

A step is named by the checkpoint that it led to. One that has not closed, because it runs, waits
or failed, is named by the checkpoint that it starts from, with `OPEN` appended.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby, product

from perdure._model import ids
from perdure._model.constants import END, START
from perdure._model.errors import UnknownCheckpointError
from perdure._storage.log import RowLog
from perdure._storage.tables import LAST, CheckpointRef, TaskRow
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.server.studio import costs
from perdure.server.studio.step_summaries import StepSummaries, StepSummary, open_summary

OPEN = ".next"


@dataclass
class Branch:
    """Its rows are those from `first` to `last` that name it."""

    parent: int | None  # the branch that it leaves
    leaves_at: int  # the row at which it does
    first: int
    last: int
    lane: int
    tip: str  # its newest checkpoint


class Timeline:
    def __init__(
        self,
        log: RowLog,
        summaries: StepSummaries,
        thread_id: str,
        ns: str,
        outline: dict[str, list[CheckpointRef]] | None = None,
    ) -> None:
        self.log, self.thread_id, self.ns = log, thread_id, ns
        self._summaries = summaries
        if outline is None:
            by_ns = groupby(log.tables.outline(thread_id), lambda link: link.ns)
            outline = {ns: list(links) for ns, links in by_ns}
        self._outline, self.namespaces = outline, outline.keys()
        self.links = {link.id: link for link in outline.get(ns, ())}

    def of(self, ns: str) -> Timeline:
        """Another namespace of the thread, as it was at the same moment."""
        return Timeline(self.log, self._summaries, self.thread_id, ns, self._outline)

    def summaries(self, links: list[CheckpointRef]) -> dict[str, StepSummary]:
        return self._summaries.of(self.thread_id, links)

    def within(self, ns: str, after: str) -> dict[str, StepSummary]:
        """Of the checkpoints of another namespace that are newer than `after`."""
        return self.summaries([link for link in self._outline[ns] if link.id > after])

    @cached_property
    def _records(self) -> dict[str, list[TaskRow]]:
        """Those that have rows of their own, by checkpoint."""
        found: dict[str, list[TaskRow]] = {}
        for task in self.log.tables.tasks(self.thread_id, self.ns, "", LAST):
            found.setdefault(task.checkpoint, []).append(task)
        return found

    @cached_property
    def _newest(self) -> dict[str, str]:
        """The newest checkpoint of each namespace."""
        return {ns: links[-1].id for ns, links in self._outline.items()}

    @cached_property
    def _open(self) -> set[str]:
        """The checkpoints whose step has begun or is next, and has not closed."""
        links = self.links.values()
        parents = {link.parent for link in links}
        leaves = self.summaries([link for link in links if link.id not in parents])
        begun = self._records.keys() & self.links.keys()
        # Under durability="exit", a step's records outlast it.
        later = self.summaries([link for link in links if link.parent in begun])
        closed = {self.links[id].parent for id, one in later.items() if one.source == "loop"}
        return begun - closed | {id for id, summary in leaves.items() if summary.next}

    def is_open(self, checkpoint: str) -> bool:
        return checkpoint in self._open

    def resolve(self, step: str | None) -> str:
        """The newest step, or the present name of one that may have closed since it was linked."""
        id = next(reversed(self.links), "") if step is None else step.removesuffix(OPEN)
        if id not in self.links:
            raise UnknownCheckpointError(
                f"Thread {self.thread_id!r} has no step {id!r:.80}. It may have been pruned."
                if step is not None
                else f"Thread {self.thread_id!r} has no steps here."
            )
        if step == id:
            return id
        if id in self._open:
            return id + OPEN
        successor = self.log.tables.successor(self.thread_id, self.ns, id)
        return successor.id if successor and successor.id in self.links else id

    def _tree(self) -> tuple[list[tuple[str, int]], list[Branch]]:
        """Each row's step and branch, oldest first. A first child stays on its parent's branch."""
        rows: list[tuple[str, int]] = []
        branches: list[Branch] = []
        place: dict[str | None, int] = {}
        for id, link in self.links.items():
            above = place.get(link.parent)
            number = None if above is None else rows[above][1]
            if number is None or branches[number].tip != link.parent:
                leaves_at = len(rows) if above is None else above
                branches.append(Branch(number, leaves_at, len(rows), 0, 0, id))
                number = len(branches) - 1
            place[id] = len(rows)
            rows += [(id, number), (id + OPEN, number)] if id in self._open else [(id, number)]
            branches[number].last, branches[number].tip = len(rows) - 1, id
        _assign_lanes(branches)
        return rows, branches

    def page(self, offset: int | None, limit: int, step: str | None) -> Data:
        """Rows from `offset` or, without one, those around `step`."""
        rows, branches = self._tree()
        wanted = self.resolve(step) if rows else None
        index = next((n for n, row in enumerate(rows) if row[0] == wanted), 0)
        if offset is None:
            offset = max(0, min(index - limit // 2, len(rows) - limit))
        shown = rows[offset : offset + limit]
        wanted_ids = dict.fromkeys(name.removesuffix(OPEN) for name, _ in shown)
        summaries = self.summaries([self.links[id] for id in wanted_ids])
        return {
            "total": len(rows),
            "offset": offset,
            "selected": {"index": index, "branch": rows[index][1]} if rows else None,
            "branches": to_data([asdict(branch) for branch in branches]),
            "rows": [{**self.row(name, summaries), "branch": branch} for name, branch in shown],
        }

    def row(self, name: str, summaries: dict[str, StepSummary]) -> Data:
        id = name.removesuffix(OPEN)
        summary = summaries[id]
        if name != id:
            summary = self._open_summary(id, summary)
        began, ended = ids.ticks_of(self.links[id].parent or ""), ids.ticks_of(id)
        timed = summary.source == "loop" and began and ended
        return {
            "id": to_data(name),
            "source": summary.source,
            "step": summary.step,
            "at": summary.at,
            "seconds": (ended - began) / 1e7 if timed else None,
            "waited": summary.waited,
            "nodes": to_data(list(Counter(summary.ran).items())),
            "children": to_data(list(Counter(summary.children).items())),
            "retries": summary.retries,
            "usage": costs.usage(summary.calls),
            "halt": summary.halt,
            "nested": bool(self.ns),
            # Whether the thread stands here, and not only this branch or this subgraph.
            "current": {**summary.callers, self.ns: id}.items() <= self._newest.items(),
        }

    def _open_summary(self, id: str, start: StepSummary) -> StepSummary:
        return open_summary(self.log, start, self._records.get(id, ()))

    def steps_on(self, line: dict[str, StepSummary], step: str) -> list[StepSummary]:
        """Those of a line of checkpoints that ends at `step`, and those that never closed on it."""
        unclosed = sorted(self._open.intersection(line) - {step})
        return [*line.values(), *(self._open_summary(id, line[id]) for id in unclosed)]

    def usage(self, line: dict[str, StepSummary], step: str) -> Data | None:
        return costs.usage(call for one in self.steps_on(line, step) for call in one.calls)

    def ancestry(self, id: str) -> list[CheckpointRef]:
        """From the first checkpoint to `id`."""
        found: list[CheckpointRef] = []
        link = self.links.get(id)
        while link is not None and len(found) < len(self.links):
            found.append(link)
            link = self.links.get(link.parent or "")
        return found[::-1]

    def path(self, step: str | None) -> Data:
        """How often each node ran up to `step`, by which edges, and what all that used."""
        name = self.resolve(step)
        line = self.summaries(self.ancestry(name.removesuffix(OPEN)))
        visits = Counter(node for one in line.values() if one.source == "loop" for node in one.ran)
        edges = dict.fromkeys(edge for one in line.values() for edge in _edges(one))
        return {
            "visits": to_data(list(visits.items())),
            "edges": to_data(list(edges)),
            "usage": self.usage(line, name),
        }


def _assign_lanes(branches: list[Branch]) -> None:
    busy_until: list[int] = []
    for branch in sorted(branches, key=lambda branch: (branch.leaves_at, branch.first)):
        free = (lane for lane, last in enumerate(busy_until) if last < branch.leaves_at)
        branch.lane = next(free, len(busy_until))
        busy_until[branch.lane : branch.lane + 1] = [branch.last]


def _edges(summary: StepSummary) -> Iterator[tuple[str, str]]:
    """A fixed edge is not stored, so it is taken to leave every node of the step."""
    if summary.source == "input":  # an entrypoint has no step for its start
        yield from ((START, node) for node in summary.next if node != START)
    elif summary.source in ("loop", "update"):
        yield from summary.chosen
        fixed = {*(summary.next or [END])} - {target for _, target in summary.chosen} - {START}
        yield from product(sorted({*summary.ran}), sorted(fixed))
