"""`spawn`: a task's inputs as threads of their own, and their outputs once all have ended."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import asdict
from functools import partial
from itertools import islice
from math import inf
from typing import Any, Literal, NamedTuple, cast

import msgspec

from perdure._api import calls
from perdure._api.graph import AnyGraph, Pregel
from perdure._api.threads import async_driver
from perdure._api.wrappers import unwrapped, wraps_a_graph
from perdure._drive import outside, questions, recovery
from perdure._drive.scope import current_scope
from perdure._io.driver import Driver
from perdure._io.sync import SYNC, drive
from perdure._model.budgets import SHARED
from perdure._model.constants import MISSING
from perdure._model.crossings import Crossing
from perdure._model.errors import ChildError, EffectChangedError, GraphInterrupt
from perdure._model.fingerprints import data_digest
from perdure._model.ids import effect_key_of
from perdure._model.numbers import whole_number
from perdure._model.ports import QueueWriter
from perdure._model.records import Question
from perdure._model.withheld import WITHHELD_CONTEXT
from perdure._storage.queue import turns
from perdure._storage.queue.spawns import PAGE, Child, Family, Spawn, child_id
from perdure._storage.rows import Json
from perdure._threads import run_requests
from perdure._threads.starting import queue_of, storable_config

OnError = Literal["raise", "collect"]

MAX_CHILDREN = 1_000_000  # of one call

_FAILED = ("error", "timeout", "interrupted")


def spawn(
    graph: Any,
    inputs: Iterable[Any],
    *,
    concurrency: int | None = None,
    on_error: OnError = "raise",
) -> list[Any]:
    """Run `graph` on each input, in a thread of its own on any worker, and return the outputs.

    The calling thread pauses until all have ended, and its node then runs again from its top. At
    most `concurrency` children are under way at once. A failed child raises `ChildError`, and a
    retry then runs only the failed ones; with `on_error="collect"` the error takes the place
    of its output.
    """
    return drive(_Spawning(graph, inputs, concurrency, on_error).perform(SYNC))


async def aspawn(
    graph: Any,
    inputs: Iterable[Any],
    *,
    concurrency: int | None = None,
    on_error: OnError = "raise",
) -> list[Any]:
    """Runs a child thread for each input, and returns their outputs. The async form of `spawn`."""
    return await _Spawning(graph, inputs, concurrency, on_error).perform(async_driver())


def as_child_of(saver: Any, store: Any, graph: AnyGraph) -> AnyGraph:
    return graph.copy({"checkpointer": saver, "store": graph.store if store is None else store})


class _Spawning:
    def __init__(self, graph: Any, inputs: Any, concurrency: int | None, on_error: str) -> None:
        scope = self._scope = current_scope("spawn()")
        self._graph, self._inputs = _checked_graph(graph), _checked_inputs(graph, inputs)
        most = MAX_CHILDREN if concurrency is None else whole_number("concurrency", concurrency)
        self._concurrency = min(most, len(self._inputs))
        self._raises = calls.one_of("on_error", on_error, ("raise", "collect")) == "raise"
        self._name, self._position = self._graph._plan.label, scope.count("questions")

    @property
    def _token(self) -> int:
        return cast(QueueWriter, self._journal.writer).run

    async def perform(self, io: Driver) -> list[Any]:
        make = partial(self._perform, io)
        if not outside.is_watched(self._scope):
            return await make()
        crossing = Crossing("children", self._name, outside.as_request(self._inputs))
        return await outside.cross(self._scope, io, crossing, make)  # type: ignore[no-any-return]

    async def _perform(self, io: Driver) -> list[Any]:
        root, setup = self._scope.run.root, self._scope.run.setup
        self._log = queue_of(root.setup.saver, "spawn()")
        assert root.journal is not None
        self._journal = root.journal
        if not self._inputs:
            return []
        known = self._log.child_graphs.get(self._name)
        if known is None or known._plan is not self._graph._plan:
            saver = self._scope.run.root.setup.saver
            self._log.child_graphs[self._name] = as_child_of(saver, setup.store, self._graph)
        await self._journal.persist(io)  # its id is made of a checkpoint's, which must last
        try:
            return await io.blocking(self._outputs)
        except GraphInterrupt:
            self._scope.note_raised()
            raise

    def _outputs(self) -> list[Any]:
        spawns, (question, spawn) = self._log.queue.spawns, self._found()
        spawn = self._within_budget(spawn)
        if spawn.halted:
            spawns.go_on(spawn, self._token, ["interrupted"] * (spawn.halted == "cancelled"))
        if spawn.made < spawn.total:
            self._make(spawn._replace(halted=None))
        elif not spawns.has_unfinished(spawn.spawn_id):
            outputs = self._collected(spawn)
            failed = [output for output in outputs if type(output) is _Failed]
            if not (failed and self._raises):
                return [one.error if type(one) is _Failed else one for one in outputs]
            if (retries := self._retries(spawn)) is None or not any(
                one.may_retry for one in failed
            ):
                failed[0].error.add_note(f"{len(failed):,} of {spawn.total:,} children failed.")
                raise failed[0].error
            spawns.go_on(spawn._replace(retries=retries), self._token, _FAILED)
        self._log.announce(None)
        raise GraphInterrupt((question.interrupt,))

    def _found(self) -> tuple[Question, Spawn]:
        """The call's question, and its spawn as that is stored or will be."""
        scope, thread_id = self._scope, self._journal.thread_id
        digest = data_digest((self._name, self._inputs))
        for position in (self._position, f"{self._position}/{digest}"):
            question = questions.pose(
                scope, lambda _: {"kind": "children"}, position=position, kind="children"
            )
            id = effect_key_of(thread_id, question.interrupt.id)
            new = Spawn(id, thread_id, digest, len(self._inputs), self._concurrency)
            if (spawn := self._log.queue.spawns.get(id) or new).digest == digest:
                return question, spawn
            if not (scope.root.task.record and scope.root.task.record.id_checkpoint):
                break  # unless the thread was edited, other inputs are a mistake
        raise EffectChangedError(
            f"Node {scope.top.node.name!r} ran again and called spawn() with another graph or "
            "other inputs than before, so the children's outputs would not fit them. Compute "
            "changing values, such as the time, a random id or the order of a set, in an @effect "
            "or an earlier node."
        )

    def _within_budget(self, spawn: Spawn) -> Spawn:
        """Count what the children have used, and pause if that leaves none for those that wait."""
        run = self._scope.run
        if run.options.budget is None:
            return spawn
        (meter := run.metered()).count_children(spawn.spawn_id, spawn.used)
        if spawn.made < spawn.total or spawn.halted:
            meter.admit(self._scope, is_step=True)
        limits = {
            name: max(left, 0) + getattr(spawn.used, name) for name, left in meter.left().items()
        }
        rest = {k: v for k, v in asdict(run.options.budget).items() if k not in SHARED and v != inf}
        return spawn._replace(budget=msgspec.json.encode(rest | limits).decode())

    def _retries(self, spawn: Spawn) -> int | None:
        """The spawn's new count of retries, if its task has failed since the children did."""
        record = self._scope.root.task.record
        if record is not None and record.error and not record.handled:
            return 0
        attempt = max(scope.attempt.number for scope in self._scope.and_callers())
        return spawn.retries + 1 if attempt > spawn.retries + 1 else None

    def _make(self, spawn: Spawn) -> None:
        log, user_id = self._log, self._scope.run.options.user_id
        classes = {**self._scope.run.plan.classes, **self._graph._plan.classes}
        common = self._inherited(classes) | {
            "caller": user_id,
            "budgeted": spawn.budget is not None,
            "record": self._scope.run.setup.records,
        }
        # All are packed first, so that a bad one is refused before any has begun.
        requests = [
            log.rows.pack_request({**common, "input": input}, classes, f"input {place} of spawn()")
            for place, input in enumerate(self._inputs)
        ]
        shown = log.rows.pack(run_requests.shown_of_started(True))
        family = Family(
            self._token, self._name, user_id, shown, turns.next_turn(log.queue, self._name, user_id)
        )
        while spawn.made < spawn.total:
            self._scope.run.check_cancelled()
            spawn = log.queue.spawns.add(spawn, family, requests[spawn.made : spawn.made + PAGE])
            log.announce(None)

    def _inherited(self, classes: Mapping[str, type]) -> Json:
        """The config and the context of the parent's call."""
        run = self._scope.run
        config = storable_config(self._log, recovery.config_for_another(run.root), classes)
        context = run.options.context
        if context is WITHHELD_CONTEXT or not self._log.rows.can_store(context, classes):
            return {"config": config, "context_withheld": True}
        return {"config": config, "context": context}

    def _collected(self, spawn: Spawn) -> list[Any]:
        outputs: list[Any] = [MISSING] * spawn.total
        for child in self._log.queue.spawns.children(spawn.spawn_id):
            outputs[child.place] = self._output(spawn, child)
        for place in (place for place, output in enumerate(outputs) if output is MISSING):
            error = ChildError(
                child_id(spawn.spawn_id, place), "Deleted", "Its thread was deleted."
            )
            outputs[place] = _Failed(error, may_retry=False)
        return outputs

    def _output(self, spawn: Spawn, child: Child) -> Any:
        rows, id = self._log.rows, child_id(spawn.spawn_id, child.place)
        if child.status == "success":
            return rows.unpack(child.output, self._graph._plan.classes)[0]
        record = rows.unpack(child.error) or {"error": "Cancelled", "message": "It was cancelled."}
        return _Failed(ChildError(id, record["error"], record["message"]))


