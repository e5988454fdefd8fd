"""Descriptions of random graphs, and how to build one with Perdure or with LangGraph.

Every node writes a word made of its name and a digest of what it read, so a wrong input, a lost
write or a repeated one shows in all later state. A description's repr is Python that rebuilds it.
"""

import operator
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Annotated, TypedDict
from zlib import crc32

LETTERS = "cafbed"  # so that the order of adding nodes is not that of their names
KEPT = 24  # words in a log: a subgraph hands back its caller's words, which doubles them


class Described:
    def __repr__(self):
        given = [f for f in fields(self) if getattr(self, f.name) != f.default]
        arguments = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in given)
        return f"{type(self).__name__}({arguments})"


@dataclass(frozen=True, repr=False)
class Node(Described):
    name: str
    edges: tuple = ()
    branches: tuple = ()  # its router picks one of these, by the state
    sends: tuple = ()
    back: str | None = None  # where it loops to while there is fuel
    commands: bool = False  # it routes with Command(goto=), not with a router
    defer: bool = False
    asks: int = 0
    writes: str = "append"  # or "nothing", "overwrite", "last", or "parent" for a parent Command
    graph: "Graph | None" = None
    wraps: bool = False  # a function calls `graph`, which is otherwise the node itself
    children: tuple = ()  # a @task for each, which asks that many questions
    flaky: bool = False  # every other attempt fails, and is retried
    breaks: bool = False  # likewise, with no retry
    edits: bool = False  # it changes nested state in place


@dataclass(frozen=True, repr=False)
class Graph(Described):
    nodes: tuple
    entries: tuple = ()  # beside the first node
    joins: tuple = ()  # (sources, target)
    before: tuple = ()
    after: tuple = ()
    checkpointer: bool | None = None  # as a subgraph
    in_place: bool = False  # its log's reducer changes the old list

    def walk(self):
        yield self
        for node in self.nodes:
            if node.graph:
                yield from node.graph.walk()

    def unsaved(self, inside=False):
        """The names of the nodes, at any depth, that run where no checkpoints are kept."""
        inside = inside or self.checkpointer is False
        names = {node.name for node in self.nodes if inside}
        return names.union(*(node.graph.unsaved(inside) for node in self.nodes if node.graph))

    @property
    def serial(self):
        """Whether each of its steps has one task."""
        fans = (len(n.edges) + bool(n.branches or n.back) > 1 or n.sends for n in self.nodes)
        return not (self.entries or self.joins or any(fans))


# Drawing. The lowest draw always means "without", so that Hypothesis shrinks to plain graphs.


def one_in(rng, n):
    return rng.randint(1, n) == n


def some(rng, items, most):
    return tuple(rng.choice(items) for _ in range(rng.randint(1, most))) if items else ()


def distinct(rng, items, most):
    return tuple(sorted(set(some(rng, items, most))))


def random_graph(rng, *, most=6, extras=False, prefix="", saved=True, alone=True):
    """`extras` adds child tasks that ask, retries and in-place changes, and leaves out errors.

    `saved` says that its checkpoints are kept, and `alone` that no two calls of it run at once.
    """
    names = [prefix + letter for letter in LETTERS[: rng.randint(1, most)]]
    serial = one_in(rng, 4)
    nodes = [_wired(rng, names, at, serial) for at in range(len(names))]
    graph = Graph(tuple(nodes), in_place=extras and one_in(rng, 2))
    if not serial:
        graph = replace(graph, entries=_entries(rng, nodes), joins=_joins(rng, names))
    if saved and one_in(rng, 4):
        graph = replace(graph, before=distinct(rng, names, 2))
    if saved and one_in(rng, 5):
        graph = replace(graph, after=distinct(rng, names, 2))
    sent = {name for node in nodes for name in node.sends}
    nodes = [_filled(rng, n, extras, saved, alone and n.name not in sent) for n in nodes]
    # A parent Command ends its graph at once, so what a sibling achieves would be a race.
    if prefix and graph.serial and not nodes[-1].graph and one_in(rng, 4):
        nodes[-1] = replace(nodes[-1], writes="parent")
    return replace(graph, nodes=tuple(nodes))


