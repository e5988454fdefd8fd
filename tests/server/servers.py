"""Real `perdure serve` and `perdure worker` processes, on loopback ports of their own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from langgraph_sdk import get_sync_client

PROJECT = Path(__file__).parent / "project"


def for_secrets(db):
    """The variables without which this database takes no request that holds a secret."""
    return {"PERDURE_ENCRYPTION_KEY": "0" * 64} if "://" in str(db) else {}


def until(condition, seconds=60):
    """Returns the first true thing that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return found


class Process:
    """`perdure ARGUMENTS`, started and ready. Leaving its block kills it."""

    def __init__(self, *arguments, env=None, cwd=PROJECT):
        self._arguments, self._cwd = [str(argument) for argument in arguments], cwd
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PERDURE_")}
        self._env = {**inherited, "no_proxy": "127.0.0.1", **(env or {})}
        for argument in arguments:
            self._env |= getattr(argument, "variables", {})  # see tests.support.temporal.Scheduled
        self.start()

    def command(self):
        return self._arguments

    def start(self):
        descriptor, self._log = tempfile.mkstemp(prefix="perdure-server-")
        command = [sys.executable, "-m", "perdure", *self.command()]
        self.process = subprocess.Popen(
            command,
            cwd=self._cwd,
            env=self._env,
            stdout=descriptor,
            stderr=descriptor,
            process_group=0,
        )
        os.close(descriptor)
        try:
            until(lambda: "Serving" in self.log or self.process.poll() is not None, 100)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.kill()
            raise

    @property
    def log(self):
        return Path(self._log).read_text()

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with its child, under --reload
        self.process.wait()
        Path(self._log).unlink(missing_ok=True)

    def restart(self):
        """After `kill -9`."""
        self.kill()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Server(Process):
    """It keeps its port across restarts. Without `db`, it is given no --db."""

    port = 0

    def __init__(self, db, *arguments, **options):
        self.db = db
        super().__init__("serve", *(["--db", db] if db else []), *arguments, **options)

    def command(self):
        return [*super().command(), "--port", str(self.port)]

    def start(self):
        super().start()
        self.locate()

    def locate(self):
        self.port = int(re.findall(r"at http://\S+:(\d+)", self.log)[-1])
        self.url = f"http://127.0.0.1:{self.port}"

    def sdk(self, user=None):
        return get_sync_client(url=self.url, api_key=None, headers=_as(user), timeout=60)

    def http(self, user=None):
        return httpx.Client(base_url=self.url, headers=_as(user), timeout=60, verify=False)


def _as(user):
    return {"Authorization": f"Bearer {user}"} if user else {}


class Gate:
    """Holds a run of the graph "steps" in its second node, until it is opened."""

    def __init__(self, path):
        self.path = str(path)

    def reached(self):
        until(Path(self.path + ".reached").exists)
        Path(self.path + ".reached").unlink()

    def open(self):
        Path(self.path).touch()
