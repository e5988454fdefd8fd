"""`evaluate`: an experiment is a thread that spawns its trials, and a worker that runs them."""

from __future__ import annotations

import asyncio
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypedDict

from perdure._api.builder import StateGraph
from perdure._api.graph import AnyGraph
from perdure._drive.scope import running_scope
from perdure._io import background
from perdure._io.aio import ASYNC
from perdure._model.constants import CONF, START
from perdure._model.errors import ChildError, PerdureError, RunFailedError
from perdure._model.ids import digest
from perdure._model.numbers import whole_number
from perdure._storage import contexts
from perdure._storage.catalog import ThreadEntry
from perdure._storage.codec.freeze import Freezer
from perdure._storage.keys import VARIABLE
from perdure._storage.log import RowLog
from perdure._storage.savers import Saver
from perdure._threads import spawning
from perdure._threads.service import Threads
from perdure.evals import _files, _reading, _targets
from perdure.evals._case_files import read_cases
from perdure.evals._cases import Case, CaseError, checked_case, digest_of
from perdure.evals._editions import ITSELF, without
from perdure.evals._reading import PREFIX, TERMS
from perdure.evals._results import Experiment
from perdure.evals._trials import Design, Stubs
from perdure.worker import Worker
from perdure.worker.embedded import EmbeddedScheduler
from perdure.worker.runner import Runner

Cases = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
OnProgress = Callable[[int, int], object]

_POLL = 0.05  # seconds
_HEAD_START = 0.6  # seconds, in which a worker looks for work twice
_FIXED = ("target", "cases", "evaluators", "repeats", "allow", "stubs")


class ExperimentChangedError(PerdureError, ValueError):
    """An experiment of this name was begun with another target, cases, evaluators or settings."""


class _State(TypedDict, total=False):
    cases: list[Any]
    repeats: int
    concurrency: int
    verdicts: list[Any]


def evaluate(
    target: Any,
    cases: Cases,
    evaluators: Iterable[Callable[..., Any]],
    *,
    name: str,
    db: Any = None,
    repeats: int = 1,
    concurrency: int = 8,
    allow: Iterable[str] = (),
    stubs: Stubs | None = None,
    ignore: Iterable[str] = (),
    on_progress: OnProgress | None = None,
) -> Experiment:
    """Run `target` on each case, `repeats` times, and score its outputs.

    `cases` is a list or a file's path. An evaluator is a function of any of `inputs`, `outputs`
    and `reference_outputs`. A trial that fails scores 0. With a `db`, the same `name` goes on
    where it stopped, or raises `ExperimentChangedError` if the target or the rest has changed.
    `ignore` names the globals, variables and files that may differ. Without a `db`, nothing is
    kept.

    Model calls and ordinary tools run. An effect or a destructive tool fails its trial, unless
    `allow` names it or `stubs` has a function in its place. `on_progress` is told how many trials
    have ended, and of how many.
    """
    design = Design.of(target, evaluators, name, allow, stubs, ignore)
    launch, drained = _Launch(design, cases, repeats, concurrency), threading.Event()

    async def work() -> Experiment:
        try:
            return await launch.perform(db, on_progress)
        finally:
            drained.set()

    future = asyncio.run_coroutine_threadsafe(work(), _loop(os.getpid()))
    try:
        return future.result()
    finally:
        # After Ctrl-C. What the caller closes next must not fail the trials that still run.
        future.cancel()
        drained.wait()


async def aevaluate(
    target: Any,
    cases: Cases,
    evaluators: Iterable[Callable[..., Any]],
    *,
    name: str,
    db: Any = None,
    repeats: int = 1,
    concurrency: int = 8,
    allow: Iterable[str] = (),
    stubs: Stubs | None = None,
    ignore: Iterable[str] = (),
    on_progress: OnProgress | None = None,
) -> Experiment:
    """Runs `target` on each case, and scores its outputs.

    This is `evaluate`, with async targets and evaluators on the caller's event loop.
    """
    design = Design.of(target, evaluators, name, allow, stubs, ignore)
    return await _Launch(design, cases, repeats, concurrency).perform(db, on_progress)