def _wired(rng, names, at, serial):
    node, later = Node(names[at]), names[at + 1 :]
    if serial:
        if one_in(rng, 5):
            return replace(node, back=rng.choice(names[: at + 1]), branches=tuple(later[:1]))
        return replace(node, edges=tuple(later[:1]))
    return replace(
        node,
        edges=() if one_in(rng, 4) else distinct(rng, later, 2),
        branches=some(rng, later, 3) if one_in(rng, 4) else (),
        sends=some(rng, later, 3) if one_in(rng, 5) else (),
        back=rng.choice(names[: at + 1]) if one_in(rng, 8) else None,
        defer=one_in(rng, 7),
    )


def _entries(rng, nodes):
    reached = {name for node in nodes for name in (*node.edges, *node.branches, *node.sends)}
    return tuple(n.name for n in nodes[1:] if n.name not in reached or one_in(rng, 8))


def _joins(rng, names):
    joins = [(distinct(rng, names[:at], 3), names[at]) for at in range(2, len(names))]
    return tuple(join for join in joins if len(join[0]) > 1 and one_in(rng, 2))


def _filled(rng, node, extras, saved, alone):
    depth = len(node.name) - 1
    if depth < 2 and one_in(rng, 3 if extras else 5):
        # Calls that share a lasting namespace at the same time would race.
        mode = rng.choice([None, None, False, True] if alone and saved else [None, False])
        kept = saved and mode is not False
        inner = random_graph(rng, most=3, extras=extras, prefix=node.name, saved=kept, alone=alone)
        # A loop's fuel is spent by a function that runs to its end.
        wraps = one_in(rng, 3) or bool(node.back)
        node = replace(node, back=None) if inner.nodes[-1].writes == "parent" else node
        node = replace(node, graph=replace(inner, checkpointer=mode), wraps=wraps)
        if not node.wraps:
            return node
    ways = ["append"] * 9 + ["nothing"] + ([] if depth or extras else ["last"])
    # Two overwrites in one step are an error, and with `extras` there must be none.
    overwrites = not depth and alone and (not extras or node.name == LETTERS[0])
    node = replace(
        node,
        commands=one_in(rng, 3),
        asks=rng.randint(1, 2) if saved and one_in(rng, 4) else 0,
        writes="overwrite" if overwrites and one_in(rng, 12) else rng.choice(ways),
    )
    if not extras:
        # LangGraph streams an update for a task that fails after an answer.
        breaks = one_in(rng, 12) and not (node.asks or node.graph)
        return replace(node, children=(0,) if one_in(rng, 12) else (), breaks=breaks)
    questions = [0, 0, 1, 2] if saved else [0]
    return replace(
        node,
        children=some(rng, questions, 3) if one_in(rng, 4) else (),
        flaky=one_in(rng, 6),
        edits=one_in(rng, 3),
    )


# Building


@cache
def library(package):
    """The public names of "perdure" or "langgraph"."""
    modules = ("graph", "types", "func", "errors", "checkpoint.memory")
    found = [import_module(f"{package}.{module}") for module in modules]
    names = "START END StateGraph Command Send Overwrite RetryPolicy interrupt task InMemorySaver"
    return SimpleNamespace(
        **{n: next(getattr(m, n) for m in found if hasattr(m, n)) for n in names.split()}
    )


def appended(old, new):
    return (old + new)[-KEPT:]


def extended(old, new):
    old.extend(new)
    del old[:-KEPT]
    return old


def boxed(old, new):
    return old or new


@cache
def schema(depth, in_place):
    """Graphs share `log` with their subgraphs, and keep the other keys to themselves."""
    keys = {
        "log": Annotated[list, extended if in_place else appended],
        f"fuel{depth}": Annotated[int, operator.add],
        f"box{depth}": Annotated[dict, boxed],
    }
    return TypedDict(f"State{depth}", keys if depth else {**keys, "last": str, "turn": int})


def digest(state):
    read = sorted((key, value) for key, value in state.items() if not key.startswith("box"))
    return crc32(repr(read).encode())


class Flake(Exception):
    pass


class Watcher:
    """Told what nodes do. This one lets them run straight through."""

    async def dawdle(self):
        pass

    def read(self, node_name, words):
        pass

    async def reach_out(self, node_name, word):
        """Returns the words that the node has heard from the world outside."""
        return []

    def answered(self, question):
        pass

    def finished(self, word):
        pass

    def fails(self, word):
        return False

    def edit(self, box, word):
        pass


