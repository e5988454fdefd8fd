"""A run's context and config, kept for whoever goes on with it, but never their secrets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from perdure._model.errors import DamagedRecordError
from perdure._model.secrets import holds_password, looks_secret
from perdure._model.withheld import WITHHELD_CONTEXT
from perdure._storage.blobs import Damaged, seal, unseal
from perdure._storage.codec.freeze import Freezer, Serializer, Unstorable
from perdure._storage.codec.thaw import Thawer
from perdure._storage.codec.trees import ENUM, FOREIGN, MALFORMED, OBJECT, TUPLE, VALUE, Tree

WITHHELD = b""  # there was a context, and it is not stored


def dump(context: Any, freezer: Freezer, serde: Serializer | None) -> bytes | None:
    if context is None or context is WITHHELD_CONTEXT:
        return None if context is None else WITHHELD
    return WITHHELD if (tree := _to_store(context, freezer)) is None else seal(tree, serde)


def dump_settings(
    settings: Mapping[str, Any], freezer: Freezer, serde: Serializer | None
) -> bytes | None:
    """Entries of `configurable` that cannot be kept are listed by name under "withheld"."""
    if not settings:
        return None
    kept = dict(settings)
    for part in kept.keys() & {"configurable", "metadata"}:
        if _to_store(given := dict(settings[part]), freezer) is not None:
            kept[part] = given
            continue
        kept[part] = {k: v for k, v in given.items() if _to_store({k: v}, freezer)}
        if part == "configurable" and len(kept[part]) < len(given):
            kept["withheld"] = [str(key) for key in given if key not in kept[part]]
    return seal(freezer.freeze(kept), serde)


def _to_store(value: Any, freezer: Freezer) -> Tree:
    """None if it holds a secret, or cannot be stored."""
    try:
        return None if holds_secret(tree := freezer.freeze(value)) else tree
    except (Unstorable, TypeError):
        return None


def load(blob: bytes | None, thawer: Thawer, serde: Serializer | None) -> Any:
    try:
        return thawer.thaw(unseal(blob, serde)) if blob else None
    except (Damaged, *MALFORMED) as error:
        raise DamagedRecordError(
            f"The thread's stored context is damaged: {error}. Pass context= to go on without it."
        ) from error


def holds_secret(tree: Tree) -> bool:
    return any(map(_is_secret, _parts(tree)))


def _parts(tree: Tree) -> Iterator[Tree]:
    queue = [tree]
    for part in queue:
        yield part
        if type(part) is list:
            queue += part
        elif type(part) is dict:
            queue += map(list, part.items())


def _is_secret(part: Tree) -> bool:
    if type(part) in (str, bytes):
        return holds_password(part)
    if type(part) is not list or len(part) < 2:
        return False
    if part[0] == FOREIGN or (part[0] == VALUE and part[1].startswith("pydantic.Secret")):
        return True  # nobody can look into the first, and the second says so itself
    # A name and its value: an entry of a dict, or a pair such as an HTTP header.
    pair = part[1:] if part[0] == TUPLE else part
    return len(pair) == 2 and pair[1] is not None and any(map(looks_secret, _names(pair[0])))


def _names(key: Tree) -> list[str]:
    if type(key) is list and key[:1] in ([ENUM], [OBJECT]):  # an enum, or a subclass of str
        return [name for name in key[2:] if type(name) is str]
    if type(key) is bytes:
        key = key.decode("latin-1")
    # A sentence is no name, even if it speaks of passwords.
    return [key] if type(key) is str and key.count(" ") < 4 else []
