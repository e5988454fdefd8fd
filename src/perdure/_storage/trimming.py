"""Removes checkpoints from a thread, and leaves the others whole.

A survivor whose parent or `origin` goes is stored again as a snapshot. Its descendants stay as
they are: a reader walks back until it meets a snapshot, and `base` only bounds that walk. So a
run that read the head before the pruning can still write a delta on it afterwards.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from perdure._model.pages import pages
from perdure._model.records import Lineage
from perdure._storage.blobs import seal
from perdure._storage.bodies import Body
from perdure._storage.dedup import GAPS
from perdure._storage.delta import SET
from perdure._storage.reader import RowReader, Stored, link_check
from perdure._storage.tables import CheckpointRef, Row, TaskRow, Upkeep, busy

if TYPE_CHECKING:
    from perdure._storage.log import RowLog

Place = tuple[str, str]  # a checkpoint's namespace and id

BATCH = 200  # checkpoints that one transaction removes
_PAGE = 100


class _Head(NamedTuple):
    """A surviving checkpoint of the root graph, and what it knows about its subgraphs."""

    id: str
    gaps: Sequence[Sequence[str]]
    starts: list[Place]


class Trimmer(RowReader):
    """A thread as it stood when this was made. If it has moved on since, `busy` is raised."""

    def __init__(self, log: RowLog, thread_id: str) -> None:
        super().__init__(log, thread_id, None)
        links = log.tables.outline(thread_id)
        self.links = {link[:2]: link for link in links}
        self.spaces = {ns: list(found) for ns, found in groupby(links, attrgetter("ns"))}

    # What survives

    def beyond(self, keep: int) -> set[Place]:
        """All but the newest `keep` of each graph and call, and what those need to go on."""
        roots = self.spaces.get("", [])[-keep:]
        kept: set[Place] = {link[:2] for link in roots}
        if len(self.spaces) == bool(roots):
            return self.links.keys() - kept
        heads = list(self._heads(roots))
        newest = {ns: self._lineage(links[-1][:2]) for ns, links in self.spaces.items() if ns}
        for ns in sorted(newest, key=lambda ns: len(newest[ns].parents)):  # callers first
            if newest[ns].call:
                kept |= self._lasting(ns, keep, kept, heads)
            elif self._serves(newest[ns], kept):
                kept |= {link[:2] for link in self.spaces[ns][-keep:]}
        kept.update(place for head in heads for place in head.starts)
        return self.links.keys() - kept

    def _heads(self, roots: list[CheckpointRef]) -> Iterator[_Head]:
        """Oldest first. Read by the page, since each state builds on the one before."""
        for links in pages(roots, _PAGE):
            page = self.stored_page("", links[-1].id + " ", len(links))[::-1]
            if [stored.row.id for stored in page] != [link.id for link in links]:
                raise busy(self.thread_id)
            for row, body, chain, _ in page:
                starts = [(ns, id) for ns, id in body.get("starts", {}).values()]
                yield _Head(row.id, chain.document.get(GAPS, ()), starts)

    def _lasting(self, ns: str, keep: int, kept: set[Place], heads: Sequence[_Head]) -> set[Place]:
        """The calls of a stateful subgraph share `ns`, and each inherits from an earlier one."""
        ids = [link.id for link in self.spaces[ns]]
        found = {ids[-1], *(_inherited(ids, head.id, head.gaps) for head in heads)}
        calls: dict[str, list[str]] = {}
        for id in ids[bisect_left(ids, heads[0].id if heads else "") :]:
            if self._serves(lineage := self._lineage((ns, id)), kept):
                calls.setdefault(lineage.call, []).append(id)
        found.update(id for own in calls.values() for id in own[-keep:])
        return {(ns, id) for id in found if id}

    def _serves(self, lineage: Lineage, kept: set[Place]) -> bool:
        """Whether the steps that called a subgraph all survive, or have yet to be stored."""
        return all(
            (ns, id) in kept or (ns in self.spaces and id > self.spaces[ns][-1].id)
            for ns, id in lineage.parents.items()
        )

    def written_by(self, run_ids: set[str]) -> set[Place]:
        """The checkpoints whose metadata has one of these as its `run_id`."""
        found = set()
        for ns in self.spaces:
            before = None
            while rows := self._tables.newest(self.thread_id, ns, before, _PAGE):
                before = rows[-1].id
                found |= {row[:2] for row in rows if self._run_id(row) in run_ids}
        return found & self.links.keys()

    def _run_id(self, row: Row) -> str | None:
        body = self._body(row)
        with self.reading(row):
            given = (self.thawer.thaw(body.get("metadata")) or {}).get("run_id")
        return None if given is None else str(given)

    # Removing the rest

    def upkeeps(self, run: int, doomed: set[Place]) -> Iterator[Upkeep]:
        """Small changes that remove `doomed`. After each, every row that is left is readable."""
        yield from self.mends(run, doomed)
        # What builds on a row goes before it: subgraphs first, and then the newest first.
        order = sorted(doomed, key=lambda place: (len(place[0]), place), reverse=True)
        for some in pages(order, BATCH):
            yield Upkeep(self.thread_id, run, removed=some)

    def mends(self, run: int, doomed: set[Place]) -> Iterator[Upkeep]:
        """Changes that free the survivors from `doomed`."""
        for place, link in self.links.items():
            parent = (link.ns, link.parent or "")
            if place not in doomed:
                if parent in doomed or self._origin_of(link) in doomed:
                    stored = self._whole(place)
                    pair = (stored.row, self._snapshot(stored, parent in doomed))
                    yield Upkeep(self.thread_id, run, checkpoints=[pair])
            elif parent in self.links and parent not in doomed:
                tasks = self._results_of(parent)
                yield Upkeep(self.thread_id, run, tasks=[(None, task) for task in tasks])

    def _origin_of(self, link: CheckpointRef) -> Place | None:
        if not link.ns or link.base != link.id:
            return None
        origin = self.body_at(link[:2]).get("origin")
        return origin and (origin[0], origin[1])

    def _snapshot(self, stored: Stored, orphaned: bool) -> Row:
        row = stored.row._replace(base=stored.row.id)
        dropped = {"refers", "origin"}
        if orphaned:
            row, dropped = row._replace(parent=None), {*dropped, "results"}
        body = {key: tree for key, tree in stored.body.items() if key not in dropped}
        body |= {"state": [SET, stored.chain.document], "check": link_check(*row[1:5])}
        return row._replace(body=seal(body, self._log.serde))

    def _results_of(self, place: Place) -> list[TaskRow]:
        """A step's records as rows of their own, for when the row that holds them goes."""
        records = self._whole(place).records
        return [TaskRow(*place, key, seal(tree, self._log.serde)) for key, tree in records.items()]

    # Reading

    def body_at(self, place: Place) -> Body:
        row = self._row(*place)
        if row is None:
            raise busy(self.thread_id)
        return self._body(row)

    def _lineage(self, place: Place) -> Lineage:
        return Lineage(*self.body_at(place).get("lineage", ()))

    def _whole(self, place: Place) -> Stored:
        stored = self.stored(*place)
        if stored is None:
            raise busy(self.thread_id)
        return stored


def _inherited(ids: list[str], before: str, gaps: Sequence[Sequence[str]]) -> str:
    """The newest of `ids` that is older than `before`, and in no branch that time travel left."""
    at = bisect_left(ids, before)
    for after, until in reversed(gaps):
        if at and after < ids[at - 1] < until:
            at = bisect_left(ids, after)
    return ids[at - 1] if at else ""
