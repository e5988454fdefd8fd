"""Runs one script of calls on Perdure and on LangGraph, and compares all that a caller can see.

Wherever the script is steered or a result is masked, a comment names the difference behind it.
"""

import asyncio
import re
from dataclasses import asdict, dataclass, is_dataclass, replace
from itertools import groupby

from tests.support.graphs import THREAD
from tests.support.random_graphs import Builder, Described, Watcher, distinct, one_in, random_graph

PACKAGES = ("perdure", "langgraph")
MODES = ("values", "updates", "tasks", "checkpoints")
KINDS = ["proceed"] * 9 + [
    "turn",
    "none",
    "command",
    "edit",
    "edit",
    "edit inside",
    "replay",
    "fork",
]
EDITS, TRAVELS = ("edit", "fork"), ("replay", "fork")
TASK_ERRORS = ("Flake", "GraphRecursionError")
TRIES = 6
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True, repr=False)
class Call(Described):
    """What to do next. "proceed" answers, continues or begins a turn, as the thread needs."""

    kind: str = "proceed"
    pick: int = 0  # which questions, which checkpoint
    by_id: bool = False
    node: str | None = None  # to act as, or to go to
    modes: tuple = ()  # streamed, if any
    subgraphs: bool = False
    limit: int = 40


@dataclass(frozen=True, repr=False)
class Case(Described):
    graph: object
    calls: tuple
    durability: str = "sync"

    def has_subgraph(self, checkpointer):
        return any(graph.checkpointer is checkpointer for graph in self.graph.walk())


def random_case(rng):
    graph = random_graph(rng)
    calls = tuple(_random_call(rng, graph) for _ in range(rng.randint(2, 7)))
    case = Case(graph, calls, rng.choice(["sync", "sync", "async", "exit"]))
    # LangGraph stores a join reliably only under "sync", which fails in an unsaved subgraph.
    joins = any(inner.joins for inner in graph.walk())
    if joins and case.has_subgraph(False):
        return random_case(rng)
    # If a node calls a subgraph and then asks, it gives both questions one answer without an id;
    # and under "exit" it forgets the finished subgraph, and reruns it.
    if any(node.wraps and node.asks for inner in graph.walk() for node in inner.nodes):
        by_id = tuple(replace(call, by_id=True) for call in calls if call.kind != "edit inside")
        return Case(graph, by_id)
    return replace(case, durability="sync") if joins and case.durability == "exit" else case


def _random_call(rng, graph):
    kind = rng.choice(KINDS)
    # LangGraph never runs a deferred node for a goto, and its history cannot lead to a subgraph's.
    names = [n.name for n in graph.nodes if kind in EDITS or not (n.graph or n.defer)]
    return Call(
        kind,
        pick=rng.randint(0, 11),
        by_id=one_in(rng, 2),
        node=rng.choice([None, *names]) if kind in ("command", *EDITS) else None,
        modes=rng.choice([(), MODES, MODES, distinct(rng, MODES, 2)]),
        subgraphs=one_in(rng, 2),
        limit=rng.randint(1, 4) if one_in(rng, 10) else 40,
    )


def id_of(shot):
    return shot.config["configurable"].get("checkpoint_id")


