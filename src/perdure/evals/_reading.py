"""Reads experiments from a database, without the code of their targets or evaluators."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from perdure._io.sync import SYNC, drive
from perdure._model.errors import UnknownThreadError, nearest
from perdure._model.ports import Storable
from perdure._storage.catalog import Catalog, ThreadEntry
from perdure._storage.log import NO_GRAPH, RowLog
from perdure._storage.queue.spawns import child_id
from perdure._storage.savers import Saver, connect
from perdure.evals._results import Experiment, Scoring, Summary, Trial, Verdict, figures

PREFIX = "experiment:"  # of its thread's id and its graph's name
TERMS = "experiment"  # the key of its thread's metadata that says what it was begun with


def list_experiments(db: Any) -> list[Summary]:
    """The experiments of a saver, a path or a URL, the newest first."""
    with opened(db) as saver:
        read = (_read(saver._log, entry) for entry in _entries(saver._log))
        return [Summary(**{n: getattr(one, n) for n in Summary.__match_args__}) for one in read]


def get_experiment(db: Any, name: str) -> Experiment:
    """An experiment as it stands, ended or not. An unknown name raises `UnknownThreadError`."""
    with opened(db) as saver:
        return experiment_in(saver._log, name, NO_GRAPH)


@contextmanager
def opened(db: Any, create: bool = False) -> Iterator[Saver]:
    """A saver that is given stays open."""
    if isinstance(db, str | os.PathLike):
        with connect(db, create=create) as saver:
            yield saver
    elif isinstance(db, Saver):
        yield db
    else:
        raise TypeError(f"db must be a path, a URL or one of Perdure's savers, not {db!r:.100}.")


def experiment_in(log: RowLog, name: str, graph: Storable) -> Experiment:
    """`graph` knows the classes of the outputs."""
    known = {entry.thread_id.removeprefix(PREFIX): entry for entry in _entries(log)}
    if name not in known:
        raise UnknownThreadError(f"There is no experiment {name!r}. {nearest(name, known)}")
    experiment = _read(log, known[name], graph)
    results = [
        replace(trial, outputs=_values(log, trial.thread_id, graph).get("outputs"))
        for trial in experiment.results
    ]
    return replace(experiment, results=results)


def _entries(log: RowLog) -> list[ThreadEntry]:
    if log.tables.database is None:
        return []
    clause = "WHERE thread_id > ? AND thread_id < ? ORDER BY created_at DESC"
    found = Catalog(log.rows).select(clause, PREFIX, PREFIX.replace(":", ";"))
    return [entry for entry in found if TERMS in entry.metadata and entry.owner is None]


def _values(log: RowLog, thread_id: str, graph: Storable) -> dict[str, Any]:
    saved = drive(log.reader(thread_id, graph).load(SYNC, ""))
    return saved.checkpoint.values if saved else {}


def _read(log: RowLog, entry: ThreadEntry, graph: Storable = NO_GRAPH) -> Experiment:
    """Without the trials' outputs."""
    terms, values = entry.metadata[TERMS], _values(log, entry.thread_id, graph)
    cases, repeats = values.get("cases", []), terms["repeats"]
    verdicts: dict[int, Verdict] = dict(enumerate(values.get("verdicts", ())))
    if cases and not verdicts:
        verdicts = dict(_so_far(log, entry.thread_id))
    scoring, trials = Scoring(terms["names"], [*verdicts.values()]), []
    for place, verdict in verdicts.items():
        number, repeat = divmod(place, repeats)
        shown = (cases[number]["inputs"], None, cases[number].get("outputs"))
        used = (verdict.get("tokens", 0), verdict.get("cost", 0.0), verdict.get("latency"))
        trials.append(
            Trial(number, repeat, verdict["thread_id"], *shown, *scoring.of(verdict), *used)
        )
    return Experiment(
        name=entry.thread_id.removeprefix(PREFIX),
        target=terms["label"],
        created_at=datetime.fromtimestamp(entry.created_at, UTC),
        thread_id=entry.thread_id,
        total=terms["total"],
        cases=cases,
        results=trials,
        **figures(trials),
    )


def _so_far(log: RowLog, thread_id: str) -> Iterator[tuple[int, Verdict]]:
    """Until the last has ended, the verdicts are in the queue."""
    spawns, sql = log.queue.spawns, "SELECT spawn_id FROM perdure_spawns WHERE thread_id = ?"
    for (spawn_id,) in log.rows.query(sql, thread_id):
        for child in spawns.children(spawn_id):
            if child.status == "success":
                yield child.place, log.rows.unpack(child.output)[0]
            elif child.error is not None:
                error = "{error}: {message}".format_map(log.rows.unpack(child.error))
                yield child.place, {"thread_id": child_id(spawn_id, child.place), "error": error}
