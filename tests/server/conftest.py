"""Servers that tests share. A test that kills one, or needs other options, starts its own."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.server.servers import Gate, Server, for_secrets
from tests.support.databases import new_database

DATABASES = ["sqlite", "postgres", "temporal"]  # the last is Postgres, with the other scheduler
UNSCHEDULED = {"test_guard.py", "test_loop.py", "test_schema_fuzzing.py"}  # they await no run


def pytest_collection_modifyitems(items):
    def is_needless(item):
        given = getattr(item, "callspec", None)
        return item.path.name in UNSCHEDULED and given and given.params.get("server") == "temporal"

    items[:] = [item for item in items if not is_needless(item)]


@pytest.fixture(params=DATABASES)
def db(request):
    with new_database(request, request.param) as where:
        yield where


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.got.append((self.path, body))
        self.send_response(307 if len(self.server.got) == 1 else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving_hooks():
    """Lists in `got` the paths and bodies of its calls, and redirects the first of them."""
    with HTTPServer(("127.0.0.1", 0), _Hook) as receiver:
        receiver.got, receiver.url = [], f"http://127.0.0.1:{receiver.server_port}"
        threading.Thread(target=receiver.serve_forever, args=(0.1,), daemon=True).start()
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="session")
def hooks():
    with receiving_hooks() as receiver:
        yield receiver


@pytest.fixture(scope="session", params=DATABASES)
def server(request, hooks):
    """Serves project/langgraph.json, with no auth."""
    options = ("--allow-url", f"{hooks.url}/hooks", "--max-body", "1")
    with (
        new_database(request, request.param) as db,
        Server(db, *options, env=for_secrets(db)) as started,
    ):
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
