"""What a store is asked, and what it answers."""

from __future__ import annotations

import builtins
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypedDict

from perdure._model.errors import PerdureError
from perdure._storage.codec.classes import register

Namespace = tuple[str, ...]
NamespacePath = tuple[str, ...]
"""A prefix or a suffix for `list_namespaces`, in which "*" stands for any one label."""
NamespaceMatchType = Literal["prefix", "suffix"]
"""The end of a namespace at which a `MatchCondition` applies."""
Fields = Literal[False] | list[str] | None
EmbeddingsFunc = Callable[[Sequence[str]], list[list[float]]]
"""A function for an index's `embed`, which returns one vector for each text."""
AEmbeddingsFunc = Callable[[Sequence[str]], Awaitable[list[list[float]]]]
"""An async function for an index's `embed`, which returns one vector for each text."""


class InvalidNamespaceError(PerdureError, ValueError):
    """A store was given a namespace that it cannot hold. The message says why."""


class NotProvided:
    """The type of the default that tells an omitted argument from None."""

    def __bool__(self) -> Literal[False]:
        return False

    def __repr__(self) -> str:
        return "NOT_PROVIDED"


NOT_PROVIDED = NotProvided()
"""The default of `ttl`, which means the store's `default_ttl`. None means that there is no end."""


class Item:
    """A stored value, with its address and times."""

    __slots__ = ("created_at", "key", "namespace", "updated_at", "value")

    def __init__(
        self,
        *,
        value: builtins.dict[str, Any],
        key: str,
        namespace: Sequence[str],
        created_at: datetime | str,
        updated_at: datetime | str,
    ) -> None:
        self.namespace, self.key, self.value = tuple(namespace), key, value
        self.created_at, self.updated_at = _moment(created_at), _moment(updated_at)

    def dict(self) -> builtins.dict[str, Any]:
        """Returns the item as a dict, with its times as ISO 8601 text."""
        address = {"namespace": list(self.namespace), "key": self.key, "value": self.value}
        return address | {t: getattr(self, t).isoformat() for t in ("created_at", "updated_at")}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Item):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in Item.__slots__)

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))

    def __repr__(self) -> str:
        return "Item(" + ", ".join(f"{name}={v!r}" for name, v in self.dict().items()) + ")"


class SearchItem(Item):
    """An item that a search found. The higher its `score`, the nearer it is to the query."""

    __slots__ = ("score",)

    def __init__(
        self,
        namespace: Sequence[str],
        key: str,
        value: builtins.dict[str, Any],
        created_at: datetime | str,
        updated_at: datetime | str,
        score: float | None = None,
    ) -> None:
        super().__init__(
            namespace=namespace, key=key, value=value, created_at=created_at, updated_at=updated_at
        )
        self.score = score

    def dict(self) -> builtins.dict[str, Any]:
        """Returns the item as a dict, with its `score`."""
        return super().dict() | {"score": self.score}


register(Item)  # so that a task's reads can be recorded
register(SearchItem)


def _moment(given: datetime | str) -> datetime:
    return datetime.fromisoformat(given) if isinstance(given, str) else given


class GetOp(NamedTuple):
    """An operation for `batch` that reads one item, as `get` does."""

    namespace: Namespace
    key: str
    refresh_ttl: bool = True


class SearchOp(NamedTuple):
    """An operation for `batch` that finds items, as `search` does."""

    namespace_prefix: Namespace
    filter: dict[str, Any] | None = None
    limit: int = 10
    offset: int = 0
    query: str | None = None
    refresh_ttl: bool = True


class MatchCondition(NamedTuple):
    """A prefix or a suffix that the namespaces of a `ListNamespacesOp` must have."""

    match_type: NamespaceMatchType
    path: NamespacePath


class ListNamespacesOp(NamedTuple):
    """An operation for `batch` that lists namespaces, as `list_namespaces` does."""

    match_conditions: tuple[MatchCondition, ...] | None = None
    max_depth: int | None = None
    limit: int = 100
    offset: int = 0


class PutOp(NamedTuple):
    """An operation for `batch` that stores an item, or deletes it if `value` is None."""

    namespace: Namespace
    key: str
    value: Mapping[str, Any] | None  # None deletes
    index: Fields = None  # type: ignore[assignment]
    ttl: float | None = None  # minutes


Op = GetOp | SearchOp | PutOp | ListNamespacesOp
"""Any operation that a store's `batch` takes."""
Result = Item | list[Item] | list[SearchItem] | list[Namespace] | None
"""What `batch` returns for one operation: an item, a list of items or of namespaces, or None."""


class TTLConfig(TypedDict, total=False):
    """When a store's items expire, and how often they are swept. Times are in minutes."""

    default_ttl: float | None  # minutes
    refresh_on_read: bool
    omit_expired: bool
    sweep_interval_minutes: float | None


class IndexConfig(TypedDict, total=False):
    """How a store embeds items for semantic search: the embedder, its size and the fields."""

    dims: int
    embed: Any  # a LangChain `Embeddings`, a function of a list of texts, or "provider:model"
    fields: list[str] | None
    distance_type: Literal["cosine", "l2", "inner_product"]
