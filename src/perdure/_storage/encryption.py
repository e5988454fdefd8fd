"""Encryption at rest: AES-256-GCM on each record, after its delta and its compression."""

from __future__ import annotations

import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Self

from perdure._model.errors import StorageError, ThreadBusyError
from perdure._model.extras import install_command
from perdure._storage.blobs import CIPHER, Damaged, seal, serialized, unseal
from perdure._storage.interop.encrypted import EncryptedSerializer
from perdure._storage.interop.serde import custom
from perdure._storage.keys import VARIABLE
from perdure._storage.log import RowLog
from perdure._storage.retention import kind_of
from perdure._storage.served import ServerRows
from perdure._storage.stores.beside import store_beside
from perdure._storage.stores.sql import SqlShelf
from perdure._storage.tables import ALL, LAST, SEALED, STORED, ThreadRow, Upkeep, busy

_KEY, _KEY_ID, _NONCE = 32, 4, 12  # bytes
_BATCH = 100  # rows that one transaction encrypts anew


class Encryption(EncryptedSerializer):
    """A saver's `serde` that encrypts with `key`, and reads with that or any of `old_keys`.

    A key is 32 random bytes, or those as base64 or hex text. Records from before encryption was
    turned on stay readable, unless `require_encrypted` is set.
    """

    cipher: _Keys

    def __init__(
        self, key: str | bytes, *old_keys: str | bytes, require_encrypted: bool = False
    ) -> None:
        super().__init__(_Keys([_parsed(one, n) for n, one in enumerate((key, *old_keys), 1)]))
        self.require_encrypted = require_encrypted

    @classmethod
    def from_env(cls, *, require_encrypted: bool = False) -> Self:
        """With the keys in PERDURE_ENCRYPTION_KEY: separated by commas, the newest first."""
        keys = os.environ.get(VARIABLE, "").replace(",", " ").split()
        if not keys:
            raise ValueError(f"{VARIABLE} holds no key. Make one with `openssl rand -base64 32`.")
        try:
            return cls(*keys, require_encrypted=require_encrypted)
        except ValueError as error:
            raise ValueError(f"In {VARIABLE}: {error}") from None

    @staticmethod
    def new_key() -> str:
        return b64encode(os.urandom(_KEY)).decode()

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, suffix = data[0], f"+{CIPHER}"
        if kind.endswith(suffix):
            plain = self.cipher.decrypt(CIPHER, data[1])
            return self.serde.loads_typed((kind.removesuffix(suffix), plain))
        if "+" in kind and custom(self.serde) is None:
            return super().loads_typed(data)  # which names the other cipher
        if self.require_encrypted:
            raise StorageError("This value is not encrypted, and require_encrypted is set.")
        return self.serde.loads_typed(data)

    def __repr__(self) -> str:
        return f"<Encryption with key {self.cipher.newest.hex()}>"


def _parsed(key: Any, number: int) -> bytes:
    if isinstance(key, bytes) and len(key) == _KEY:
        return key
    with suppress(ValueError, AttributeError):
        text = (key.decode() if isinstance(key, bytes) else key).strip()
        is_hex = len(text) == 2 * _KEY
        raw = bytes.fromhex(text) if is_hex else b64decode(text.rstrip("=") + "=", b"-_", True)
        if len(raw) == _KEY:
            return raw
    raise ValueError(
        f"Key {number} is not {_KEY} bytes, nor those as base64 or hex. A password will not do: "
        "make a key with Encryption.new_key() or `openssl rand -base64 32`."
    )


