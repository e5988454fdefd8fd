"""What a run leaves behind: checkpoints, and records of the tasks that start from them."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from enum import IntEnum
from types import MappingProxyType, TracebackType
from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct

from perdure._model.constants import MISSING
from perdure._model.control import Command, Interrupt, Send

Write = tuple[str, Any]
Target = str | Send
Source = Literal["input", "loop", "update", "fork"]
Durability = Literal["sync", "async", "exit"]
"""When a step is committed: before the next, in the background, or as the run ends."""

# How the last run left its thread. Users see these through `_core/status.py`.
# "new" has had no run. "stopped" was cancelled, drained or abandoned between questions.
# "crashed" is never stored: it is "running" with no live process behind it.
Status = Literal["new", "running", "paused", "stopped", "done", "error", "crashed"]

Waiting = Literal["answer", "sleep", "signal", "budget", "children", "limit"]
NEVER: Final = 1e18  # the waking time of a thread that only a signal or its children wake

LAST_DAY: Final = 253_402_214_400  # that a datetime can show in every time zone
PARKED: Final = "Parked"  # as the type of a failure: workers have given the thread up

_FRAMES = 100  # the innermost of a traceback, which are stored

NOTHING: Final[Mapping[Any, Any]] = MappingProxyType({})

# The key of the record that holds the update and goto of Commands given as input.
PATCH: Final = ""


class Frontier(NamedTuple):
    """Where a run stands between two steps."""

    nodes: tuple[str, ...] = ()  # run next on the state, sorted by name
    sends: Sequence[Send] = ()  # run next on their own arguments
    joins: Mapping[str, tuple[str, ...]] = NOTHING  # the sources that each join has seen
    deferred: tuple[str, ...] = ()  # triggered by an edge, and not run yet
    input: Any = MISSING  # the run's input, when the entry node is next


class Lineage(NamedTuple):
    """What a checkpoint passes on to its descendants unchanged."""

    parents: Mapping[str, str] = NOTHING  # the checkpoint of each enclosing graph, by namespace
    call: str = ""  # which call of a subgraph wrote it
    address: str = ""  # that call's position, which is the same in every fork
    gaps: tuple[tuple[str, str], ...] = ()  # id ranges of the branches that time travel left


NO_LINEAGE: Final = Lineage()


class Checkpoint(Struct):
    """The state and position of one graph before a step. `id` is empty if nothing is saved."""

    id: str
    ns: str
    parent: str | None
    step: int
    source: Source
    values: dict[str, Any]
    frontier: Frontier
    writers: tuple[str, ...] = ()  # the nodes that ran last, for `update_state` to act as
    lineage: Lineage = NO_LINEAGE
    metadata: Mapping[str, Any] | None = None
    breakpoint: bool = False
    # On a fork: the (namespace, id) that a subgraph call starts from, by the call's address.
    starts: Mapping[str, tuple[str, str]] | None = None
    # After an edit: tasks of this step that had finished, and whose writes are in `values`.
    carried: Mapping[str, TaskRecord] | None = None
    created_at: str | None = None  # only if the id does not tell
    # Not stored: the names that renamed nodes had here, which their tasks' keys are made of.
    former: Mapping[str, str] | None = None
    # Not stored: none of the user's code has run since its parent was read or written.
    untouched: bool = False


class Question(NamedTuple):
    """Something that a task waits for."""

    interrupt: Interrupt[Any]
    address: str  # the position of the call that asked, which is the same in every fork
    kind: Waiting = "answer"
    since: float | None = None
    until: float | None = None  # when it ends unanswered
    signal: str | None = None
    allowed: Sequence[str] | None = None  # the users who may answer
    about_effect: bool = False  # it asks what came of an effect whose outcome is unknown

    @property
    def ends_by_itself(self) -> bool:
        """Whether a worker can go on from it without a person."""
        return bool(self.until or self.signal) or self.kind == "children"

    @property
    def is_personal(self) -> bool:
        return self.kind in ("answer", "budget")


class Answer(NamedTuple):
    """How a question ended: who answered what, and when."""

    interrupt_id: str
    question: Any
    answer: Any
    by: str | None  # the `user_id` of the call, if it had one
    at: float
    source: Literal["resume", "signal", "timer", "default", "timeout"]


class Failure(NamedTuple):
    summary: str  # the exception's repr
    traceback: str
    type: str = ""  # the name of its class
    # Only a thread keeps these.
    retries: int = 0  # how often in a row workers have tried its step again
    message: str | None = None


class Counters(NamedTuple):
    """How many calls of each kind an attempt has made."""

    questions: int = 0
    children: int = 0
    graphs: int = 0


class ModelCall(NamedTuple):
    """The tokens and the cost of one call. Tokens of the cache are part of `read`."""

    model: str
    read: int
    written: int
    cache_read: int = 0
    cache_written: int = 0
    cache_written_for_an_hour: int = 0  # the part of `cache_written` that costs more
    # In dollars, by the prices that held then. None if they lacked it, or its tokens are estimates.
    cost: float | None = None


class TaskUsage(NamedTuple):
    """What a task took beside time, for whoever inspects it. No run depends on it."""

    retries: list[str]  # the error of each attempt that a retry policy repeated
    calls: list[ModelCall]  # with those of its subgraphs, but not of children that have a record


def total_usage(first: TaskUsage | None, second: TaskUsage | None) -> TaskUsage | None:
    if first is None or second is None:
        return first or second
    return TaskUsage(first.retries + second.retries, first.calls + second.calls)


class Origin(NamedTuple):
    """Where in a subgraph an effect or a wait took place, should that subgraph start over."""

    address: str
    id: str  # that it first had, which an effect's key is made of
    order: list[int]  # its checkpoint's time, the unsaved steps under that, and its number


class Raised(NamedTuple):
    """What one try of an effect raised."""

    error: Any  # no exception if its class cannot be stored, or is not found
    handled: bool = False  # its caller has gone on to something else


class TaskRecord(Struct):
    """What is known about one task. Records are replaced, never edited.

    All questions and answers under a task of the root graph, however deeply they were asked,
    are in that task's record, so that one write accepts an answer.
    """

    name: str
    done: bool = False
    writes: Sequence[Write] = ()
    goto: Sequence[Target] = ()
    usage: TaskUsage | None = None
    questions: Sequence[Question] = ()
    answers: Mapping[str, Any] | None = None  # by interrupt id
    receipts: Sequence[Answer] = ()  # of those answers, and of any that they replaced
    breakpoints_shown: Sequence[str] = ()  # the subgraph breakpoints that the caller has been shown
    error: Failure | None = None
    unrouted: Counters | None = None  # set if the node finished and its router then failed
    handled: bool = False  # the node failed for good, and its error handler took over
    handoff: Command[Any] | None = None  # set if the node finished with a parent Command
    extra_keys: Mapping[str, Any] | None = None  # with `unrouted`: those outside the state
    effect: tuple[str, int] | None = None  # a digest of its arguments, and how often it was begun
    harmless: bool = False  # for an effect with an `error`: it is known not to have happened
    raised: Sequence[Raised] = ()  # for an effect: what a replay raises before it tries again
    # If an edit carried it over: the checkpoint that its effects and waits take their ids from.
    id_checkpoint: str | None = None
    is_tool_call: bool = False
    version: str | None = None  # of the graph that made the writes
    origin: Origin | None = None
    adopted_by: str | None = None  # for a leftover of a subgraph: the call that has taken it over

    def pending(self) -> list[Question]:
        """The questions that take an answer. One that the task failed on takes another."""
        if self.done:
            return []
        answered = () if self.error or not self.answers else self.answers
        return [question for question in self.questions if question.interrupt.id not in answered]


class Saved(NamedTuple):
    """A checkpoint as read back, with the records of its tasks by task key."""

    checkpoint: Checkpoint
    records: dict[str, TaskRecord]


class GraphIdentity(NamedTuple):
    """What tells a graph without a name from others of its shape."""

    digest: str  # of its wiring, its code and what that holds
    place: str  # the same, but an edit of a module's function leaves it as it was
    whole: bool  # the digests leave out no client or secret of the user's
    instance: str  # of the compiled graph in its process
    target: str | None = None  # what a command line or a server knew it as


class ThreadInfo(NamedTuple):
    """What is known of a thread without its state, such as its status, graph and owner."""

    thread_id: str
    status: Status
    graph: str
    created_at: float
    updated_at: float
    error: Failure | None = None
    context_withheld: bool = False  # its context or config was unstorable or held a secret
    owner: str | None = None
    wake_at: float | None = None
    crashes: int = 0  # how often in a row a worker has taken it over without getting further
    cancelling: bool = False
    identity: GraphIdentity | None = None  # if its graph has no name, and since format 2
    queued_for: float | None = None  # when the first of its unfinished queued runs is due
    uses_queue: bool = False  # it has or has had a queued run
    failed_to_start: bool = False  # `error` is that of a queued run, which never got to write
    temporary: bool = False  # it was made for one queued run
    parent: str | None = None  # the thread that spawned it
    asked_at: float | None = None  # since when it waits for a person


class Ending(NamedTuple):
    """How a run leaves its thread."""

    status: Status
    error: Failure | None = None
    wake_at: float | None = None  # when a worker should go on with it
    asked_at: float | None = None  # since when it waits for a person
    owes_events: bool = False  # a worker stores its last ones after this, with no queued run


class ThreadState(Struct):
    """What a thread knows beside its checkpoints. A run changes it before its first flush."""

    status: Status = "new"
    owner: str | None = None
    wake_at: float | None = None
    crashes: int = 0
    cancelling: bool = False
    parent: str | None = None
    asked_at: float | None = None
    begins_turn: bool = False  # this run has new input, and drops whatever was unfinished

    def stop(self) -> None:
        """So that no worker goes on with it, and no retry of all failed threads does."""
        self.status = "stopped" if self.status in ("crashed", "error") else self.status
        self.wake_at = None


class RunStage(IntEnum):
    """How far a queued run has come."""

    UNSTORED = 0
    STORED = 1  # the log has its input or its answer
    PARKED = 2  # it has paused, and goes on when its thread is due
    AGAIN = 3  # it has failed or was stopped, and is to go on now


class QueuedStart(NamedTuple):
    """What the engine must know of the queued run that it performs."""

    run_id: str
    attempt: int  # from 1
    revision: int  # of the thread's queue, as it was before the run was read
    stage: RunStage
    max_crashes: int
    new_thread: object  # the thread's row, if that came with the run and no run has written to it
    leaves_end: bool  # its worker may make its last write, with the end of the queued run
    wakes: bool = False  # it stands for a timer or a signal, and so ends unless one is due
    as_before: bool = False  # it takes the config and options of the thread's last call
    checkpoint_seen: str | None = None  # the thread must still stand there
    accepted_at: float | None = None  # when its answer was checked against the deadline


class QueuedAnswer(NamedTuple):
    """A queued run that brings answers and nothing else."""

    run_id: str
    by_id: dict[str, Any]
    user_id: str | None
    at: float
    is_awaited: bool  # a client or a handle waits for the run's result


class TaskKey(NamedTuple):
    """The parts of a key that `send_key` and `child_key` have made."""

    top: str  # the key of the step's own task that it is, or runs under
    node: str  # of that task
    send: int | None  # that task's place among the step's Sends
    is_child: bool

    @classmethod
    def of(cls, key: str) -> TaskKey:
        top, is_child, _ = key.partition("|")
        node, _, index = top.partition(":")
        return cls(top, node, int(index) if index.isdecimal() else None, bool(is_child))


def send_key(node: str, index: int) -> str:
    """The key of a Send's task. A task that an edge started has its node's name as key."""
    return f"{node}:{index}"


def branch_key(node: str, tag: str) -> str:
    """The key of a task that an eager step has started beyond its frontier."""
    return f"{node}:b{tag}"


def is_branch_key(key: str) -> bool:
    return "|" not in key and key.partition(":")[2].startswith("b")


def child_key(parent: str, position: int, name: str) -> str:
    return f"{parent}|{position}:{name}"


def leftover_key(task: str, id: str) -> str:
    return f"{task}|~{id}"


def task_keys(frontier: Frontier) -> list[tuple[str, str]]:
    """The (key, node) of each task that starts from `frontier`, Sends first."""
    sent = [(send_key(send.node, n), send.node) for n, send in enumerate(frontier.sends)]
    return [*sent, *((node, node) for node in frontier.nodes)]


def failure_of(error: BaseException) -> Failure:
    import traceback

    # Each enclosing graph records the error again, so all its frames would cost their square.
    frames, link = deque[TracebackType](maxlen=_FRAMES), error.__traceback__
    while link is not None:
        frames.append(link)
        link = link.tb_next
    lines = traceback.format_exception(type(error), error, frames[0] if frames else None)
    return Failure(repr(error), "".join(lines), type(error).__name__, message=str(error))


def public_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    return full_metadata(
        checkpoint.source, checkpoint.step, checkpoint.lineage.parents, checkpoint.metadata
    )


def full_metadata(
    source: str, step: int, parents: Mapping[str, str], extra: Mapping[str, Any] | None
) -> dict[str, Any]:
    return {"source": source, "step": step, "parents": dict(parents), **(extra or {})}


def matches(metadata: Mapping[str, Any], wanted: Mapping[str, Any] | None) -> bool:
    return all(metadata.get(key) == value for key, value in (wanted or {}).items())
