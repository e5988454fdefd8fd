"""Which of the new code's plans `perdure check` holds a thread to."""

from __future__ import annotations

from collections.abc import Sequence

from perdure._model.records import ThreadInfo
from perdure._plan.identity import owner_among
from perdure._plan.plan import Plan
from perdure._project.errors import UsageError
from perdure._project.graphs import Served
from perdure._storage.log import RowLog
from perdure._threads import diagnosis
from perdure.cli import graphs

_IDS = ("thread_id", "run_id")


class NeedsSecrets(Exception):
    """A factory failed, perhaps only for want of what the thread could not store."""


class Plans:
    def __init__(self, log: RowLog, served: Sequence[Served]) -> None:
        self._log = log
        self._factories = {one.id: one for one in served if one.factory}
        self._made: dict[str, Plan | UsageError] = {}  # a factory may be slow, and threads many
        self.unproven: dict[str, UsageError] = {}  # factories that failed, and that no thread names
        names = [one.id for one in served]
        labelled = [one.labelled for one in served if one.labelled and names.count(one.id) == 1]
        made = filter(None, map(self._as_scripts_make_it, self._factories.values()))
        self.own = [*made, *(graph._plan for graph in graphs.compiled(served))]
        self._plans = [*self.own, *(graph._plan for graph in labelled)]

    def of(self, info: ThreadInfo) -> Plan | None:
        """Raises `NeedsSecrets` or `UsageError` if the thread's factory fails."""
        if (served := self._factories.get(info.graph)) is None:
            alike = [plan for plan in self._plans if info.graph in (*plan.labels, *plan.shapes)]
            return owner_among(alike, info)
        self.unproven.pop(served.id, None)
        given, context = graphs.last_call(self._log, info.thread_id)
        key = repr((served.id, [item for item in given.items() if item[0] not in _IDS], context))
        if key not in self._made:
            try:
                given["thread_id"] = info.thread_id
                self._made[key] = graphs.made_for_reading(served, given, context)._plan
            except UsageError as error:
                self._made[key] = error
        if isinstance(made := self._made[key], Plan):
            return made
        row = self._log.tables.thread(info.thread_id)
        withheld = row and diagnosis.withheld(self._log, row)
        raise (NeedsSecrets if withheld else UsageError)(str(made))

    def _as_scripts_make_it(self, served: Served) -> Plan | None:
        """A script calls a factory by itself, so its threads go by the graph's own label."""
        try:
            return graphs.made_for_reading(served)._plan
        except UsageError as error:  # it may only need a config
            self.unproven[served.id] = error
            return None