@cache
def _loop(_process: int) -> asyncio.AbstractEventLoop:
    """Sync nodes run on its default executor, whose usual size would hold trials back."""
    loop = background.background_loop("evals")
    loop.set_default_executor(ThreadPoolExecutor(1024, thread_name_prefix="perdure-trial"))
    return loop


class _AfterWorkers(EmbeddedScheduler):
    """At first it runs one trial at a time, which leaves the others to any workers.

    Whoever ends a trial hears first of the next, so a worker must get its share at the start.
    """

    async def serve(self, runner: Runner, stop: asyncio.Event) -> None:
        room, self._concurrency = self._concurrency, 1
        asyncio.get_running_loop().call_later(_HEAD_START, setattr, self, "_concurrency", room)
        await super().serve(runner, stop)


class _Launch:
    """One call of `evaluate`, with its arguments checked."""

    def __init__(self, design: Design, cases: Cases, repeats: int, concurrency: int) -> None:
        if running_scope() is not None:
            raise RuntimeError("An experiment is a run of its own. Call it from outside any graph.")
        whole_number("repeats", repeats)
        whole_number("concurrency", concurrency)
        self._design, self._thread_id = design, PREFIX + design.name
        listed = _checked_cases(cases, design)
        self._input = _State(cases=listed, repeats=repeats, concurrency=concurrency)
        self._total = len(listed) * repeats
        if self._total > spawning.MAX_CHILDREN:
            raise ValueError(f"An experiment has at most {spawning.MAX_CHILDREN:,} trials.")

    async def perform(self, db: Any, on_progress: OnProgress | None) -> Experiment:
        where = ":memory:" if db is None else db
        with _reading.opened(where, create=True) as saver, self._design.in_use():
            entry = await ASYNC.blocking(self._claim_name, saver._log)
            trials = self._design.compiled(entry.metadata[TERMS].get("trials"))
            parent = _parent_of(trials, self._thread_id, saver)
            await ASYNC.blocking(self._begin, parent, saver, entry)
            kind = EmbeddedScheduler if db is None else _AfterWorkers
            scheduler = kind(self._input["concurrency"] + 1, _POLL)
            async with Worker(parent, trials, scheduler=scheduler):
                await self._until_done(Threads(saver), on_progress)
            name = self._design.name
            await ASYNC.blocking(self._check_files, saver._log, False)
            return await ASYNC.blocking(_reading.experiment_in, saver._log, name, trials._plan)

    def _begin(self, parent: AnyGraph, saver: Saver, entry: ThreadEntry) -> None:
        log = saver._log
        if entry.status == "new":
            parent.start(self._input, {CONF: {"thread_id": self._thread_id}}, key="start")
        elif (thread := log.thread(self._thread_id)) and thread.status == "done":
            warnings.warn(
                f"Experiment {self._design.name!r} has ended before, so nothing is run and its "
                "scores are the stored ones. To measure again, use a new name.",
                stacklevel=1,
            )
        Threads(saver).retry(self._thread_id)  # if it was cancelled

    def _claim_name(self, log: RowLog) -> ThreadEntry:
        design, plan = self._design, self._design.target._plan
        _check_storable(self._input["cases"], log, plan.classes)  # before the name is taken
        own_name = plan.entry if plan.is_entrypoint else design.target.name
        terms = design.terms() | {
            "cases": digest(repr([*map(digest_of, self._input["cases"])])),
            "repeats": self._input["repeats"],
            "total": self._total,
            "trials": design.label(),
            "names": [one.name for one in design.evaluators],
            "label": plan.target or plan.name or own_name,
        }
        log.queue.catalog.create(ThreadEntry(self._thread_id, None, {TERMS: terms}))
        entry = log.queue.catalog.get(self._thread_id)
        assert entry is not None
        first = dict(entry.metadata.get(TERMS, {}))
        first |= {term: without(first.get(term, {}), design.ignored) for term in design.editions}
        if changed := [term for term in _FIXED if first.get(term) != terms[term]]:
            told = (_change_in(term, first.get(term), terms[term]) for term in changed)
            raise self._changed(" and ".join(told))
        self._check_files(log, until_now=True)
        return entry

    def _check_files(self, log: RowLog, until_now: bool) -> None:
        entry = log.queue.catalog.get(self._thread_id)
        if entry and (paths := _files.changed(entry.metadata, self._design.ignored, until_now)):
            raise self._changed(f"files (see {', '.join(paths[:5])})")

    def _changed(self, what: str) -> ExperimentChangedError:
        excuse = " If what it names has no bearing on the scores, list that in `ignore` to go on."
        return ExperimentChangedError(
            f"Since experiment {self._design.name!r} was begun, there is a change in its {what}, "
            "so its scores would not be this one's. Give this one another name, or delete the "
            f"thread {self._thread_id!r} to start over.{excuse if '(see ' in what else ''}"
        )

    async def _until_done(self, threads: Threads, on_progress: OnProgress | None) -> None:
        told = None
        while True:
            is_done = await ASYNC.blocking(self._is_done, threads._log)
            if on_progress is not None:
                done, failed, _ = await threads.achildren(self._thread_id)
                if told != (told := self._total if is_done else done + failed):
                    on_progress(told, self._total)
            if is_done:
                return
            await asyncio.sleep(_POLL)

    def _is_done(self, log: RowLog) -> bool:
        info = log.thread(self._thread_id)
        if info is not None:
            is_due = info.queued_for is not None or info.wake_at is not None
            if is_due or info.status in ("running", "crashed", "done"):
                return info.status == "done" and not is_due
            if info.error is not None:
                raise RunFailedError(self._thread_id, info.error.type, info.error.summary)
        raise RunFailedError(self._thread_id, "Cancelled", "The experiment was cancelled.")