class _Keys:
    """A ciphertext is the key's id, the nonce, and then what AES-GCM makes."""

    def __init__(self, keys: list[bytes]) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError:
            raise ImportError(f"Encryption needs: {install_command('encryption')}") from None
        self._refusal = InvalidTag
        self._by_id = {_id_of(key): AESGCM(key) for key in reversed(keys)}
        self.newest = _id_of(keys[0])

    def encrypt(self, plaintext: bytes) -> tuple[str, bytes]:
        id, nonce = self.newest, os.urandom(_NONCE)
        return CIPHER, id + nonce + self._by_id[id].encrypt(nonce, plaintext, id)

    def decrypt(self, ciphername: str, ciphertext: bytes) -> bytes:
        id, nonce = ciphertext[:_KEY_ID], ciphertext[_KEY_ID : _KEY_ID + _NONCE]
        if ciphername != CIPHER:
            raise StorageError(
                f"This thread was encrypted by another cipher, {ciphername!r:.40}. Nothing was "
                "changed. Open the database with the `serde` that wrote it."
            )
        if id not in self._by_id:
            given = ", ".join(one.hex() for one in reversed(self._by_id))
            raise StorageError(
                f"Wrong key: this thread is encrypted with the key whose id is {id.hex()}, and "
                f"the ids of those given are {given}. Nothing was changed. Give that key too, "
                "after the newest."
            )
        try:
            return self._by_id[id].decrypt(nonce, ciphertext[_KEY_ID + _NONCE :], id)
        except (self._refusal, ValueError):
            raise StorageError(
                "A record of this thread fails authentication under its own key, so it was "
                "altered after it was written. Nothing was changed. Restore a backup."
            ) from None


def _id_of(key: bytes) -> bytes:
    return sha256(b"perdure key id " + key).digest()[:_KEY_ID]


def check_latest_thread(log: RowLog) -> None:
    """Raises unless the key fits the thread used last, so that no new one gets another or none."""
    latest = [row for status in STORED for row in log.tables.threads(status, None, 1)]
    for thread in sorted(latest, key=lambda row: row.updated_at)[-1:]:
        for row in log.tables.newest(thread.thread_id, "", None, 1):
            with suppress(Damaged):
                if _is_encrypted(row.body):
                    unseal(row.body, log.serde)


@dataclass
class ReencryptionReport:
    """Old keys may be dropped once a pass is `complete` and has changed no record."""

    records: int = 0  # that were encrypted anew
    left: dict[str, str] = field(default_factory=dict)  # why, by the id of each unfinished thread
    complete: bool = True  # False if anything is left, or `stop` ended the pass
    server_left: dict[str, str] = field(default_factory=dict)  # why, by a name like "cron 'abc'"
    items_left: dict[str, str] = field(default_factory=dict)  # why, by "label.label/key"


def reencrypt(saver: Any, stop: Callable[[], bool], plain_items: bool) -> ReencryptionReport:
    """Bring every record under the newest key, in small transactions that hold no thread."""
    log: RowLog = saver._log
    if not isinstance(log.serde, Encryption):
        raise ValueError(
            f"There is no key to encrypt with. Pass serde=Encryption(key), or set {VARIABLE}."
        )
    report, resealer = ReencryptionReport(), _Resealer(log, log.serde)
    for thread_id in dict.fromkeys([*log.tables.thread_ids(), *log.tables.signalled()]):
        try:
            for change in resealer.changes(thread_id):
                if stop():
                    report.complete = False
                    return report
                parts = [*change.checkpoints, *change.tasks, *change.signals, *change.fields]
                if parts:
                    log.tables.upkeep(change)
                    report.records += len(parts)
        except (ThreadBusyError, StorageError, Damaged) as error:
            log.tables.thread(thread_id)  # raises if the trouble is the database's
            report.left[thread_id], report.complete = _why(error), False
    if (served := log.tables.served) is not None:
        _reencrypt_served(served, resealer, report, stop)
    if hasattr(saver, "_database") and "perdure_items" in saver._database.tables():
        _reencrypt_items(store_beside(saver)._rows, resealer, report, stop, plain_items)
    if hasattr(saver, "_database") and "perdure_cache" in saver._database.tables():
        sql = "DELETE FROM perdure_cache WHERE encoding NOT LIKE ? OR substr(body, 1, ?) <> ?"
        stale = (f"%+{CIPHER}", _KEY_ID, log.serde.cipher.newest)
        report.records += saver._database.execute(sql, stale)  # its nodes only run again
    if report.records:
        log.tables.erase_deleted(at_any_cost=True)
    return report


