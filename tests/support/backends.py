"""The databases that the simulation and the process tests run on. Add a backend here."""

from contextlib import contextmanager

import pytest

from perdure._storage.memory import MemoryTables
from perdure.checkpoint import connect
from tests.support import postgres


@contextmanager
def _sqlite(folder):
    yield str(folder / "threads.db")


@contextmanager
def _postgres(folder):
    with postgres.shared_server().schema() as found:
        yield found


# Those that processes can share. Each gives the URL of a database that has no tables yet.
SHARED = {"sqlite": _sqlite, "postgres": _postgres}


@pytest.fixture(params=SHARED)
def url(request, tmp_path):
    with SHARED[request.param](tmp_path) as found:
        yield found


@pytest.fixture(params=["memory", *SHARED])
def open_tables(request, tmp_path):
    """Opens one database again and again, as each new process would."""
    if request.param == "memory":
        tables = MemoryTables()
        yield lambda: tables
    else:
        with SHARED[request.param](tmp_path) as found:
            yield lambda: connect(found)._log.tables
