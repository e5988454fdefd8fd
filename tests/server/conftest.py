"""Servers that tests share. A test that kills one, or needs other options, starts its own."""

from contextlib import contextmanager

import pytest

from tests.server.servers import Gate, Server

DATABASES = ["sqlite", "postgres"]


@contextmanager
def new_database(request, kind):
    if kind == "sqlite":
        yield request.getfixturevalue("tmp_path_factory").mktemp("server") / "perdure.db"
    else:
        with request.getfixturevalue("postgres_server").schema() as url:
            yield url


@pytest.fixture(params=DATABASES)
def db(request):
    with new_database(request, request.param) as where:
        yield where


@pytest.fixture(scope="session", params=DATABASES)
def server(request):
    """Serves project/langgraph.json, with no auth."""
    options = ("--allow-url", "http://localhost:9/hooks", "--max-body", "1")
    with new_database(request, request.param) as db, Server(db, *options) as started:
        yield started


@pytest.fixture(scope="session")
def client(server):
    with server.sdk() as opened:
        yield opened


@pytest.fixture(scope="session")
def http(server):
    with server.http() as opened:
        yield opened


@pytest.fixture
def thread(client):
    return client.threads.create()["thread_id"]


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()
