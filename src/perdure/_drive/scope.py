"""A task while it runs: who it is, what it has asked and called, and what it is handed."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from msgspec import Struct, field
from msgspec.structs import replace

from perdure._core import state
from perdure._core.outcome import OpenQuestions
from perdure._core.step import Step, Task
from perdure._drive import bridge, task_config
from perdure._io import forks
from perdure._io.driver import Driver, Group
from perdure._model import constants as names
from perdure._model import namespaces
from perdure._model.control import Interrupt
from perdure._model.errors import NodeError
from perdure._model.ids import effect_key_of, task_id
from perdure._model.managed import Progress
from perdure._model.records import NOTHING, Counters, Question, Target, TaskRecord, TaskUsage, Write
from perdure._model.snapshots import Config
from perdure._model.structs import Working
from perdure._plan.actions import Action
from perdure._plan.plan import Node, View

if TYPE_CHECKING:
    from perdure._drive.run import Run

CURRENT: ContextVar[TaskScope | None] = ContextVar("perdure_scope", default=None)
_counting = threading.RLock()
forks.register(sys.modules[__name__], "_counting")


class Role(Struct, frozen=True):
    """What sets a tool call, an effect or an error handler apart from an ordinary task."""

    slot: tuple[int, ...] = ()  # for a child in its parent's namespace: its place among the calls
    config: Config | None = None  # for such a child or an effect: the config of its call
    shares_commit: bool = False  # a child whose record can wait for the checkpoint that follows it
    effect_id: str = ""  # for an effect: the id that it had when it was first begun
    stand_in_for: TaskScope | None = None  # for an error handler: the task that failed
    error: NodeError | None = None  # and why
    tool: str | None = None  # for a tool call: the tool's name


class Attempt(Working):
    """What has happened since the task's code last began from its top."""

    number: int = 1
    first_began: float | None = None
    counters: Counters = Counters()
    writes: Sequence[Write] = ()  # sent through the config, ahead of the return value
    groups: Mapping[Driver, Group] = NOTHING  # where its children run
    pauses: Sequence[Sequence[Interrupt[Any]]] = ()  # what its paused children asked
    paused: bool = False  # a pause has been raised into its code
    fatal: Exception | None = None  # fails the attempt, even if its code catches it
    unsettled: bool = False  # any of the last four needs a look when its code ends
    answered: Question | None = None  # the last question that it got an answer to
    told_results: Sequence[Question] = ()  # those by which a person gave an effect's result
    outcome: tuple[Any, Sequence[Target]] = (None, ())  # what the node returned, and its goto
    ends_with_next_call: bool = False  # after which it neither waits nor runs a user's code
    relays: bool = False  # its outcome is a Command that a subgraph sent up
    on_thread: Callable[[], None] | None = None  # called once its sync code has got a thread
    made: dict[str, Any] | None = None  # see `per_attempt`


class Pulse(NamedTuple):
    """How a task under a timeout shows that it is alive."""

    beat: Callable[[], None]
    on_progress: bool  # whether tokens and writes count as beats