class Side(Watcher):
    """One library's graph and thread, called in one way."""

    def __init__(self, package, case, runner):
        builder = Builder(package, runner is not None, self)
        self.lib, self.runner, self.durability = builder.lib, runner, case.durability
        saver = self.lib.InMemorySaver()
        if package == "langgraph" and case.durability != "exit":
            self.durability = "async" if case.has_subgraph(False) else "sync"  # see `random_case`
        self.graph = builder.compile(case.graph, saver)
        nodes = [node for graph in case.graph.walk() for node in graph.nodes if node.graph]
        self.callers = {node.name for node in nodes}
        self.unsaved = {node.name for node in nodes if node.graph.checkpointer is False}
        lasting = [node.graph for node in nodes if node.graph.checkpointer]
        self.lasting = {node.name for top in lasting for g in top.walk() for node in g.nodes}
        self.ran, self.broken = set(), set()
        self.raised = self.edited = False
        self.history, self.labels = [], {}
        self.settled = set()  # the ids of answered questions
        self.bare = set()  # checkpoints that got an answer without an id
        self.patched = set()  # checkpoints that got a Command with an update
        self.redirected = set()  # those whose Command had a goto
        self.now = self.call("get_state", THREAD)

    def read(self, node_name, words):
        self.ran.add(node_name)

    def fails(self, word):
        first, self.broken = word not in self.broken, {*self.broken, word}
        return first

    def call(self, method, *args, **kwargs):
        if self.runner is None:
            return getattr(self.graph, method)(*args, **kwargs)
        return self.runner.run(getattr(self.graph, f"a{method}")(*args, **kwargs))

    def collect(self, into, method, *args, **kwargs):
        async def gather():
            async for item in getattr(self.graph, f"a{method}")(*args, **kwargs):
                into.append(item)

        if self.runner is None:
            into.extend(getattr(self.graph, method)(*args, **kwargs))
        else:
            self.runner.run(gather())
        return into

    def old(self, call):
        return self.history[call.pick % len(self.history)]

    def paused_subgraph(self):
        inner = (task.state for task in self.now.tasks if task.result is None and task.state)
        return next((shot for shot in inner if shot.tasks), None)

    def perform(self, call, number):
        """Returns the call's output, chunks and error."""
        seen = {"output": None, "chunks": [], "error": None}
        config = self.old(call).config if call.kind in TRAVELS else THREAD
        try:
            if call.kind == "edit inside":
                config, self.edited = self.paused_subgraph().config, True
                self.bare.add(id_of(self.now))  # LangGraph now knows the question by another id
            if call.kind in (*EDITS, "edit inside"):
                values = {"log": [f"edit{number}"]}
                seen["output"] = self.call("update_state", config, values, as_node=call.node)
                return seen
            args = (self._input(call, number), {**config, "recursion_limit": call.limit})
            if call.modes:
                options = {"stream_mode": list(call.modes), "subgraphs": call.subgraphs}
                self.collect(seen["chunks"], "stream", *args, durability=self.durability, **options)
            else:
                seen["output"] = self.call("invoke", *args, durability=self.durability)
        except Exception as error:
            seen["error"] = error
        return seen

    def _input(self, call, number):
        if call.kind == "command":
            self.patched.add(id_of(self.now))
            if call.node:
                self.redirected.add(id_of(self.now))
            return self.lib.Command(update={"log": [f"patch{number}"]}, goto=call.node or ())
        if call.kind == "turn" or (call.kind == "proceed" and not self.now.tasks):
            return {"log": [f"turn{number}"], "fuel0": 1}
        asked = self.waiting()
        if call.kind != "proceed" or not asked:
            return None
        chosen = [one for n, one in enumerate(asked) if not call.pick >> n & 1] or asked
        self.settled.update(one.id for one in chosen)
        if len(asked) == 1 and (not call.by_id or id_of(self.now) in self.bare):
            self.bare.add(id_of(self.now))
            return self.lib.Command(resume=f"{asked[0].value}={number}")
        return self.lib.Command(resume={one.id: f"{one.value}={number}" for one in chosen})

    def waiting(self):
        unfinished = [task for task in self.now.tasks if task.result is None]
        asked = [one for task in unfinished for one in self._open(task, live=True)]
        return sorted(asked, key=lambda one: one.value)

    def look(self):
        """The thread's state and the history of every namespace. Labels the ids in them."""
        self.now = self.call("get_state", THREAD, subgraphs=True)
        histories = {}
        self._read(THREAD, histories)
        self.history = histories[""]
        return {"state": self.now, "history": histories}

    def _read(self, config, histories):
        ns = config["configurable"].get("checkpoint_ns", "")
        found = self.collect([], "get_state_history", config)
        history = histories[ns] = [shot for shot in reversed(found) if self._kept(shot)]
        for number, shot in enumerate(history):
            label = self.labels.setdefault(id_of(shot), f"{self.plain(ns)}#{number}")
            for task in shot.tasks if id_of(shot) not in self.redirected else ():
                self.labels.setdefault(task.id, f"({label}/{task.path[1]})")
        tasks = [task for shot in history for task in shot.tasks]
        if self.durability == "exit":  # the two keep different traces of calls that are over
            tasks = [task for shot in history[-1:] for task in shot.tasks if task.result is None]
        for task in tasks:
            if task.state:
                self._read(task.state, histories)

    def plain(self, value):
        """`value` as lists, dicts and scalars, with labels for ids, and without times."""
        if isinstance(value, str):
            text = re.sub(r"^(\w+Error)\(.*", r"\1", value, flags=re.DOTALL)
            return UUID.sub(lambda id: self.labels.get(id[0], "#"), text)
        if isinstance(value, BaseException):
            return type(value).__name__
        if type(value).__name__ == "Interrupt":
            return {"asks": value.value}
        if hasattr(value, "_asdict"):
            return self.plain({**value._asdict(), "created_at": None})
        if isinstance(value, dict):
            if value.keys() >= {"id", "value"}:
                return {"asks": value["value"]}
            public = {k: v for k, v in value.items() if not k.startswith("__pregel_")}
            plain = {self.plain(key): self.plain(item) for key, item in public.items()}
            for key in plain.keys() & {"__interrupt__", "interrupts"}:
                plain[key].sort(key=repr)  # listed as their tasks ended
            return dict(sorted(plain.items()))
        if isinstance(value, list | tuple):
            return [self.plain(item) for item in value]
        return [type(value).__name__, self.plain(asdict(value))] if is_dataclass(value) else value

    def streams(self, chunks):
        """The chunks of each namespace, with those that come as tasks end put in order."""
        by_ns = {}
        for *ns, mode, payload in chunks:
            if mode == "checkpoints":
                payload = self._checkpoint_chunk(payload)
            if payload is not None:
                by_ns.setdefault(tuple(*ns), []).append([mode, self.plain(payload)])
        found = []
        for ns, stream in by_ns.items():
            runs = groupby(stream, key=self._unordered)
            ordered = [c for racy, run in runs for c in (sorted(run, key=repr) if racy else run)]
            found.append({"ns": self.plain(ns), "chunks": ordered})
        return sorted(found, key=repr)

    def _unordered(self, chunk):
        mode, payload = chunk
        if mode == "tasks" and "result" not in payload and payload["name"] != "child":
            edited = self.edited or any(
                shot.metadata["source"] in ("update", "fork") for shot in self.history
            )
            return edited and "starts"  # after those LangGraph lists tasks in another order
        return (mode in ("tasks", "updates") or "__interrupt__" in payload) and "ends"

    def _checkpoint_chunk(self, payload):
        # LangGraph reports checkpoints that it never stores, inside a subgraph that saves nothing.
        ns = payload["config"]["configurable"]["checkpoint_ns"]
        if self.unsaved.intersection(re.split("[|:]", ns)):
            return None
        # After an edit it lists the tasks in another order, and under "exit" it omits the parent.
        tasks = sorted(payload["tasks"], key=lambda task: task["name"])
        for n, task in enumerate(tasks):
            if task["name"] in self.callers and self.broken:  # both as in `masked`
                tasks[n] = {**task, "interrupts": [], "error": None}
            elif task["name"] in self.callers and "interrupts" in task:
                asked = [one for one in task["interrupts"] if one["id"] not in self.settled]
                tasks[n] = {**task, "interrupts": asked}
        parent = None if self.durability == "exit" else payload["parent_config"]
        return {**payload, "next": sorted(payload["next"]), "tasks": tasks, "parent_config": parent}

    def masked(self, shot, live):
        """A snapshot without the parts that differ on purpose."""
        if self.durability == "exit" and id_of(shot) in self.patched:  # LangGraph drops the update
            shot = shot._replace(values=None)
        if self.durability == "exit" and shot.config["configurable"].get("checkpoint_ns"):
            shot = shot._replace(parent_config=None)  # it may name one that was never stored
        if id_of(shot) in self.redirected:  # it omits the task that a goto added, and its writes
            return shot._replace(
                values=None if live else shot.values, next=(), tasks=(), interrupts=()
            )
        # It goes on listing a question that has been answered, and an error that is over.
        tasks = tuple(
            task._replace(
                interrupts=self._open(task, live),
                error=task.error if self.raised and live else None,
                state=self._inner(task, live),
            )
            for task in shot.tasks
        )
        asked = tuple(one for task in tasks for one in task.interrupts)
        assert {one.id for one in shot.interrupts} == {
            one.id for task in shot.tasks for one in task.interrupts
        }
        # Its `next` leaves out a task that has had an answer and is still not finished.
        waits = {task.name for task in shot.tasks if task.result is None}
        following = [name for name in shot.next if not (live and self.settled and name in waits)]
        return shot._replace(next=following, tasks=tasks, interrupts=asked)

    def _inner(self, task, live):
        if not hasattr(task.state, "tasks"):
            return task.state
        over = self.durability == "exit" and (task.result is not None or not self._kept(task.state))
        return None if over else self.masked(task.state, live)

    def _kept(self, shot):
        """Under "exit", LangGraph does not store the end of a subgraph."""
        nested = shot.config["configurable"].get("checkpoint_ns")
        return not (self.durability == "exit" and nested and not shot.tasks)

    def _open(self, task, live):
        if self.edited and not live and task.name in self.callers:
            return ()  # history shows the question as it was before the edit, or after it
        hidden = self.settled if live or task.name in self.callers else ()
        return tuple(one for one in task.interrupts if one.id not in hidden)

    def view(self, outcome):
        looked, self.raised = self.look(), type(outcome["error"]).__name__ in TASK_ERRORS
        histories = {
            ns: [self.masked(shot, live=False) for shot in history]
            for ns, history in looked["history"].items()
        }
        return {
            "error": self.plain(outcome["error"]),
            "output": self.plain(outcome["output"]),
            "state": self.plain(self.masked(looked["state"], live=True)),
            "history": self.plain(histories),
            "streams": self.streams(outcome["chunks"]),
        }


