"""A task while it runs: who it is, what it has asked and called, and what it is handed."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from perdure._core import state
from perdure._core.step import Step, Task
from perdure._drive import bridge, forks, namespaces
from perdure._drive.config import traced_metadata
from perdure._drive.driver import Driver, Group, now
from perdure._model import constants as names
from perdure._model.control import Interrupt
from perdure._model.errors import NodeError
from perdure._model.ids import effect_key_of, task_id
from perdure._model.managed import Progress
from perdure._model.records import NOTHING, Counters, Effort, Question, Target, TaskRecord, Write
from perdure._model.runtime import ExecutionInfo, Runtime, ServerInfo, discard
from perdure._model.snapshots import Config
from perdure._model.structs import Working
from perdure._model.withheld import runtime_class
from perdure._plan.actions import Action
from perdure._plan.plan import Node, View

if TYPE_CHECKING:
    from perdure._drive.run import Run

CURRENT: ContextVar[Scope | None] = ContextVar("perdure_scope", default=None)
_counting = threading.RLock()
forks.register(sys.modules[__name__], "_counting")


class Ledger:
    """What has happened to the questions under one task of the root graph."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.asked: dict[str, Question] = {}
        self.reopened: dict[str, Question] = {}  # answered, but the task then failed
        self.refused: set[str] = set()  # answered, but not as the schema demands
        self.stops: list[str] = []


