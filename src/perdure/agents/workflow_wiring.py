"""What a workflow's edges imply: which of them close loops, and which join waits for which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from perdure._model.constants import END, START

Edge = tuple[str, str]


class Wiring:
    def __init__(self, edges: Sequence[Edge]) -> None:
        """`edges` holds routes too, each pair once, in the order declared."""
        self.edges = list(edges)
        self._targets: dict[str, list[str]] = {}
        self.sources: dict[str, list[str]] = {}
        for source, target in edges:
            self._targets.setdefault(source, []).append(target)
            self.sources.setdefault(target, []).append(source)
        self.reached, self._loops = self._walk()
        self.joins = [
            node
            for node, sources in self.sources.items()
            if node != END and sum((source, node) not in self._loops for source in sources) > 1
        ]
        bodies = {edge: self._body(edge) for edge in self._loops}
        self._before = {join: self._upstream(join, bodies) for join in self.joins}

    def _walk(self) -> tuple[set[str], set[Edge]]:
        """The nodes that START leads to, and the edges that go back to a node on the way there."""
        seen, loops = {START}, set()
        path = {START: iter(self._targets.get(START, ()))}
        while path:
            node = next(reversed(path))
            target = next(path[node], None)
            if target is None:
                del path[node]
            elif target in path:
                loops.add((node, target))
            elif target not in seen:
                seen.add(target)
                path[target] = iter(self._targets.get(target, ()))
        return seen, loops

    def _leading_to(self, node: str, without: Iterable[Edge]) -> set[str]:
        closed, found, queue = set(without), {node}, [node]
        for target in queue:
            for source in self.sources.get(target, ()):
                if source not in found and (source, target) not in closed:
                    found.add(source)
                    queue.append(source)
        return found

    def _body(self, loop: Edge) -> set[str]:
        tail, head = loop
        return {head} | self._leading_to(tail, [(source, head) for source in self.sources[head]])

    def _upstream(self, join: str, bodies: dict[Edge, set[str]]) -> set[str]:
        """What can still send to `join` in this lap of each loop that it is in."""
        next_laps = [edge for edge, body in bodies.items() if join in body]
        return self._leading_to(join, next_laps) - {join}

    def ready(self, holding: Sequence[str]) -> list[str]:
        """Those of the joins that hold values which no other of them can still send to."""
        free = [join for join in holding if self._before[join].isdisjoint(holding)]
        return free or list(holding[:1])  # loops that enter each other's middle have no order
