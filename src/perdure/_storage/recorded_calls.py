"""The calls of a recorded run, stored among the records of their step.

A call's messages and tools are ranges of the lists that the step's state holds. What the state
lacks, such as instructions and tools, goes into the next checkpoint's hidden list `SENT`, for the
calls after it to refer to. The root graph's state has that list exactly if its run was recorded.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from msgspec import convert

from perdure._model.crossings import CallError, Kind, RecordedCall
from perdure._model.fingerprints import plain
from perdure._model.records import ModelCall
from perdure._storage.bodies import Body
from perdure._storage.codec.freeze import Freezer, Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import MODEL, Tree, is_list, pack, same
from perdure._storage.dedup import SENT, Document, expand, share
from perdure._storage.tracker import Chain

CALL = "\x00"  # and a number make the key of a call. No task's begins so

_KEPT = 2**15  # bytes of `SENT`, beyond which what the last calls did not use is dropped
_LAST_CALLS = 4  # of a step, whose parts are passed on
_MOST_ITEMS = 10**6
_REPEATING = ("model", "run")  # the kinds whose requests recur

# Either [key, start, stop], or one item.
Parts = list[list[Any]]


class Frozen(NamedTuple):
    """A call as trees, which is yet to be tied to a step."""

    head: list[Tree]
    lists: list[list[Tree]]  # the request, the messages and the tools
    outcome: list[Tree]


def frozen(call: RecordedCall, freezer: Freezer, state: Chain | None) -> Frozen:
    def tree(value: Any) -> Tree:
        try:
            return freezer.freeze(value)
        except Unstorable:
            return freezer.freeze(plain(value))

    known = _stored_trees(state) if state and call.messages else {}
    messages = [known.get(id(one)) or tree(one) for one in call.messages]
    try:
        result, is_lost = freezer.freeze([call.result, [*map(list, call.writes)]]), False
    except Unstorable:
        result, is_lost = [None, []], True
    flags = call.is_first + 2 * call.is_inner + 4 * is_lost
    times = [round(call.at * 1000), round(call.seconds * 1000)]
    head = [call.kind, call.name, call.node, call.place, flags, *times, list(call.usage or ())]
    outcome = [*result, tree(list(call.error or ())), tree(list(call.asked))]
    # Tools are JSON data, and so their own trees. Most are those of the call before.
    sent = state.document.get(SENT, ()) if state and call.tools else ()
    earlier = {pack(one): one for one in sent if type(one) is dict}
    tools = [(earlier and earlier.get(_packed(one))) or tree(one) for one in call.tools]
    return Frozen(tree(head), [[tree(call.request)], messages, tools], outcome)


def _packed(value: Any) -> bytes:
    try:
        return pack(value)
    except Exception:
        return b""


def _stored_trees(state: Chain) -> dict[int, Tree]:
    """Of the items of the state's lists that nothing has edited, by their identities."""
    found: dict[int, Tree] = {}
    for key, seen in [*state.seen.items()]:
        if _holds_models(trees := state.document[key]) and seen.watch.intact():
            found.update(zip(map(id, seen.value), trees, strict=False))
    return found


def _holds_models(tree: Tree) -> bool:
    return is_list(tree) and bool(tree) and _is_model(tree[-1])


def _is_model(tree: Tree) -> bool:
    return type(tree) is list and tree[:1] == [MODEL]


def tied(call: Frozen, document: Document) -> Body:
    sources = {SENT: document.get(SENT, [])}
    if call.lists[1]:
        sources |= {key: tree for key, tree in document.items() if _holds_models(tree)}
    places: dict[Hashable, list[tuple[str, int]]] = {}
    for key, trees in sources.items():
        for n, tree in enumerate(trees):
            places.setdefault(_mark(tree), []).append((key, n))
    lists = [_ranges(trees, sources, places) for trees in call.lists]
    is_new = call.head[0] == "model"  # whose reply repeats nothing of the state
    return {"call": [call.head, lists, call.outcome if is_new else share(call.outcome, document)]}


