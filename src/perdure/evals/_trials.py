"""The graph of a trial: one node calls the target as a subgraph, and the next scores it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from time import monotonic
from typing import Any, cast

from perdure._api.builder import StateGraph
from perdure._api.functional import task
from perdure._api.graph import AnyGraph
from perdure._drive import effect_failures, task_config
from perdure._drive.scope import TaskScope, current_scope
from perdure._io.aio import ASYNC
from perdure._model.constants import CONF, CONFIG_KEY_RUNTIME, END, START
from perdure._model.errors import GraphInterrupt
from perdure._model.fingerprints import fingerprint
from perdure._model.records import failure_of
from perdure._storage.caches import InMemoryCache
from perdure._storage.log import RowLog
from perdure.evals import _answering, _targets, _usage
from perdure.evals._cases import Case
from perdure.evals._editions import Edition, edition_of, excuse_changes, without
from perdure.evals._evaluators import Evaluator, checked_evaluators
from perdure.evals._files import FileNotes
from perdure.evals._guard import Guard, Rules
from perdure.evals._reading import PREFIX
from perdure.evals._results import Verdict, ends_no_trial, error_text
from perdure.evals._store import TrialStore

Stubs = Mapping[str, Callable[..., Any]]

MAX_NAME = 128


class _State(Verdict, total=False):
    case: Any
    repeat: int
    outputs: Any
    traceback: str


def trial_graph(
    target: Any,
    evaluators: Iterable[Callable[..., Any]],
    *,
    name: str,
    allow: Iterable[str] = (),
    stubs: Stubs | None = None,
    ignore: Iterable[str] = (),
) -> AnyGraph:
    """What to give a worker so that it helps with the experiment that has these arguments."""
    return Design.of(target, evaluators, name, allow, stubs, ignore).compiled()


# With slots, a worker does not find the target in here, and so leaves its real threads alone.
@dataclass(frozen=True, slots=True)
class Design:
    """All that the trials of an experiment have in common."""

    name: str
    target: AnyGraph
    evaluators: list[Evaluator]
    rules: Rules
    parts: dict[str, Any]  # the user's code, by the argument that gave it
    editions: dict[str, Edition]  # of those
    ignored: frozenset[str]  # globals, variables and files that may differ
    files: FileNotes

    @classmethod
    def of(
        cls, target: Any, evaluators: Any, name: Any, allow: Any, stubs: Any, ignore: Any
    ) -> Design:
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME):
            raise ValueError(f"name must be text of 1 to {MAX_NAME} characters, not {name!r:.100}.")
        graph, judges = _targets.graph_of(target), checked_evaluators(evaluators)
        rules, functions = Rules.of(allow, stubs), [one.function for one in judges]
        parts = {"target": graph, "evaluators": functions, "stubs": rules.stubs}
        editions = {term: edition_of(part) for term, part in parts.items()}
        ignored = frozenset([ignore] if isinstance(ignore, str) else map(str, ignore))
        return cls(name, graph, judges, rules, parts, editions, ignored, FileNotes(PREFIX + name))

    def terms(self) -> dict[str, Any]:
        """What must be the same for every trial, whichever process runs it."""
        heeded = {term: without(one, self.ignored) for term, one in self.editions.items()}
        return {**heeded, "allow": sorted(self.rules.allow)}

    def label(self) -> str:
        """The name of its trials' graph."""
        return f"trial:{self.name}:{fingerprint(self.terms())[:8]}"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """A count or a cache that the trials change meanwhile makes no new edition."""
        try:
            yield
        finally:
            for term, part in self.parts.items():
                excuse_changes(part, self.editions[term])

    def compiled(self, label: str | None = None) -> AnyGraph:
        builder = StateGraph(_State, output_schema=Verdict)
        builder.add_node("target", self._run_target).add_node("score", self._score)
        builder.add_edge(START, "target").add_conditional_edges("target", _onward, ["score", END])
        graph: AnyGraph = builder.compile(name=label or self.label())
        graph._plan.classes = {**self.target._plan.classes, **graph._plan.classes}
        return graph

    async def _run_target(self, state: _State) -> dict[str, Any]:
        scope = current_scope("A trial")
        log, thread_id = cast(RowLog, scope.run.setup.log), scope.run.config[CONF]["thread_id"]
        store = await ASYNC.blocking(TrialStore, log, thread_id, scope.run.plan, self.target.store)
        goes_on, calls = scope.repeats, []
        if goes_on:
            calls = await ASYNC.blocking(_usage.stored_calls, log, thread_id, scope.ns)
        began, update = monotonic(), dict[str, Any](thread_id=thread_id, error=None)
        try:
            async with self.files.taken(scope):
                with Guard(self.rules, scope, store, self.files).in_force():
                    update["outputs"] = await self._call(scope, state["case"], store)
        except BaseException as error:
            if ends_no_trial(error):
                raise
            update |= {"error": error_text(error), "traceback": failure_of(error).traceback}
            scope.restart()  # or a pause that the target ended in would count as swallowed
        update["latency"] = None if goes_on else monotonic() - began
        calls += scope.usage.calls if scope.usage else ()
        return update | _usage.totals(calls)

    async def _call(self, scope: TaskScope, case: Case, store: TrialStore) -> Any:
        """After each answer the target goes on from its checkpoint, as it does under a retry."""
        graph = self.target.copy({"checkpointer": None, "cache": InMemoryCache()})
        while True:
            runtime = task_config.runtime_of(scope).override(store=store)
            try:
                return await graph.ainvoke(
                    _targets.input_for(graph, deepcopy(case["inputs"])),
                    {CONF: {CONFIG_KEY_RUNTIME: runtime}},
                    context=deepcopy(case.get("context")),
                    user_id=case.get("user_id"),
                )
            except GraphInterrupt as pause:
                if not _answering.answer(scope, pause.args[0], case.get("answers", ())):
                    raise
            effect_failures.settle(scope, None)
            scope.restart()

    async def _score(self, state: _State) -> dict[str, Any]:
        """Each evaluator is a task, so that a crash does not pay for a judge twice."""
        given = (state["case"]["inputs"], state["outputs"], state["case"].get("outputs"))
        marking = (task(name=one.name)(one.marks)(*given) for one in self.evaluators)
        async with self.files.taken(current_scope("A trial")):
            return {"marks": await asyncio.gather(*marking)}


def _onward(state: _State) -> str:
    return END if state["error"] else "score"