def difference(ours, theirs, path=""):
    """The first place where two plain values differ, or None."""
    if ours == theirs:
        return None
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        parts = [(key, ours[key], theirs[key]) for key in ours]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        parts = zip(range(len(ours)), ours, theirs, strict=True)
    else:
        return f"{path}\n  Perdure:   {ours}\n  LangGraph: {theirs}"
    return next(filter(None, (difference(a, b, f"{path}/{key}") for key, a, b in parts)))


def differs_on_purpose(call, case, ours):
    """Whether to leave out this call, given where the thread stands."""
    if call.kind == "edit inside":
        return _inner_edit_differs(ours)
    if not ours.history:  # here a Command to an empty thread goes through START
        return call.kind in ("command", *TRAVELS)
    target = ours.old(call) if call.kind in TRAVELS else ours.history[-1]
    if call.kind in EDITS:
        return _edit_differs(call, case, ours, target)
    if call.kind == "replay" and case.durability == "exit" and id_of(target) in ours.patched:
        return True  # LangGraph has not stored the Command
    if call.kind == "replay" and target.metadata["source"] in ("update", "fork"):
        used = any(t.result is not None or t.interrupts or t.error for t in target.tasks)
        calls = ours.callers.intersection(target.next)  # whose records no snapshot shows
        return used or bool(calls) or target is not ours.history[-1]  # it does not fork again
    asked = ours.waiting() if call.kind == "proceed" else []
    if call.kind == "turn" or len(asked) == 1 or (call.kind == "proceed" and not ours.now.tasks):
        return False
    # On a continuation, it does not give new input to a lasting subgraph that has run before.
    if call.kind == "replay" and case.durability == "exit" and ours.lasting:
        return True
    if call.kind != "replay" and not asked and ours.lasting & ours.ran:
        return True
    # It gives an answer without an id to a later question as well, until another replaces it.
    return id_of(target) in ours.bare


