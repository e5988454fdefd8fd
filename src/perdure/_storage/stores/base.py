"""The store interface: every method is one operation, handed to `batch` or `abatch`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import wraps
from typing import Any, cast

from perdure._io.sync import SYNC, drive
from perdure._model import crossings
from perdure._storage.stores.items import (
    NOT_PROVIDED,
    Fields,
    GetOp,
    InvalidNamespaceError,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Namespace,
    NamespacePath,
    NotProvided,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)

_RESERVED = ".\0"  # stores written for LangGraph count on labels having neither


class BaseStore(ABC):
    """Values by namespace and key. A subclass implements `batch` and `abatch`."""

    __slots__ = ("__weakref__",)

    supports_ttl: bool = False
    ttl_config: TTLConfig | None = None
    _reserved_characters = _RESERVED

    def __init_subclass__(cls, **options: Any) -> None:
        """So that what a task reads from any store can be recorded and replayed."""
        super().__init_subclass__(**options)
        for name, gated in (("batch", _gated), ("abatch", _agated)):
            if callable(method := vars(cls).get(name)):
                setattr(cls, name, gated(method))

    @abstractmethod
    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """One result for each operation, in their order."""

    @abstractmethod
    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """One result for each operation, in their order. The async form of `batch`."""

    def get(
        self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """Returns the item with this namespace and key, or None."""
        return cast(Item | None, self.batch([_get(self, namespace, key, refresh_ttl)])[0])

    async def aget(
        self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """Returns the item with this namespace and key, or None. The async form of `get`."""
        return cast(Item | None, (await self.abatch([_get(self, namespace, key, refresh_ttl)]))[0])

    def search(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """Items in or under a namespace that pass `filter`, those nearest to `query` first."""
        op = _search(self, namespace_prefix, refresh_ttl, filter, limit, offset, query)
        return cast(list[SearchItem], self.batch([op])[0])

    async def asearch(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """Items in or under a namespace that pass `filter`, those nearest to `query` first.

        The async form of `search`.
        """
        op = _search(self, namespace_prefix, refresh_ttl, filter, limit, offset, query)
        return cast(list[SearchItem], (await self.abatch([op]))[0])

    def put(
        self,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any],
        index: Fields = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        """Add or replace an item. `index` names the fields to embed; `ttl` is in minutes."""
        self.batch([_put(self, namespace, key, value, index, ttl)])

    async def aput(
        self,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any],
        index: Fields = None,
        *,
        ttl: float | NotProvided | None = NOT_PROVIDED,
    ) -> None:
        """Add or replace an item. The async form of `put`."""
        await self.abatch([_put(self, namespace, key, value, index, ttl)])

    def delete(self, namespace: Namespace, key: str) -> None:
        """Deletes the item with this namespace and key, if there is one."""
        self.batch([PutOp(_labels(self, namespace), str(key), None)])

    async def adelete(self, namespace: Namespace, key: str) -> None:
        """Deletes the item with this namespace and key, if there is one.

        The async form of `delete`.
        """
        await self.abatch([PutOp(_labels(self, namespace), str(key), None)])

    def list_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """The namespaces that hold items, cut to `max_depth` labels. "*" matches any one label."""
        op = _listing(self, prefix, suffix, max_depth, limit, offset)
        return cast(list[Namespace], self.batch([op])[0])

    async def alist_namespaces(
        self,
        *,
        prefix: NamespacePath | None = None,
        suffix: NamespacePath | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """The namespaces that hold items, cut to `max_depth` labels.

        The async form of `list_namespaces`.
        """
        op = _listing(self, prefix, suffix, max_depth, limit, offset)
        return cast(list[Namespace], (await self.abatch([op]))[0])


# Functions and not methods, so that they cannot clash with a subclass's private names.


def _gated(batch: Any) -> Any:
    @wraps(batch)
    def through_gate(store: BaseStore, ops: Iterable[Op], *args: Any, **options: Any) -> Any:
        if (gate := crossings.store_gate()) is None:
            return batch(store, ops, *args, **options)

        async def make() -> Any:
            return batch(store, listed, *args, **options)

        return drive(gate(SYNC, listed := list(ops), make))

    return through_gate


def _agated(abatch: Any) -> Any:
    @wraps(abatch)
    async def through_gate(store: BaseStore, ops: Iterable[Op], *args: Any, **options: Any) -> Any:
        if (gate := crossings.store_gate()) is None:
            return await abatch(store, ops, *args, **options)
        from perdure._io.aio import ASYNC

        listed = list(ops)
        return await gate(ASYNC, listed, lambda: abatch(store, listed, *args, **options))

    return through_gate


def _get(store: BaseStore, namespace: Namespace, key: str, refresh: bool | None) -> GetOp:
    return GetOp(_labels(store, namespace), str(key), _refreshes(store, refresh))


def _search(store: BaseStore, prefix: Namespace, refresh: bool | None, *rest: Any) -> SearchOp:
    return SearchOp(_labels(store, prefix), *rest)._replace(refresh_ttl=_refreshes(store, refresh))


def _put(
    store: BaseStore, namespace: Namespace, key: str, value: Any, index: Fields, ttl: Any
) -> PutOp:
    namespace = _labels(store, namespace)
    if not namespace:
        raise InvalidNamespaceError("An item's namespace cannot be empty. Give it a label.")
    if namespace[0] == "langgraph":
        raise InvalidNamespaceError(f"The first label of {namespace} is reserved. Choose another.")
    if isinstance(ttl, NotProvided):
        ttl = (store.ttl_config or {}).get("default_ttl")
    elif ttl is not None and not store.supports_ttl:
        raise NotImplementedError(
            f"TTL is not supported by {type(store).__name__}. Omit `ttl`, or change the store."
        )
    return PutOp(namespace, str(key), value, index, ttl)


def _listing(store: BaseStore, prefix: Any, suffix: Any, *rest: Any) -> ListNamespacesOp:
    ends = (MatchCondition("prefix", prefix), MatchCondition("suffix", suffix))
    given = tuple(end._replace(path=_labels(store, end.path)) for end in ends if end.path)
    return ListNamespacesOp(given, *rest)


def _refreshes(store: BaseStore, asked: bool | None) -> bool:
    return (store.ttl_config or {}).get("refresh_on_read", True) if asked is None else asked


def _labels(store: BaseStore, namespace: Any) -> Namespace:
    return checked_labels(namespace, store._reserved_characters)


def checked_labels(namespace: Any, reserved: str = _RESERVED) -> Namespace:
    if not isinstance(namespace, tuple | list):
        raise InvalidNamespaceError(
            f"A namespace is a tuple of labels, and {namespace!r:.100} is not. "
            'One label needs its comma: ("users",).'
        )
    for label in namespace:
        if not isinstance(label, str):
            problem = f"must be strings, and this is of type {type(label).__name__}"
        elif not label:
            problem = "cannot be empty strings"
        elif found := [character for character in reserved if character in label]:
            problem = "cannot contain " + ("periods" if found[0] == "." else "NUL")
        else:
            continue
        raise InvalidNamespaceError(
            f"Invalid label {label!r:.100} in {namespace!r:.200}. Namespace labels {problem}."
        )
    return tuple(namespace)


def validate_op_namespace(op: Op) -> None:
    """Check the labels of an operation that was handed straight to `batch`."""
    if isinstance(op, ListNamespacesOp):
        for condition in op.match_conditions or ():
            checked_labels(condition.path)
    else:
        checked_labels(op[0])