def finish(coroutine):
    """The result of a coroutine that never waits."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a sync node waited")


class Builder:
    def __init__(self, package, is_async, watcher=None):
        self.lib, self.is_async, self.watcher = library(package), is_async, watcher or Watcher()

    def compile(self, graph, checkpointer, **options):
        lib, first = self.lib, graph.nodes[0].name
        builder = lib.StateGraph(schema(len(first) - 1, graph.in_place))
        for node in graph.nodes:
            retry = lib.RetryPolicy(initial_interval=0, jitter=False, retry_on=Flake)
            policy = retry if node.flaky else None
            builder.add_node(node.name, self._action(node), defer=node.defer, retry_policy=policy)
        for name in (first, *graph.entries):
            builder.add_edge(lib.START, name)
        for node in graph.nodes:
            for target in node.edges:
                builder.add_edge(node.name, target)
            if (node.branches or node.sends or node.back) and not node.commands:
                builder.add_conditional_edges(node.name, self._router(node))
        for sources, target in graph.joins:
            builder.add_edge(list(sources), target)
        return builder.compile(
            checkpointer,
            interrupt_before=list(graph.before),
            interrupt_after=list(graph.after),
            **options,
        )

    def _either(self, body):
        return body if self.is_async else lambda state: finish(body(state))

    def _router(self, node):
        async def route(state):
            return self._targets(node, state) or self.lib.END

        # After a parent Command, LangGraph can call only a sync router.
        return (lambda state: finish(route(state))) if node.graph else self._either(route)

    def _targets(self, node, state):
        seen = digest(state)
        # A Send's task has no fuel in its input, and so cannot loop by Command.
        if node.back and state.get(f"fuel{len(node.name) - 1}", -9) > -2:
            return [node.back]
        targets = [node.branches[seen % len(node.branches)]] if node.branches else []
        for n, name in enumerate(node.sends):
            targets.append(self.lib.Send(name, {"log": [f"{node.name}>{n}.{seen:x}"]}))
        return targets

    def _action(self, node):
        inner = node.graph and self.compile(node.graph, node.graph.checkpointer)
        if inner and not node.wraps:
            return inner

        async def act(state):
            word = f"{node.name}.{digest(state):x}"
            self.watcher.read(node.name, state["log"])
            await self.watcher.dawdle()
            heard = await self.watcher.reach_out(node.name, word)
            heard += await self._children(node, word)
            self.watcher.read(node.name, heard)
            if inner:
                given = {"log": [f"{word}>"]}
                output = await inner.ainvoke(given) if self.is_async else inner.invoke(given)
                heard.append(f"{digest(output):x}")
            heard += self._ask(word, node.asks)
            if (node.flaky or node.breaks) and self.watcher.fails(word):
                raise Flake(word)
            await self.watcher.dawdle()
            result = self._result(node, state, [*heard, word])
            self.watcher.finished(word)
            return result

        return self._either(act)

    def _ask(self, word, times):
        answers = []
        for question in (f"{word}?{n}" for n in range(times)):
            answers.append(self.lib.interrupt(question))
            self.watcher.answered(question)
        return answers

    async def _work(self, word, asks):
        await self.watcher.dawdle()
        heard = self._ask(word, asks)
        self.watcher.finished(word)
        return " ".join([*heard, word])

    async def _children(self, node, word):
        async def child(call):
            return await self._work(*call)

        if not node.children:
            return []
        start = self.lib.task(name="child")(self._either(child))
        futures = [start((f"child.{n}.{word}", asks)) for n, asks in enumerate(node.children)]
        return [await future if self.is_async else future.result() for future in futures]

    def _result(self, node, state, words):
        lib, depth = self.lib, len(node.name) - 1
        if node.writes == "parent":
            return lib.Command(graph=lib.Command.PARENT, update={"log": words})
        update = {} if node.writes == "nothing" else {"log": words}
        if node.writes == "overwrite":
            update["log"] = lib.Overwrite(words)
        if node.writes == "last":
            update["last"] = words[-1]
        if node.back:
            update[f"fuel{depth}"] = -1
        if node.edits and state.get(f"box{depth}"):
            self.watcher.edit(state[f"box{depth}"], words[-1])
        elif node.edits:
            update[f"box{depth}"] = {"rows": [{"words": [], "flag": 1}], "order": {"x": 0, "y": 0}}
        if node.commands:
            return lib.Command(update=update or None, goto=self._targets(node, state))
        return update or None