def _change_in(term: str, old: Any, new: Any) -> str:
    """Of an edition, it names the globals that differ."""
    if not isinstance(old, dict):
        return term
    # Other code reads other globals, and then only those that both have say anything.
    known = old.keys() | new.keys() if old.get(ITSELF) == new[ITSELF] else old.keys() & new.keys()
    names = sorted(name for name in known - {ITSELF} if old.get(name) != new.get(name))
    return f"{term} (see {', '.join(names[:5])})" if names else term


def _checked_cases(given: Cases, design: Design) -> list[Case]:
    if isinstance(given, str | os.PathLike):
        cases = read_cases(given)
    elif isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"cases must be a list of cases or a file's path, not {given!r:.100}.")
    else:
        cases = [checked_case(case, f"Case {number}") for number, case in enumerate(given)]
    if not cases:
        raise CaseError("There are no cases. Give at least one.")
    for number, case in enumerate(cases):
        _targets.check_fits(design.target, case["inputs"], f"Case {number}")
    needy = [one.name for one in design.evaluators if one.needs_reference]
    if needy and not any("outputs" in case for case in cases):
        raise CaseError(
            f'Evaluator {needy[0]!r} takes reference_outputs, and no case has "outputs". The '
            f"first has the keys {[*cases[0]]!r:.200}."
        )
    return cases


def _check_storable(cases: list[Case], log: RowLog, classes: Mapping[str, type]) -> None:
    """Cases are stored whole, so a context with a secret cannot be withheld as a run's is."""
    log.rows.pack_value(cases, classes, "the cases")
    if not log.keeps_in_clear:
        return
    freezer = Freezer(classes, log.serde)
    for number, case in enumerate(cases):
        if contexts.holds_secret(freezer.freeze(case.get("context"))):
            raise CaseError(
                f"The context of case {number} holds a secret, which would be stored in clear. "
                f"Have the target read it from the environment, or set {VARIABLE}."
            )


def _parent_of(trials: AnyGraph, name: str, saver: Saver) -> AnyGraph:
    def run_trials(state: _State) -> _State:
        repeats = range(state["repeats"])
        inputs = [{"case": case, "repeat": n} for case in state["cases"] for n in repeats]
        ended = spawning.spawn(trials, inputs, concurrency=state["concurrency"], on_error="collect")
        return {"verdicts": [_failed(one) if isinstance(one, ChildError) else one for one in ended]}

    builder = StateGraph(_State).add_node(run_trials).add_edge(START, "run_trials")
    graph: AnyGraph = builder.compile(saver, name=name)
    graph._plan.classes = {**trials._plan.classes, **graph._plan.classes}
    return graph


def _failed(error: ChildError) -> dict[str, Any]:
    """A trial that was cancelled, or that killed its workers."""
    return {"thread_id": error.thread_id, "error": f"{error.type}: {error.message}"}
