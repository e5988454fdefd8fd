import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from perdure.cli import terminal
from perdure.cli.app import dispatch

HERE = Path(__file__).parent
REFUND = f"{HERE.parent.parent / 'examples' / 'refund.py'}:graph"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working directory, with the sample graphs in app.py."""
    shutil.copy(HERE / "samples.py", tmp_path / "app.py")
    monkeypatch.chdir(tmp_path)
    for name in ("PERDURE_DB", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("REFUND_MAIL_SECONDS", "0")
    return tmp_path


@pytest.fixture
def start():
    """Starts `perdure` as a process of its own."""
    started = []

    def start(*arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "perdure", *arguments]
        started.append(subprocess.Popen(command, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def finish(process, stdin=None):
    out, err = process.communicate(stdin, timeout=60)
    return Result(process.returncode, (out or b"").decode(), (err or b"").decode())


@pytest.fixture
def perdure(start):
    return lambda *arguments, stdin=None, **options: finish(start(*arguments, **options), stdin)


@pytest.fixture
def here(capfd, monkeypatch, folder):
    """Runs a command in this process, which is quicker."""
    # The alias would outlast the test, and other tests need the real LangGraph.
    monkeypatch.setattr("perdure.compat.install", lambda: None)
    monkeypatch.setattr(terminal, "private_stdout", terminal.stdout)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def here(*arguments):
        terminal.stdout.cache_clear()
        terminal.stderr.cache_clear()
        try:
            return Result(dispatch(list(arguments)), *capfd.readouterr())
        finally:
            for name, module in list(sys.modules.items()):
                if module and str(vars(module).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]

    return here


class Terminal:
    """A process on a real pseudo-terminal."""

    def __init__(self, start, *arguments):
        self._own, theirs = os.openpty()
        environment = {**os.environ, "TERM": "xterm"}
        self.process = start(
            *arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        os.close(theirs)
        self.shown, self._seen = b"", 0

    def expect(self, text):
        while (at := self.shown.find(text.encode(), self._seen)) < 0:
            assert self._read(), f"{text!r} is not in {self.shown[self._seen :]!r}"
        self._seen = at + len(text.encode())

    def type(self, text):
        os.write(self._own, text.encode())

    def press_ctrl_c(self):
        """Again if nothing happens: Python misses a signal that comes just before a read."""
        while select.select([self._own], [], [], 0.1)[0]:
            self._read()
        self.process.send_signal(signal.SIGINT)
        if not select.select([self._own], [], [], 10)[0]:
            self.process.send_signal(signal.SIGINT)

    def wait(self):
        while self._read():
            pass
        os.close(self._own)
        return self.process.wait(60)

    def _read(self):
        assert select.select([self._own], [], [], 60)[0], self.shown
        try:
            more = os.read(self._own, 4096)
        except OSError:  # Linux's way to say that the other end has closed
            more = b""
        self.shown += more
        return more
