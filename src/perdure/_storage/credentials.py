"""Keeps the credentials of queued runs, crons and assistants from ever being stored in clear.

Such a request must outlive a crash and may go to another process, so it cannot be withheld as the
log withholds secrets. A saver with a key encrypts it like all else. Without one, an SQLite file
gets a key file beside it, and Postgres refuses the request.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perdure._model.errors import KeyRequiredError, StorageError
from perdure._model.secrets import holds_secrets
from perdure._storage.blobs import CIPHER, serialized
from perdure._storage.keys import VARIABLE

if TYPE_CHECKING:
    from perdure._storage.encryption import Encryption

_KIND = "key file"
_OF_EVERY_USER = ("identity", "display_name", "is_authenticated", "permissions")


def _own_fields(request: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in (request.get("user") or {}).items() if k not in _OF_EVERY_USER}


def holds_any(request: Mapping[str, Any]) -> bool:
    parts = (request.get(key) for key in ("config", "context", "earlier_context", "webhook"))
    return any(map(holds_secrets, (*parts, _own_fields(request))))


def may_hold_any(request: Mapping[str, Any]) -> bool:
    """A webhook's path and a user's own fields can be secret without looking it."""
    return bool(request.get("webhook") or _own_fields(request)) or holds_any(request)


def refusal() -> KeyRequiredError:
    return KeyRequiredError(
        "This request holds a secret in its config, its context, its webhook or its user, and "
        f"Postgres would store that in clear. Nothing was stored. Set {VARIABLE} for every process "
        "that uses the database. `openssl rand -base64 32` makes a key."
    )


def is_under_key_file(blob: bytes) -> bool:
    return bool(blob) and (serialized(blob) or ("",))[0] == _KIND


class KeyFile:
    """A serializer that encrypts with the key in `<database>-key`, which it makes on first use."""

    def __init__(self, database: str) -> None:
        self._path = Path(f"{database}-key")
        self._known: Encryption | None = None

    def dumps_typed(self, payload: bytes) -> tuple[str, bytes]:
        return _KIND, self._encryption(create=True).cipher.encrypt(payload)[1]

    def loads_typed(self, data: tuple[str, bytes]) -> bytes:
        return self._encryption(create=False).cipher.decrypt(CIPHER, data[1])

    def _encryption(self, create: bool) -> Encryption:
        from perdure._storage.encryption import Encryption

        if self._known is None:
            try:
                if create and not self._path.exists():
                    self._create(Encryption.new_key())
                self._known = Encryption(self._path.read_bytes())
            except (OSError, ValueError) as error:
                raise StorageError(
                    f"Cannot use {self._path}, the key to the credentials of queued runs, crons "
                    f"and assistants: {error}. Nothing was changed. Keep that file with its "
                    "database, and use both from the account that owns it."
                ) from None
        return self._known

    def _create(self, key: str) -> None:
        """Whole, durable and for its owner alone. Of two processes, the first one's key stays."""
        with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as draft:
            draft.write(key.encode())
            draft.flush()
            os.fsync(draft.fileno())
        try:
            with suppress(FileExistsError):
                os.link(draft.name, self._path)
        finally:
            os.unlink(draft.name)
        if os.name == "posix":
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