def _edit_differs(call, case, ours, target):
    if call.node is None and ours.redirected:
        return True  # LangGraph forgets that a goto's node ran, when it infers who acts
    if call.node is None and target.metadata["source"] == "input" and target.parent_config:
        return True  # and it counts a task that the new input dropped as having run
    joined = {end for _, end in case.graph.joins}.intersection(target.next)
    if joined and any(node.defer for node in case.graph.nodes):
        return True  # it lets a deferred node run beside the target of a join that was full
    # It drops the writes of finished tasks, and those of a Command.
    finished = target is ours.history[-1] and any(t.result is not None for t in target.tasks)
    return finished or id_of(target) in ours.patched


def _inner_edit_differs(ours):
    # LangGraph drops finished work, resumes a deeper call that the edit has replaced, and gives
    # the answer to a task's second question to its first.
    inner = ours.paused_subgraph()
    return inner is None or any(
        task.result is not None
        or task.name in ours.callers
        or any(one.value.endswith("?1") for one in task.interrupts)
        for task in inner.tasks
    )


def beyond_compare(call, case, errors):
    """Whether the threads may rightly differ after a call that ended with these errors."""
    ours, theirs = (type(error).__name__ for error in errors)
    edits = call.kind in (*EDITS, "edit inside")
    if {ours, theirs} <= {*TASK_ERRORS} and hasattr(errors[0], "__notes__"):
        # How far other tasks got is a race, and only here does "exit" save a subgraph at its limit.
        unsaved = case.durability == "exit" and ours == "GraphRecursionError"
        return unsaved or bool(call.node) or not all(graph.serial for graph in case.graph.walk())
    if (ours, theirs) == ("NoneType", "GraphRecursionError"):  # here a breakpoint wins
        return call.limit < 40 and any(g.before or g.after for g in case.graph.walk())
    if (ours, theirs) == ("NoneType", "InvalidUpdateError"):  # it cannot infer a join's target
        return edits and call.node is None and any(graph.joins for graph in case.graph.walk())
    # LangGraph cannot read a thread after a write conflict.
    return ours == theirs == "InvalidUpdateError" and not edits