class TaskScope(Working):
    run: Run
    step: Step
    task: Task
    node: Node
    io: Driver
    key: str
    parent: TaskScope | None = None  # the calling task, if this is a child of it
    role: Role = Role()
    attempt: Attempt = field(default_factory=Attempt)
    usage: TaskUsage | None = None  # of all its attempts

    # Who watches it.
    span: bridge.Span | None = None
    pulse: Pulse | None = None
    model_watcher: Any = None

    # Made on demand.
    _id: str = ""
    _ns: str = ""
    _config: dict[str, Any] | None = None
    _finished: dict[str, TaskRecord] | None = None
    _questions: OpenQuestions | None = None

    def restart(self) -> None:
        """Begin the next attempt, whose calls match the records of this one by position."""
        last = self.attempt
        self.attempt = Attempt(last.number + 1, last.first_began, answered=last.answered)
        self._config = None

    def end(self, is_last: bool = False) -> None:
        """Drop what points back at it, so that its run is freed without the cycle collector.

        Its records of effects stay while a thread that it has left behind could add to its step.
        """
        self._config = self.model_watcher = None
        if is_last:
            self.attempt.made = None

    def per_attempt(self, name: str, make: Callable[[TaskScope, str], Any]) -> Any:
        """An object that is made once in each attempt, such as a count of an effect's calls."""
        with _counting:
            known = self.attempt.made = self.attempt.made or {}
            return known.get(name) or known.setdefault(name, make(self, name))

    def count(self, kind: str, by: int = 1) -> int:
        with _counting:
            position: int = getattr(self.attempt.counters, kind)
            self.attempt.counters = self.attempt.counters._replace(**{kind: position + by})
        return position

    def tally(self) -> TaskUsage:
        """Its effort in all its attempts so far, to add to."""
        with _counting:
            self.usage = self.usage or TaskUsage([], [])
            return self.usage

    def pass_usage_up(self) -> None:
        """For a child that did not finish, and so has no record to keep its effort in."""
        if self.usage and self.parent is not None:
            self.parent.tally().retries.extend(self.usage.retries)
            self.parent.tally().calls.extend(self.usage.calls)

    def group(self, io: Driver) -> Group:
        with _counting:
            self.attempt.unsettled = True
            if io not in self.attempt.groups:
                self.attempt.groups = {
                    **self.attempt.groups,
                    io: io.group(self.run.config.get("max_concurrency")),
                }
            return self.attempt.groups[io]

    def note_raised(self) -> None:
        """A pause is about to be raised into the task's code, which must let it through."""
        self.attempt.paused = self.attempt.unsettled = True

    def note_pause(self, asked: Sequence[Interrupt[Any]]) -> None:
        """A child has paused, so this task pauses too, whatever its code does about it."""
        with _counting:
            self.attempt.pauses, self.attempt.unsettled = [*self.attempt.pauses, asked], True

    def fail_with(self, error: Exception) -> NoReturn:
        self.attempt.fatal, self.attempt.unsettled = error, True
        raise error

    @property
    def may_retry(self) -> bool:
        """Whether a retry policy can make this task's code run again in this process."""
        return any(scope.node.retry for scope in self.and_callers())

    def for_retries(self, record: TaskRecord) -> TaskRecord:
        """A child's record, with values that no other attempt of this task has seen."""
        if record.writes and self.may_retry:
            return replace(record, writes=state.detached(record.writes))
        return record

    @property
    def finished_children(self) -> dict[str, TaskRecord]:
        """By key, at any depth: what the next attempt must not run again."""
        top = self.top
        with _counting:
            if top._finished is None:
                top._finished = {}
            return top._finished

    # Identity

    @property
    def id(self) -> str:
        self._id = self._id or task_id(self.run.id_of(self.step.checkpoint), self.key)
        return self._id

    @property
    def original_id(self) -> str:
        """`id`, as it was before any edit that the task's effects and waits have outlasted."""
        return self.original_id_of(self.key)

    def original_id_of(self, key: str) -> str:
        record = self.top.task.record
        return task_id(
            (record and record.id_checkpoint) or self.run.id_of(self.step.checkpoint), key
        )

    @property
    def effect_key(self) -> str:
        """A copy of a thread has the same ids, and must not have the same keys."""
        thread_id = str(self.run.config[names.CONF].get("thread_id"))
        return effect_key_of(thread_id, self.role.effect_id or self.id)

    @property
    def ns(self) -> str:
        if self.parent is not None and self.role.slot:
            return self.parent.ns
        if not self._ns:
            outer = self.parent.ns if self.parent else self.run.ns
            name, former = self.node.name, self.step.checkpoint.former
            name = former.get(name, name) if former and self.parent is None else name
            self._ns = namespaces.join(outer, f"{name}:{self.id}")
        return self._ns

    @property
    def address(self) -> str:
        return f"{self.run.lineage.address}/{self.key}"

    @property
    def top(self) -> TaskScope:
        """The task of this graph's step that this one is, or runs under."""
        return self.parent.top if self.parent else self.role.stand_in_for or self

    @property
    def root(self) -> TaskScope:
        """The same, in the outermost graph."""
        scope = self
        while scope.run.caller is not None:
            scope = scope.run.caller
        return scope.top

    @property
    def questions(self) -> OpenQuestions:
        root = self.root
        with _counting:
            root._questions = root._questions or OpenQuestions(threading.Lock())
            return root._questions

    @property
    def repeats(self) -> bool:
        """Whether an earlier attempt or run may have left records of this task's calls."""
        if self.attempt.number > 1 or self.step.records is not None:
            return True
        return self.parent is not None and self.parent.repeats

    @property
    def step_is_over(self) -> bool:
        return self.run.step.tasks is not self.step.tasks  # which each view of a step shares

    @property
    def in_tool_call(self) -> bool:
        return any(scope.role.slot for scope in self.and_callers())

    def and_callers(self) -> Iterator[TaskScope]:
        """This task, and then each that it runs under, through subgraphs too."""
        scope: TaskScope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent or scope.run.caller

    def within(self, other: TaskScope) -> bool:
        return self is other or other in self.and_callers()

    # Calling users' code

    def completed(self, view: View, shown: Any) -> Any:
        return state.completed(
            view, shown, Progress(self.step.checkpoint.step + 1, self.run.state.stop)
        )

    def context(self) -> Context:
        """For one call, so that what it sets does not leak."""
        context = copy_context()
        context.run(CURRENT.set, self)
        if bridge.installed is not None:
            context.run(bridge.installed.config.set, task_config.LazyConfig(self))
        return context

    def call(
        self,
        action: Action,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] = NOTHING,
        on_thread: Callable[[], None] | None = None,
    ) -> Awaitable[Any]:
        context = self.context()
        if self.span is not None:
            action = self.span.prepare(action, context)
        if action.wants:
            kwargs = {**task_config.injected(self, action, len(args)), **kwargs}
        return self.io.call(action, context, args, kwargs, on_thread)

    def metadata(self) -> dict[str, Any]:
        return task_config.metadata_of(self)

    def config(self) -> dict[str, Any]:
        self._config = self._config or task_config.config_of(self)
        return self._config

    def watch(self, heartbeat: Callable[[], None], automatic: bool) -> None:
        self.pulse, self._config = Pulse(heartbeat, automatic), None

    def progress(self) -> None:
        """Note a sign of life, for the idle timeouts of this task and all that called it."""
        scope: TaskScope | None = self
        while scope is not None:
            if scope.pulse and scope.pulse.on_progress:
                scope.pulse.beat()
            scope = scope.parent or scope.run.caller

    def write(self, chunk: Any, mode: str = "custom") -> None:
        """The stream writer that nodes get."""
        self.progress()
        if self.run.fanout is not None:
            self.run.emit(mode, chunk)
            self.run.fanout.throttle()

    def trace(self, span: bridge.Span | None) -> None:
        self.span, self._config = span, None

    # The task's write buffer

    def send(self, writes: Iterable[Write]) -> None:
        self.progress()
        known = [write for write in writes if write[0] in self.run.plan.writable]
        with _counting:
            self.attempt.writes = [*self.attempt.writes, *known]

    def read(self, select: str | Sequence[str], fresh: bool = False) -> Any:
        """One key, or a dict of several. With `fresh`, after the writes that it has sent."""
        plan, values = self.run.plan, self.step.values
        if fresh:
            values = state.preview(plan, values, self._sent())
        keys = (select,) if isinstance(select, str) else tuple(select)
        managed = tuple(pair for pair in self.top.node.view.managed if pair[0] in keys)
        view = View(keys, managed=managed)
        found = self.completed(view, state.read(plan, view, values))
        return found.get(select) if isinstance(select, str) else found

    def _sent(self) -> list[Write]:
        return [*(self.parent._sent() if self.parent else ()), *self.attempt.writes]

    def __deepcopy__(self, memo: dict[int, Any]) -> TaskScope:
        return self  # users copy configs


