"""A run's context, kept for a resume that brings none, unless that would store a secret."""

from __future__ import annotations

from typing import Any

from perdure._model.errors import DamagedRecordError
from perdure._model.secrets import looks_secret
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec.freeze import Freezer, Serializer, Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import FOREIGN, MAP, VALUE, Tree

WITHHELD = b""  # there was a context, and it is not stored


def dump(context: Any, freezer: Freezer, serde: Serializer | None) -> bytes | None:
    if context is None:
        return None
    try:
        tree = freezer.freeze(context)
    except (Unstorable, TypeError):
        return WITHHELD
    return WITHHELD if _holds_secret(tree) else seal(tree, serde)


def load(blob: bytes | None, thawer: Thawer, serde: Serializer | None) -> Any:
    try:
        return thawer.thaw(unseal(blob, serde)) if blob else None
    except Damaged as error:
        raise DamagedRecordError(
            f"The thread's stored context is damaged: {error}. Pass context= to go on without it."
        ) from error


def _holds_secret(tree: Tree) -> bool:
    if type(tree) is dict:
        return any(_is_secret(name, item) for name, item in tree.items())
    if type(tree) is not list or not tree:
        return False
    if tree[0] == MAP:
        return any(_is_secret(name, item) for name, item in tree[1:])
    if tree[0] == FOREIGN or (tree[0] == VALUE and tree[1].startswith("pydantic.Secret")):
        return True  # nobody can look into the first, and the second says so itself
    return any(map(_holds_secret, tree))


def _is_secret(name: Tree, item: Tree) -> bool:
    return (type(name) is str and item is not None and looks_secret(name)) or _holds_secret(item)
