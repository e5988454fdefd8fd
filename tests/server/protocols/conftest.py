"""One server with users, which the tests of all protocols share, kill and start again."""

import asyncio
from functools import wraps
from pathlib import Path

import pytest

from tests.server.servers import Server

PROJECT = Path(__file__).with_name("project")
DEEP = "[" * 70 + "]" * 70  # beyond the server's limit


def in_a_loop(test):
    return wraps(test)(lambda *args, **kwargs: asyncio.run(test(*args, **kwargs)))


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    db = tmp_path_factory.mktemp("protocols") / "perdure.db"
    with Server(db, "--max-body", "1", "--max-queue", "8", cwd=PROJECT) as started:
        yield started


@pytest.fixture
def ann(served):
    with served.http("ann") as opened:
        yield opened


@pytest.fixture
def eve(served):
    with served.http("eve") as opened:
        yield opened


@pytest.fixture
def ledger(tmp_path):
    (path := tmp_path / "ledger").touch()
    return path


@pytest.fixture
def full_queue(ann):
    """Ann has all the places that she may have."""
    later = {"assistant_id": "shout", "input": "", "after_seconds": 1000}
    while ann.post("/runs", json=later).status_code != 429:
        pass
    yield
    ann.post("/runs/cancel", json={"status": "pending"}).raise_for_status()
