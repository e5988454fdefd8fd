"""Bounds what references expand to. A few dozen damaged rows could each double the state."""

from __future__ import annotations

from perdure._storage.blobs import Damaged
from perdure._storage.codec.trees import MAX_RECORD, Tree
from perdure._storage.tracker import Chain

_ITEM, _CONTAINER = 8, 56  # bytes that they take in memory
_SIZED = frozenset({list, dict, str, bytes})


class Expansion:
    """Measures trees without walking any part of them twice."""

    __slots__ = ("_sizes", "most")

    def __init__(self, most: int = 4 * MAX_RECORD) -> None:
        self.most = most  # bytes of memory; the default allows a whole state, and a copy of it
        self._sizes: dict[int, tuple[int, Tree]] = {}

    def grown(self, chain: Chain, referred: list[Tree], source: Chain) -> int:
        """The size of `chain`'s state with these parts of `source`'s.

        An estimate that takes each part for the whole does, until it comes near the limit.
        """
        size = max(chain.size, chain.cost) + len(referred) * max(source.size, source.cost)
        is_far = (_ITEM + _CONTAINER) * size <= self.most
        return size if is_far else self.check([chain.document, *referred])

    def check(self, trees: list[Tree]) -> int:
        if (size := sum(map(self._size, trees))) > self.most:
            raise Damaged(f"its references expand to more than {self.most >> 20} MB")
        return size

    def _size(self, tree: Tree) -> int:
        kind = type(tree)
        if kind is not list and kind is not dict:
            return len(tree) if kind in _SIZED else 0
        if id(tree) not in self._sizes:
            parts = [*tree, *tree.values()] if kind is dict else tree
            flat = _SIZED.isdisjoint(map(type, parts))
            size = _CONTAINER + _ITEM * len(parts) + (0 if flat else sum(map(self._size, parts)))
            self._sizes[id(tree)] = (size, tree)
        return self._sizes[id(tree)][0]