class Scope(Working):
    run: Run
    step: Step
    task: Task
    node: Node
    io: Driver
    key: str
    parent: Scope | None = None  # the calling task, if this is a child of it
    slot: tuple[int, ...] = ()  # for a child in its parent's namespace: its place among the calls
    base: Config | None = None  # for such a child or an effect: the config of its call
    stand_in_for: Scope | None = None  # for an error handler: the task that failed
    error: NodeError | None = None  # for an error handler
    effect_id: str = ""  # for an effect: the id that it had when it was first begun
    shares_commit: bool = False  # a child whose record can wait for the checkpoint that follows it

    # What has happened in this attempt.
    attempt: int = 1
    began: float | None = None
    counters: Counters = Counters()
    writes: Sequence[Write] = ()  # sent through the config, ahead of the return value
    groups: Mapping[Driver, Group] = NOTHING  # where its children run
    pauses: Sequence[Sequence[Interrupt[Any]]] = ()  # what its paused children asked
    paused: bool = False  # a pause has been raised into its code
    unsettled: bool = False  # it has children, or a pause has been raised into its code
    answered: Question | None = None  # the last question that it got an answer to
    told_results: Sequence[Question] = ()  # those by which a person gave an effect's result
    fatal: Exception | None = None  # fails the attempt, even if its code catches it
    outcome: tuple[Any, Sequence[Target]] = (None, ())  # what the node returned, and its goto
    relays: bool = False  # its outcome is a Command that a subgraph sent up
    effort: Effort | None = None

    # Who watches it.
    span: bridge.Span | None = None
    heartbeat: Callable[[], None] | None = None  # set while a timeout watches it
    beats_on_progress: bool = False
    model_watcher: Any = None

    # Made on demand.
    _id: str = ""
    _ns: str = ""
    _config: dict[str, Any] | None = None
    _books: dict[str, Any] | None = None
    _finished: dict[str, TaskRecord] | None = None
    _ledger: Ledger | None = None

    def restart(self) -> None:
        """Begin the next attempt, whose calls match the records of this one by position."""
        self.attempt += 1
        self.counters, self.writes, self.groups, self.pauses = Counters(), (), NOTHING, ()
        self.paused, self.fatal, self._config, self._books = False, None, None, None

    def book(self, name: str, make: Callable[[Scope, str], Any]) -> Any:
        """This attempt's account of its calls of one effect."""
        with _counting:
            books = self._books = self._books or {}
            return books.get(name) or books.setdefault(name, make(self, name))

    def count(self, kind: str, by: int = 1) -> int:
        with _counting:
            position: int = getattr(self.counters, kind)
            self.counters = self.counters._replace(**{kind: position + by})
        return position

    def tally(self) -> Effort:
        """Its effort in all its attempts so far, to add to."""
        with _counting:
            self.effort = self.effort or Effort([], [])
            return self.effort

    def group(self, io: Driver) -> Group:
        with _counting:
            self.unsettled = True
            if io not in self.groups:
                self.groups = {**self.groups, io: io.group(self.run.config.get("max_concurrency"))}
            return self.groups[io]

    def note_raised(self) -> None:
        """A pause is about to be raised into the task's code, which must let it through."""
        self.paused = self.unsettled = True

    def note_pause(self, asked: Sequence[Interrupt[Any]]) -> None:
        """A child has paused, so this task pauses too, whatever its code does about it."""
        with _counting:
            self.pauses, self.unsettled = [*self.pauses, asked], True

    def fail_with(self, error: Exception) -> NoReturn:
        self.fatal, self.unsettled = error, True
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
    def lasting_id(self) -> str:
        """`id`, as it was before any edit that the task's effects and waits have outlasted."""
        return self.lasting_id_of(self.key)

    def lasting_id_of(self, key: str) -> str:
        record = self.top.task.record
        return task_id((record and record.seed) or self.run.id_of(self.step.checkpoint), key)

    @property
    def effect_key(self) -> str:
        """A copy of a thread has the same ids, and must not have the same keys."""
        thread_id = str(self.run.config[names.CONF].get("thread_id"))
        return effect_key_of(thread_id, self.effect_id or self.id)

    @property
    def ns(self) -> str:
        if self.parent is not None and self.slot:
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
    def top(self) -> Scope:
        """The task of this graph's step that this one is, or runs under."""
        return self.parent.top if self.parent else self.stand_in_for or self

    @property
    def root(self) -> Scope:
        """The same, in the outermost graph."""
        scope = self
        while scope.run.caller is not None:
            scope = scope.run.caller
        return scope.top

    @property
    def ledger(self) -> Ledger:
        root = self.root
        with _counting:
            root._ledger = root._ledger or Ledger()
            return root._ledger

    @property
    def repeats(self) -> bool:
        """Whether an earlier attempt or run may have left records of this task's calls."""
        if self.attempt > 1 or self.step.records is not None:
            return True
        return self.parent is not None and self.parent.repeats

    @property
    def in_tool_call(self) -> bool:
        return any(scope.slot for scope in self.and_callers())

    def and_callers(self) -> Iterator[Scope]:
        """This task, and then each that it runs under, through subgraphs too."""
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent or scope.run.caller

    def within(self, other: Scope) -> bool:
        return self is other or other in self.and_callers()

    # Calling users' code

    def completed(self, view: View, shown: Any) -> Any:
        return state.completed(view, shown, Progress(self.step.checkpoint.step + 1, self.run.stop))

    def context(self) -> Context:
        """For one call, so that what it sets does not leak."""
        context = copy_context()
        context.run(CURRENT.set, self)
        if bridge.installed is not None:
            context.run(bridge.installed.config.set, _LazyConfig(self))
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
            kwargs = {**self._injected(action, len(args)), **kwargs}
        return self.io.call(action, context, args, kwargs, on_thread)

    def _injected(self, action: Action, filled: int) -> dict[str, Any]:
        injected = {}
        for name, position, optional in action.wants:
            if position is None or position >= filled:
                value = self._provide(name)
                if value is not None or not optional:
                    injected[name] = value
        return injected

    def _provide(self, name: str) -> Any:
        match name:
            case "config":
                return self.config()
            case "runtime":
                return self.runtime()
            case "writer":
                return self.write
            case "store":
                return self.run.store
            case "previous":
                return self.step.values.get(names.PREVIOUS)
        return self.error

    def runtime(self) -> Runtime[Any]:
        run = self.run
        given, run_id = run.config[names.CONF], run.run_id
        self.began = self.began or now()
        return runtime_class(Runtime, run.context)(
            context=run.context,
            store=run.store,
            stream_writer=self.write,
            heartbeat=self.heartbeat or (self.top.heartbeat if self.base else None) or discard,
            previous=self.step.values.get(names.PREVIOUS),
            execution_info=ExecutionInfo(
                checkpoint_id=run.id_of(self.step.checkpoint),
                checkpoint_ns=self.ns,
                task_id=self.id,
                thread_id=given.get("thread_id"),
                run_id=str(run_id) if run_id else None,
                node_attempt=self.attempt,
                node_first_attempt_time=self.began,
            ),
            server_info=_server_info(given),
            control=run.own_control(),
            user_id=run.user_id,
        )

    def metadata(self) -> dict[str, Any]:
        if self.parent is not None and self.base is not None:
            return self.parent.metadata()
        by_edge = self.parent is None and self.task.send is None
        return {
            **traced_metadata(self.run.config),
            "langgraph_step": self.step.checkpoint.step + 1,
            "langgraph_node": self.node.name,
            "langgraph_triggers": self.node.triggers if by_edge else (names.PUSH,),
            "langgraph_path": self.task.path,
            "langgraph_checkpoint_ns": self.ns,
            **(self.node.metadata or {}),
        }

    def config(self) -> dict[str, Any]:
        if self._config is None:
            run = self.run
            config = dict(self.base or run.config)
            if self.base is None:
                config["metadata"] = self.metadata()
                if self.span is not None:
                    config["callbacks"] = self.span.callbacks()
                if self.beats_on_progress and bridge.installed:
                    config["callbacks"] = bridge.installed.on_any_event(
                        config.get("callbacks"), self.progress
                    )
            config.setdefault("recursion_limit", run.limit)  # or LangChain fills in its own, of 25
            config.pop("run_name", None)
            config.pop("run_id", None)
            config[names.CONF] = {
                **config.get(names.CONF, {}),
                "checkpoint_ns": self.ns,
                "checkpoint_id": None,
                "checkpoint_map": {**run.lineage.parents, run.ns: run.id_of(self.step.checkpoint)},
                names.CONFIG_KEY_SCOPE: self,
                names.CONFIG_KEY_TASK_ID: self.id,
                names.CONFIG_KEY_RUNTIME: self.runtime(),
                names.CONFIG_KEY_READ: self.read,
                names.CONFIG_KEY_SEND: self.send,
            }
            self._config = config
        return self._config

    def watch(self, heartbeat: Callable[[], None], automatic: bool) -> None:
        self.heartbeat, self.beats_on_progress, self._config = heartbeat, automatic, None

    def progress(self) -> None:
        """Note a sign of life, for the idle timeouts of this task and all that called it."""
        scope: Scope | None = self
        while scope is not None:
            if scope.heartbeat and scope.beats_on_progress:
                scope.heartbeat()
            scope = scope.parent or scope.run.caller

    def write(self, chunk: Any, mode: str = "custom") -> None:
        """The stream writer that nodes get."""
        self.progress()
        if self.run.audience is not None:
            self.run.emit(mode, chunk)
            self.run.audience.throttle()

    def trace(self, span: bridge.Span | None) -> None:
        self.span, self._config = span, None

    # The task's write buffer

    def send(self, writes: Iterable[Write]) -> None:
        self.progress()
        known = [write for write in writes if write[0] in self.run.plan.writable]
        with _counting:
            self.writes = [*self.writes, *known]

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
        return [*(self.parent._sent() if self.parent else ()), *self.writes]

    def __deepcopy__(self, memo: dict[int, Any]) -> Scope:
        return self  # users copy configs


