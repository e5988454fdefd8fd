"""Puts converted threads into a saver: each in one transaction, and none over newer work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from perdure._api.functional import TaskFunction
from perdure._api.graph import AnyGraph
from perdure._model.config import thread_id_of
from perdure._model.constants import CONF
from perdure._model.errors import PerdureError, StorageError, ThreadBusyError
from perdure._storage import copies
from perdure._storage.codec.trees import MALFORMED
from perdure._storage.copies import Copy
from perdure._storage.interop.decoding import Decoder
from perdure._storage.interop.encrypted import EncryptedSerializer
from perdure._storage.interop.saver import Saver
from perdure._storage.interop.serde import CipherProtocol
from perdure._storage.keys import VARIABLE
from perdure._storage.log import RowLog
from perdure._storage.memory import MemoryTables
from perdure.compat.importer import archive, sources
from perdure.compat.importer.repeats import Here, Outcome, fingerprint
from perdure.compat.importer.sources import Decode, Source, Unconvertible
from perdure.compat.importer.threads import Converter, Graphs

Progress = Callable[[int, int], None]  # threads done, and threads in all

SOURCE_KEY = "LANGGRAPH_AES_KEY"


@dataclass
class ImportReport:
    """How many threads and store items an import has copied, and which it has left out."""

    imported: int = 0
    updated: int = 0  # imported before, and since continued in the source only
    unchanged: int = 0
    kept: list[str] = field(default_factory=list)  # they have gone on here, and were left alone
    failed: dict[str, str] = field(default_factory=dict)  # why, by thread id
    items: int = 0  # of the store
    failed_items: dict[str, str] = field(default_factory=dict)
    was_encrypted: bool = False

    def count(self, thread_id: str, outcome: Outcome) -> None:
        if outcome == "kept":
            self.kept.append(thread_id)
        else:
            setattr(self, outcome, getattr(self, outcome) + 1)


def import_database(
    source: str | os.PathLike[str],
    saver: Saver,
    graphs: Iterable[AnyGraph] = (),
    *,
    threads: Iterable[str] | None = None,
    cipher: CipherProtocol | None = None,
    decrypt: bool = False,
    progress: Progress | None = None,
) -> ImportReport:
    """Copy a LangGraph SQLite or Postgres database, which is only read, into `saver`'s.

    `graphs` are needed for DeltaChannel keys. With `threads`, only those are copied, and no store
    items. `cipher` decrypts the source; the default is LangGraph's AES, with LANGGRAPH_AES_KEY.
    An encrypted thread is copied only to a saver that encrypts, unless `decrypt` is set.
    """
    threads = [threads] if isinstance(threads, str) else threads
    with sources.opened(os.fspath(source)) as opened:
        return Transfer(opened, saver, graphs, cipher, decrypt).run(threads, progress)


def import_archive(document: Any, saver: Saver) -> ImportReport:
    """Store the thread that `export_thread` returned. Raises `ValueError` if it is malformed."""
    return store_copy(archive.copy_from(document, saver._log.serde), saver)


def store_copy(copy: Copy, saver: Saver) -> ImportReport:
    report, log, thread_id = ImportReport(), saver._log, copy.thread.thread_id
    ids, names = [row.id for row in copy.checkpoints], [name for name, _ in copy.signals]
    try:
        here = Here(log, thread_id, fingerprint(ids, copy.thread.updated_at, *names))
        outcome = here.outcome(set(ids), copy.thread.created_at)
        if outcome == "updated" and here.is_newer_than(copy):
            outcome = "kept"
        if outcome in ("imported", "updated"):
            here.replace(copy)
        report.count(thread_id, outcome)
    except (Unconvertible, ThreadBusyError) as error:
        report.failed[thread_id] = str(error)
    return report


class Transfer:
    def __init__(
        self,
        source: Source,
        saver: Saver,
        graphs: Iterable[AnyGraph],
        cipher: Any = None,
        decrypt: bool = False,
    ) -> None:
        self._may_decrypt = decrypt or isinstance(saver._log.serde, EncryptedSerializer)
        self._source, self._saver, self._log, self._cipher = source, saver, saver._log, cipher
        plans = [graph._plan for graph in (graphs if isinstance(graphs, Iterable) else [graphs])]
        # Every @task in this process. Nothing else lists those that a graph's code may call.
        tasks = TaskFunction.in_this_process if plans else ()
        self._graphs = Graphs(plans, [one.__name__ for one in tasks])
        self._classes = {name: kind for plan in plans for name, kind in plan.classes.items()}
        self._report = ImportReport()

    def run(self, only: Iterable[str] | None, progress: Progress | None) -> ImportReport:
        report = self._report
        names = self._source.thread_ids() if only is None else list(dict.fromkeys(only))
        for done, thread_id in enumerate(names, 1):
            try:
                report.count(thread_id, self._thread(thread_id))
            except (Unconvertible, PerdureError, ImportError, *MALFORMED) as error:
                if isinstance(error, StorageError):  # these raise if a whole database is at fault
                    self._log.tables.thread(thread_id), self._source.query("SELECT 1")
                says_why = isinstance(
                    error, Unconvertible | PerdureError | ImportError | ValueError
                )
                report.failed[thread_id] = str(error) if says_why else f"it is malformed: {error!r}"
            if progress is not None:
                progress(done, len(names))
        if only is None and self._source.has_items and hasattr(self._saver, "_database"):
            self._items()
        return report

    def _thread(self, thread_id: str) -> Outcome:
        source = self._source
        thread_id_of({CONF: {"thread_id": thread_id}})  # refuses one that is too long
        with source.snapshot():
            if not (places := source.places(thread_id)):
                raise Unconvertible(f"{source.where} has no such thread")
            content = fingerprint(places, source.last_writes(thread_id, places))
            here = Here(self._log, thread_id, content)
            if here.is_unchanged and (here.label or not self._graphs.plans):
                return "unchanged"
            converter = Converter(source, thread_id, self._decoder(), self._graphs)
            outcome = here.outcome({id for _, id in places}, converter.created_at)
            if outcome == "unchanged" and converter.label:  # without which no worker takes it
                outcome = "updated"
            if outcome in ("unchanged", "kept"):
                return outcome
            copy = self._converted(thread_id, converter, converter.label or here.label)
        here.replace(copy)
        return outcome

    def _converted(self, thread_id: str, converter: Converter, label: str) -> Copy:
        scratch = RowLog(MemoryTables(), self._log.serde)
        with scratch.editing(thread_id) as writer:
            writer.close_now(converter.write(writer))
        copy = copies.read(scratch, thread_id)
        assert copy is not None
        copy.thread = copy.thread._replace(
            graph=label, created_at=converter.created_at, updated_at=converter.updated_at
        )
        return copy

    def _decoder(self) -> Decode:
        plain = Decoder(self._classes, reuse=True).loads_typed

        def decode(typed: tuple[str, bytes]) -> Any:
            kind, _, cipher = typed[0].partition("+")
            return plain((kind, self._decrypted(cipher, typed[1]) if cipher else typed[1]))

        return decode

    def _decrypted(self, name: str, secret: bytes) -> bytes:
        if self._cipher is None:
            if name != "aes":
                raise Unconvertible(f"it is encrypted with {name!r:.40}. Pass cipher= from Python")
            if not os.environ.get(SOURCE_KEY):
                raise Unconvertible(f"it is encrypted. Set {SOURCE_KEY} to its key")
            self._cipher = EncryptedSerializer.from_pycryptodome_aes().cipher
        self._report.was_encrypted = True
        if not self._may_decrypt:
            raise Unconvertible(
                f"it is encrypted, and its copy would not be. Set {VARIABLE}, or give the saver "
                "an Encryption. To store it in clear, pass --decrypt, or decrypt=True from Python"
            )
        try:
            return bytes(self._cipher.decrypt(name, secret))
        except Exception as error:
            raise Unconvertible(f"the key given does not decrypt it ({error!r:.100})") from error

    def _items(self) -> None:
        from perdure.compat.importer.items import copy_items

        for name, copied, error in copy_items(self._source, self._saver):
            self._report.items += copied
            if error is not None:
                self._report.failed_items[name] = error
