"""Which key a saver, a store or a cache writes to its database with.

Its own, if its `serde` encrypts. Otherwise that of PERDURE_ENCRYPTION_KEY. Failing that, a store or
a cache takes the key of its graph's saver, or of an open saver of the same database. Whatever is
still without a key adds nothing to a database whose newest thread is encrypted.
"""

from __future__ import annotations

import os
from copy import copy
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from perdure._model.errors import StorageError
from perdure._storage.blobs import HEAD, looks_encrypted
from perdure._storage.interop.serde import SerializerProtocol, custom

if TYPE_CHECKING:
    from perdure._storage.sql import Database

VARIABLE = "PERDURE_ENCRYPTION_KEY"

_REMEMBERED = 1.0  # seconds for which a look at the database holds
_NEWEST_THREAD = (
    f"SELECT substr(body, 1, {HEAD}) FROM perdure_checkpoints "
    "ORDER BY thread DESC, ns DESC, id DESC LIMIT 1"
)
_NEWEST_ITEM = f"SELECT substr(body, 1, {HEAD}) FROM perdure_items ORDER BY id DESC LIMIT 1"
_NEWEST = {"perdure_checkpoints": _NEWEST_THREAD, "perdure_items": _NEWEST_ITEM}

_of_savers: WeakKeyDictionary[Database, SerializerProtocol] = WeakKeyDictionary()


def encrypts(serde: object) -> bool:
    return hasattr(serde, "cipher")


class Key:
    """`table` is where its owner's own rows can show that the database is encrypted."""

    def __init__(self, database: Database, given: SerializerProtocol | None, table: str) -> None:
        self._db, self._given, self._tables = database, given, {"perdure_checkpoints", table}
        self.serde = given
        if VARIABLE in os.environ and not encrypts(given):
            from perdure._storage.encryption import Encryption

            self.serde = _around(Encryption.from_env(), given)
        self._may_borrow = not encrypts(self.serde)
        self._lender: Any = None
        self._is_missing, self._look_at = False, 0.0

    def offer(self) -> None:
        """To the stores and caches of the same database, for as long as it is open."""
        if self.serde is not None and encrypts(self.serde):
            _of_savers[self._db] = self.serde

    def current(self) -> SerializerProtocol | None:
        if _of_savers and not encrypts(self.serde):
            here = [ref() for ref in _of_savers.keyrefs()]
            found = [db for db in here if db and not db.closed and db.place == self._db.place]
            if not all(_follows(_of_savers[found[-1]], _of_savers[db]) for db in found):
                raise self._unclear()
            if found:
                self.borrow(_of_savers[found[-1]])
        return self.serde

    def borrow(self, serde: Any) -> None:
        if not self._may_borrow or serde is self._lender or not encrypts(serde):
            return
        if self._lender is None or _follows(serde, self._lender):
            self.serde, self._lender = _around(serde, self._given), serde
        elif not _follows(self._lender, serde):
            raise self._unclear()

    def _unclear(self) -> ValueError:
        return ValueError(
            f"The store or cache on {self._db.where} is used beside savers with different keys, "
            "and has none of its own. Pass it serde=Encryption(key)."
        )

    def is_missing(self) -> bool:
        """Whether this would write in the clear where others encrypt. It blocks."""
        if encrypts(self.serde):
            return False
        if monotonic() >= self._look_at:
            tables = self._tables & _NEWEST.keys() & self._db.tables()
            heads = [head for table in tables for (head,) in self._db.query(_NEWEST[table])]
            self._is_missing = any(map(looks_encrypted, heads))
            self._look_at = monotonic() + _REMEMBERED
        return self._is_missing

    def refusal(self) -> StorageError:
        return StorageError(
            f"{self._db.where} is encrypted, and no key was given, so this would be stored in the "
            f"clear. Nothing was changed. Set {VARIABLE}, or pass serde=Encryption(key)."
        )


def _around(encrypted: Any, inner: SerializerProtocol | None) -> SerializerProtocol:
    """What encrypts as `encrypted` does, after a serializer of the user's own."""
    whole: SerializerProtocol = copy(encrypted)
    if custom(inner) is not None:
        vars(whole)["serde"] = inner
    return whole


def _follows(new: Any, old: Any) -> bool:
    """Whether `new` reads what `old` writes."""
    try:
        return bool(new.cipher.decrypt(*old.cipher.encrypt(b"probe")) == b"probe")
    except Exception:
        return False
