"""Makes a database's file, for its owner alone. SQLite gives `-wal` and `-shm` the same mode."""

from __future__ import annotations

import os
import stat
import threading
from contextlib import suppress
from pathlib import Path

_FILE, _FOLDER = 0o600, 0o700

# Closing a descriptor drops the process's locks on the file, so no connection may open it sooner.
_creating = threading.RLock()


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(_FOLDER, exist_ok=True)


def make_file(path: str) -> None:
    """If this fails, so will SQLite, with an error of its own."""
    with _creating, suppress(OSError):
        if not os.path.exists(path):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _FILE))
        elif (found := os.stat(path)).st_size == 0 and found.st_mode & stat.S_IROTH:
            os.chmod(path, _FILE)  # as `sqlite3.connect` leaves a new file


def mode_of(path: str) -> int:
    return os.stat(path).st_mode & 0o666


def has_open_index(path: str) -> bool:
    """Whether some connection of this process is using the write-ahead log of this database."""
    with suppress(OSError):
        index = os.stat(f"{path}-shm")
        for descriptor in os.listdir("/dev/fd"):
            with suppress(OSError):
                if os.path.samestat(index, os.fstat(int(descriptor))):
                    return True
    return False
