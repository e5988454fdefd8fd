"""Temporal dev servers of the tests' own, on free loopback ports."""

import asyncio
import atexit
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from tests.support.postgres import free_port
from tests.support.temporal_programs import ADVICE, find

# Whatever the developer's own Temporal settings are, they reach no test.
for name in [name for name in os.environ if name.startswith(("TEMPORAL_", "PERDURE_TEMPORAL"))]:
    del os.environ[name]
os.environ["TEMPORAL_CONFIG_FILE"] = os.devnull


class Server:
    """Unless it is `lasting`, it forgets everything when it stops."""

    def __init__(self, lasting=False):
        if not find():
            raise RuntimeError(ADVICE)
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="perdure-temporal-")), free_port()
        self.address, self._process, self._owner = f"127.0.0.1:{self.port}", None, os.getpid()
        self._flags = ["--db-filename", "temporal.db"] if lasting else []

    def start(self):
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline:
            # It picks more ports by itself, and exits if another process gets to one first.
            if self._process is None or self._process.poll() is not None:
                self._launch()
            with suppress(RuntimeError, RPCError):
                self.ask(_describe)
                return self
            time.sleep(0.05)
        self.stop()
        raise RuntimeError(f"Temporal did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def _launch(self):
        command = [find(), "server", "start-dev", "--headless", "--ip", "127.0.0.1", *self._flags]
        # Or it would ask its makers for news of later versions.
        environment = {**os.environ, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with open(self.folder / "log", "a") as log:
            self._process = subprocess.Popen(
                [*command, "--port", str(self.port)],
                cwd=self.folder,
                env=environment,
                stdout=log,
                stderr=log,
            )

    def ask(self, question):
        """The result of an async function of a client."""

        async def main():
            return await question(await Client.connect(self.address))

        return asyncio.run(main())

    def workflows(self, task_queue):
        """Oldest first. Temporal lists a workflow a little after it starts."""

        async def fetch(client):
            return [found async for found in client.list_workflows(f"TaskQueue = '{task_queue}'")]

        return sorted(self.ask(fetch), key=lambda found: found.start_time)

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def close(self):
        if os.getpid() == self._owner:
            self.stop()
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _describe(client):
    return client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))


def new_queue():
    return f"q{uuid.uuid4().hex}"


def require():
    if not find() and not os.environ.get("CI"):
        pytest.skip(ADVICE)


@cache
def shared_server():
    """One for each test process. A test that stops a server makes a `Server` of its own."""
    require()
    server = Server()
    atexit.register(server.close)
    return server.start()


class Scheduled(str):
    """A database's URL, with the variables that put its processes on a task queue of their own."""

    def __init__(self, _url):
        address = shared_server().address
        self.variables = {"PERDURE_TEMPORAL": address, "TEMPORAL_TASK_QUEUE": new_queue()}
