"""The store interface."""

from perdure._storage.stores.base import BaseStore, validate_op_namespace
from perdure._storage.stores.items import (
    NOT_PROVIDED,
    AEmbeddingsFunc,
    EmbeddingsFunc,
    GetOp,
    IndexConfig,
    InvalidNamespaceError,
    Item,
    ListNamespacesOp,
    MatchCondition,
    NamespaceMatchType,
    NamespacePath,
    NotProvided,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)
from perdure._storage.stores.paths import get_text_at_path, tokenize_path

__all__ = [
    "NOT_PROVIDED",
    "AEmbeddingsFunc",
    "BaseStore",
    "EmbeddingsFunc",
    "GetOp",
    "IndexConfig",
    "InvalidNamespaceError",
    "Item",
    "ListNamespacesOp",
    "MatchCondition",
    "NamespaceMatchType",
    "NamespacePath",
    "NotProvided",
    "Op",
    "PutOp",
    "Result",
    "SearchItem",
    "SearchOp",
    "TTLConfig",
    "get_text_at_path",
    "tokenize_path",
    "validate_op_namespace",
]


def __getattr__(name: str) -> object:
    if name not in ("Embeddings", "ensure_embeddings"):  # these two load langchain-core
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from perdure.store.base import embed

    return getattr(embed, name)