class _Failed(NamedTuple):
    """As opposed to a child's output that is a `ChildError`."""

    error: ChildError
    may_retry: bool = True


def _checked_graph(given: Any) -> AnyGraph:
    if not isinstance(graph := unwrapped(given), Pregel):
        raise TypeError(
            f"spawn() takes a compiled graph, an entrypoint or an agent, not {given!r:.100}."
        )
    if not graph._plan.name:
        raise ValueError(
            "spawn() needs a graph with a name, by which workers know its threads. Give it one "
            "with compile(name=...), @entrypoint(name=...) or Agent(name=...)."
        )
    return graph


def _checked_inputs(graph: Any, given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        raise TypeError(f"spawn() takes a list with one input for each child, not {given!r:.100}.")
    if len(inputs := list(islice(given, MAX_CHILDREN + 1))) > MAX_CHILDREN:
        raise ValueError(f"spawn() takes at most {MAX_CHILDREN:,} inputs. Give each child several.")
    if (place := next((n for n, one in enumerate(inputs) if one is None), None)) is not None:
        raise ValueError(f"Input {place} of spawn() is None. For an empty state, give {{}}.")
    takes_prompts = wraps_a_graph(graph) and "prompt" in graph.graph._plan.input_keys
    return [{"prompt": one} if takes_prompts and isinstance(one, str) else one for one in inputs]