def parts_ways(call, case, ours):
    """Whether later calls may rightly differ."""
    # LangGraph's lasting subgraphs go on from the branch that time travel left.
    if call.kind in TRAVELS and case.has_subgraph(True):
        return True
    return id_of(ours.now) in ours.redirected  # it hides the task of a goto


def compare(case, is_async):
    """Returns the calls that were made and found equal.

    In LangGraph parallel tasks race for an answer that has no id, so it gets several tries to
    agree. Perdure must show the same in all of them.
    """
    ours = {}
    for _ in range(TRIES):
        made, problem = _compare_once(case, is_async, ours)
        if problem is None:
            return made
    raise AssertionError(problem)


def _compare_once(case, is_async, ours):
    made = []
    with asyncio.Runner() as runner:
        sides = [Side(name, case, runner if is_async else None) for name in PACKAGES]
        for number, call in enumerate(case.calls):
            if differs_on_purpose(call, case, sides[0]):
                continue
            outcomes = [side.perform(call, number) for side in sides]
            if beyond_compare(call, case, [outcome["error"] for outcome in outcomes]):
                break
            views = list(map(Side.view, sides, outcomes))
            assert ours.setdefault(number, views[0]) == views[0], (
                f"Call {number} is not repeatable."
            )
            if found := difference(*views):
                return made, f"Call {number}, {call}, differs at {found}"
            made.append(call)
            if parts_ways(call, case, sides[0]):
                break
    return made, None