def _reencrypt_served(
    served: ServerRows, resealer: _Resealer, report: ReencryptionReport, stop: Callable[[], bool]
) -> None:
    for cells in served.sealed(_BATCH):
        if stop():
            report.complete = False
            return
        changes = []
        for cell in cells:
            try:
                if resealer.is_stale(cell.blob):
                    changes.append((cell, resealer.anew(cell.blob)))
            except (StorageError, Damaged) as error:
                report.server_left[cell.owner], report.complete = _why(error), False
        if changes:
            served.replace(changes)
            # Also any that the server changed first: its key is unknown, so another pass is due.
            report.records += len(changes)


def _reencrypt_items(
    shelf: SqlShelf,
    resealer: _Resealer,
    report: ReencryptionReport,
    stop: Callable[[], bool],
    plain_items: bool,
) -> None:
    for page in shelf.bodies():
        if stop():
            report.complete = False
            return
        changes = []
        for (namespace, key), body in page:
            try:
                if resealer.is_stale(body) and (plain_items or _is_encrypted(body)):
                    changes.append(((namespace, key), body, resealer.anew(body)))
            except (StorageError, Damaged) as error:
                report.items_left[f"{'.'.join(namespace)}/{key}"] = _why(error)
                report.complete = False
        if changes:
            shelf.swap(changes)
            report.records += len(changes)


def _is_encrypted(blob: bytes) -> bool:
    return bool(blob) and (serialized(blob) or ("",))[0].endswith(CIPHER)


def _why(error: Exception) -> str:
    return f"A record is damaged: {error}." if isinstance(error, Damaged) else str(error)


class _Resealer:
    def __init__(self, log: RowLog, serde: Encryption) -> None:
        self._log, self._tables = log, log.tables
        self._serde = copy(serde)
        self._serde.require_encrypted = False

    def changes(self, thread_id: str) -> Iterator[Upkeep]:
        if (row := self._tables.thread(thread_id)) is not None:
            yield from self._of_thread(row)
        signals = self._tables.signals(thread_id, None, ALL)
        stale = [s._replace(body=self.anew(s.body)) for s in signals if self.is_stale(s.body)]
        yield Upkeep(thread_id, None, signals=stale)
        if row is not None and kind_of(self._log, row) == "running":
            raise busy(thread_id)  # its process may still write with an old key

    def _of_thread(self, thread: ThreadRow) -> Iterator[Upkeep]:
        name, run = thread.thread_id, thread.run
        blobs = {column: getattr(thread, column) for column in SEALED}
        fields = {key: (b, self.anew(b)) for key, b in blobs.items() if self.is_stale(b)}
        yield Upkeep(name, run, fields=fields)
        for ns in self._tables.namespaces(name):
            before = None
            while rows := self._tables.newest(name, ns, before, _BATCH):
                before, rows = rows[-1].id, [row for row in rows if self.is_stale(row.body)]
                yield Upkeep(name, run, [(r, r._replace(body=self.anew(r.body))) for r in rows])
            tasks = [t for t in self._tables.tasks(name, ns, "", LAST) if self.is_stale(t.body)]
            for start in range(0, len(tasks), _BATCH):
                some = tasks[start : start + _BATCH]
                yield Upkeep(name, run, [], [(t, t._replace(body=self.anew(t.body))) for t in some])

    def is_stale(self, blob: bytes | None) -> bool:
        if not blob:
            return False
        kind, secret = serialized(blob) or ("", b"")
        return not (kind.endswith(CIPHER) and secret.startswith(self._serde.cipher.newest))

    def anew(self, blob: bytes) -> bytes:
        return seal(unseal(blob, self._serde), self._serde)