def _mark(tree: Tree) -> Hashable:
    """Equal for equal trees, and quick for a message."""
    fields = tree[2] if _is_model(tree) else None
    if type(fields) is dict and type(id := fields.get("id") or fields.get("content")) is str:
        return id
    return pack(tree)


def _ranges(trees: Sequence[Tree], sources: Document, places: dict[Hashable, Any]) -> Parts:
    parts: Parts = []
    for tree in trees:
        key, _, stop = parts[-1] if parts and len(parts[-1]) == 3 else (SENT, 0, _MOST_ITEMS)
        if stop < len(sources[key]) and sources[key][stop] is tree:
            parts[-1][2] += 1
            continue
        bare = _without_id(tree)
        like = ((k, n, one) for one in (tree, bare) for k, n in places.get(_mark(one), ()))
        found = ([k, n, n + 1] for k, n, one in like if same(sources[k][n], one))
        if (part := next(found, [bare]))[:2] == [key, stop]:
            parts[-1][2] += 1
        else:
            parts.append(part)
    return parts


def _without_id(tree: Tree) -> Tree:
    """LangChain gives a new one to each message that is made for a call."""
    if _is_model(tree) and type(tree[2]) is dict and tree[2].get("id"):
        return [*tree[:2], {**tree[2], "id": None}, *tree[3:]]
    return tree


def passed_on(sent: list[Tree], records: Body) -> list[Tree]:
    """`sent`, for the checkpoint after a step with these records."""
    calls = [tree["call"] for _, tree in _in_order(records)]
    last = [lists for head, lists, _ in calls if head[0] in _REPEATING][-_LAST_CALLS:]
    parts = [*chain.from_iterable(chain.from_iterable(last))]
    fresh = {pack(part[0]): part[0] for part in parts if len(part) == 1}
    if not fresh:
        return sent
    ranges = (range(*part[1:]) for part in parts if len(part) == 3 and part[0] == SENT)
    used = [sent[n] for n in sorted({*chain.from_iterable(ranges)})]
    is_full = len(pack(sent)) > _KEPT + 2 * len(pack(used))
    return [*(used if is_full else sent), *fresh.values()]


def next_key(records: Body) -> str:
    """Records are only ever added, so their count has not been a call's number yet."""
    return f"{CALL}{len(records)}"


def _in_order(records: Body) -> list[tuple[int, Body]]:
    calls = ((int(key[1:]), tree) for key, tree in records.items() if key.startswith(CALL))
    return sorted(calls, key=lambda call: call[0])


def thawed(records: Body, document: Document, thawer: Thawer) -> Iterator[RecordedCall]:
    """A step's calls, in the order in which they ended."""
    shape = tuple[Kind, str, str, str, int, int, int, list[Any]]
    for _, tree in _in_order(records):
        head, lists, outcome = tree["call"]
        kind, name, node, place, flags, at, took, usage = convert(thawer.thaw(head), shape)
        (request,), messages, tools = (thawer.thaw(_items(parts, document)) for parts in lists)
        result, writes, error, asked = thawer.thaw(expand(outcome, document))
        yield RecordedCall(
            *(kind, name, node, at / 1000, took / 1000, request, messages, tools, result, place),
            is_first=bool(flags & 1),
            is_inner=bool(flags & 2),
            usage=convert(usage, ModelCall) if usage else None,
            error=convert(error, CallError) if error else None,
            asked=list(asked),
            writes=convert(writes, list[tuple[str, Any]]),
            is_lost=bool(flags & 4),
        )


def _items(parts: Iterable[list[Any]], document: Document) -> list[Tree]:
    items: list[Tree] = []
    for part in parts:
        items += part if len(part) == 1 else document[part[0]][part[1] : part[2]]
        if len(items) > _MOST_ITEMS:
            raise ValueError("a recorded call has too many parts")
    return items