def ambient_config() -> dict[str, Any] | None:
    """The config of the innermost task or Runnable that this code runs in."""
    if bridge.installed is not None and (config := bridge.installed.config.get()) is not None:
        return config.scope.config() if type(config) is task_config.LazyConfig else config
    if (scope := CURRENT.get()) is not None:
        return scope.config()
    # A Runnable may ask before any graph has run, and so before the bridge is loaded.
    runnables = sys.modules.get("langchain_core.runnables.config")
    variable = getattr(runnables, "var_child_runnable_config", None)
    return variable.get() if variable else None


def scope_of(config: Config | None) -> TaskScope | None:
    """The task that a call with this config belongs to. A config can cross threads."""
    named: TaskScope | None = ((config or {}).get(names.CONF) or {}).get(names.CONFIG_KEY_SCOPE)
    current = CURRENT.get()
    if named is None or (current is not None and current.within(named)):
        return current if named or config is None else None
    return named


def running_scope() -> TaskScope | None:
    scope = CURRENT.get()
    return scope_of(bridge.installed.config.get()) if scope is None and bridge.installed else scope


def current_scope(function: str) -> TaskScope:
    scope = running_scope()
    if scope is None:
        raise RuntimeError(
            f"Called {function} outside of a runnable context. Call it from a node, tool or task; "
            "a thread that you start yourself needs contextvars.copy_context()."
        )
    return scope
