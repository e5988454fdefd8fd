"""Thaws a long list again and again, as the turns of a chat and the snapshots of a history do.

Whoever gets the items shares them with nobody. They are those of an earlier time where `Loan`
proves that this cannot be told, and else new ones from a `Template`. That is decided for a block
of items at a time, so that one message that somebody keeps does not spoil the rest.
"""

from __future__ import annotations

from itertools import compress, count, repeat
from operator import is_
from typing import Any

from perdure._storage.codec.identities import agree
from perdure._storage.codec.loan import Loan
from perdure._storage.codec.template import Template
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MODEL, Tree, is_list
from perdure._storage.codec.watch import Watch

_LONG = 32  # items
_BLOCK = 256  # items
_LOANS = 2  # of a block, since a loop holds its last result while it asks for the next
_RETRY = 32  # copies, after which a reader who gave none back gets loans again


def is_worth_lending(tree: Tree) -> bool:
    """Whether `tree` is a long list of models or dicts, by its first item."""
    if not is_list(tree) or len(tree) < _LONG:
        return False
    return type(tree[0]) is dict or (type(tree[0]) is list and tree[0][:1] == [MODEL])


class Lender:
    """For one user at a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}  # by the place of the first item

    def lend(self, trees: list[Tree], thawer: Thawer, watch: Watch | None = None) -> list[Any]:
        items: list[Any] = []
        for start in range(0, len(trees), _BLOCK):
            some, block = trees[start : start + _BLOCK], self._blocks.get(start)
            if block is None or not agree(block.trees, some):
                block = self._blocks[start] = _Block(some)
                if watch is None:  # a template pays only if these come again
                    items += map(thawer.thaw, some)
                    continue
            items += block.lend(some, thawer, watch)
        return items

    @property
    def lent_bytes(self) -> int:
        return sum(loan.size for block in self._blocks.values() for loan in block.loans)

    def write_off(self) -> None:
        """Let go of all that was lent."""
        for block in self._blocks.values():
            block.loans.clear()


class _Block:
    def __init__(self, trees: list[Tree]) -> None:
        self.trees = trees  # the most that it was asked for
        self.loans: list[Loan] = []  # the last one first
        self._template = Template()
        self._made_in_a_row = 0

    def lend(self, trees: list[Tree], thawer: Thawer, watch: Watch | None) -> list[Any]:
        self.trees = max(self.trees, trees, key=len)
        items = self._from_template(trees, thawer, watch)
        for place in [*compress(count(), map(is_, items, repeat(None)))]:
            items[place] = thawer.thaw(trees[place])
            if watch is not None:
                thawer.freezer().freeze(items[place], watch)
        return items

    def _from_template(self, trees: list[Tree], thawer: Thawer, watch: Watch | None) -> list[Any]:
        """With None for each item that does not come apart."""
        loan = self._take_back()
        # Items that were made turn by turn lie all over memory, so a full block is made once more.
        if loan is None or len(loan.items) < len(trees) == _BLOCK:
            copy, made = self._template.copy(trees, thawer), self._made_in_a_row
            self._made_in_a_row += 1
            if watch is None and made % _RETRY >= _LOANS:  # this reader keeps what it gets
                return copy.items
            (loan := Loan()).add(copy)
        elif added := trees[len(loan.items) :]:
            loan.add(Template().copy(added, thawer))
        self.loans = [loan, *self.loans[: _LOANS - 1]]
        if watch is not None:
            watch.checks.append(loan.is_unedited)
        return loan.items[: len(trees)]

    def _take_back(self) -> Loan | None:
        for loan in self.loans.copy():
            if loan.is_unheld():
                self.loans.remove(loan)
                if loan.is_as_new():
                    self._made_in_a_row = 0
                    return loan
        return None
