"""Follows a run's live state from checkpoint to checkpoint, and says what changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from perdure._model.constants import SCALARS
from perdure._storage.codec.freeze import Freezer, Unstorable, too_large
from perdure._storage.codec.identities import agree
from perdure._storage.codec.lender import Lender, is_worth_lending
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MAX_RECORD, MAX_VALUE, Tree, is_list, pack
from perdure._storage.codec.watch import Watch
from perdure._storage.dedup import SENT, Document, Found
from perdure._storage.delta import SET, Delta, appended, diff

Series = dict[str, Lender]  # by key, for one who reads many checkpoints of a thread


class _Seen(Struct):
    """A live value as it was when it was last stored."""

    value: Any  # for a list, a copy, since reducers return a new list of the same items
    watch: Watch
    lender: Lender | None = None  # where its first items are from


class Chain(Struct):
    """A checkpoint's state, and what it takes to read it from the snapshot that it builds on."""

    document: Document
    base: str = ""
    cost: int = 0  # bytes
    limit: int = 0  # the cost at which another snapshot is next considered
    size: int = 0  # a reader's high estimate of the state's bytes; see `Expansion`
    seen: dict[str, _Seen] = field(default_factory=dict)
    lenders: dict[str, Lender] = field(default_factory=dict)  # between two runs
    found: Found = field(default_factory=dict)  # see `dedup.share`

    def bare(self) -> Chain:
        """Without what only one run at a time may use."""
        return Chain(self.document, self.base, self.cost, self.limit, self.size)


class KeyUnstorable(Exception):
    def __init__(self, key: str, error: Unstorable) -> None:
        self.key = key
        self.error = error


def track(
    chain: Chain, values: Mapping[str, Any], freezer: Freezer, untouched: bool = False
) -> tuple[Document, dict[str, Delta], dict[str, _Seen]]:
    """The document of `values`, its changes from `chain`, and what to watch from now on.

    `untouched` promises that nothing has been edited in place since `chain`.
    """
    old, before, chain.seen = chain.document, chain.seen, {}
    document: Document = {}
    changes: dict[str, Delta] = {}
    seen: dict[str, _Seen] = {}
    for key, value in values.items():
        change: Delta = None
        limit = MAX_RECORD if key in old else MAX_VALUE  # many writes may add up to a value
        if type(value) is int and -(2**63) <= value < 2**64:  # as a counter is
            document[key] = value
            if type(was := old.get(key)) is not int or was != value:
                changes[key] = [SET, value]
            continue
        try:
            if type(value) in SCALARS:
                tree = value if old.get(key, old) is value else freezer.freeze(value, None, limit)
            elif key in before and _only_grew(before[key], value, untouched):
                tree, change, seen[key] = _grown(old[key], before[key], value, freezer)
                document[key] = tree
                if change:
                    changes[key] = change
                continue
            else:
                tree, seen[key] = _frozen(value, freezer, limit)
            document[key] = tree
            if change := diff(old[key], tree) if key in old else [SET, tree]:
                if type(tree) is not int and len(pack(change)) > MAX_VALUE:
                    raise too_large(value)
                changes[key] = change
        except Unstorable as error:
            raise KeyUnstorable(key, error) from None
    return document, changes, seen


def _only_grew(seen: _Seen, value: Any, untouched: bool) -> bool:
    kept = seen.value is value
    if type(seen.value) is list and type(value) is list:
        kept = len(value) >= len(seen.value) and agree(seen.value, value)
    return kept and (untouched or seen.watch.intact())


def _grown(tree: Tree, seen: _Seen, value: Any, freezer: Freezer) -> tuple[Tree, Delta, _Seen]:
    if type(value) is not list or len(value) == len(tree):
        return tree, None, seen
    added = freezer.at_once().freeze_items(value, len(tree), seen.watch, MAX_RECORD)
    return tree + added, appended(len(tree), added), _Seen(value.copy(), seen.watch, seen.lender)


def _frozen(value: Any, freezer: Freezer, limit: int) -> tuple[Tree, _Seen]:
    watch = Watch()
    if type(value) is list:
        return freezer.at_once().freeze_items(value, 0, watch, limit), _Seen(value.copy(), watch)
    return freezer.freeze(value, watch, limit), _Seen(value, watch)


def worth_keeping(chain: Chain) -> Chain:
    """`chain` for the next run: without its live values, since the run's caller may hold them.

    Decoding a long conversation is what would make each turn much slower than the last, so long
    lists get a lender.
    """
    kept = chain.bare()
    for key, seen in chain.seen.items():
        if is_worth_lending(chain.document[key]):
            kept.lenders[key] = seen.lender or Lender()
    return kept


def revive(chain: Chain, thawer: Thawer, series: Series | None = None) -> dict[str, Any]:
    """Live values for `chain` that nobody else holds. Its lenders' are watched from the start."""
    lenders, chain.lenders = chain.lenders, {}
    values = {}
    for key, tree in chain.document.items():
        if key == SENT:
            continue
        if key in lenders and is_list(tree):
            values[key] = lenders[key].lend(tree, thawer, watch := Watch())
            chain.seen[key] = _Seen(values[key].copy(), watch, lenders[key])
        elif series is not None and is_worth_lending(tree):
            values[key] = series.setdefault(key, Lender()).lend(tree, thawer)
        else:
            values[key] = thawer.thaw(tree)
    return values