class _LazyConfig(Mapping[str, Any]):
    """The task's config for LangChain to inherit, built only if some Runnable looks at it."""

    __slots__ = ("scope",)

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __getitem__(self, key: str) -> Any:
        return self.scope.config()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scope.config())

    def __len__(self) -> int:
        return len(self.scope.config())

    def copy(self) -> dict[str, Any]:
        return self.scope.config().copy()


def _server_info(configurable: Mapping[str, Any]) -> ServerInfo | None:
    assistant, graph = configurable.get("assistant_id"), configurable.get("graph_id")
    user = configurable.get("langgraph_auth_user")
    user = user if hasattr(user, "identity") else None
    if assistant is None and graph is None and user is None:
        return None
    return ServerInfo(str(assistant or ""), str(graph or ""), user)


def ambient_config() -> dict[str, Any] | None:
    """The config of the innermost task or Runnable that this code runs in."""
    if bridge.installed is not None and (config := bridge.installed.config.get()) is not None:
        return config.scope.config() if type(config) is _LazyConfig else config
    scope = CURRENT.get()
    return scope.config() if scope else None


def scope_of(config: Config | None) -> Scope | None:
    """The task that a call with this config belongs to. A config can cross threads."""
    named: Scope | None = ((config or {}).get(names.CONF) or {}).get(names.CONFIG_KEY_SCOPE)
    current = CURRENT.get()
    if named is None or (current is not None and current.within(named)):
        return current if named or config is None else None
    return named


def running_scope() -> Scope | None:
    scope = CURRENT.get()
    return scope_of(bridge.installed.config.get()) if scope is None and bridge.installed else scope


def current_scope(function: str) -> Scope:
    scope = running_scope()
    if scope is None:
        raise RuntimeError(
            f"Called {function} outside of a runnable context. Call it from a node, tool or task; "
            "a thread that you start yourself needs contextvars.copy_context()."
        )
    return scope
