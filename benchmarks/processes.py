"""Databases and worker processes, for the soak and the worker's benchmarks."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
RELEASE = "1bb3db9"
ENVIRONMENT = {**os.environ, "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


@contextmanager
def database(kind, folder):
    """Its URL, and its server if it has one."""
    if kind == "sqlite":
        yield str(Path(folder) / "perdure.db"), None
        return
    from tests.support.postgres import Server

    with Server(fsync=True) as server:
        yield server.url, server


def last_release(folder):
    """Unpacks its source there, and returns the variables that make a process import it."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(Path(folder) / "src")}


def perdure(*arguments):
    return [sys.executable, "-m", "perdure", *arguments]


class Process:
    """It counts as ready once its output holds `banner`."""

    def __init__(self, command, log, banner="Serving"):
        self.log, self._banner = Path(log), banner
        with self.log.open("w") as output:
            self.popen = subprocess.Popen(
                command, cwd=ROOT, env=ENVIRONMENT, stdout=output, stderr=output
            )

    @property
    def alive(self):
        return self.exit_code is None

    @property
    def exit_code(self):
        return self.popen.poll()

    @property
    def ready(self):
        return self.alive and self._banner in self.log.read_text()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Forked(Process):
    """A `perdure` command, forked from a process that has imported `preloaded` and done no more.

    It starts in a tenth of the time.
    """

    def __init__(self, arguments, log, preloaded, banner="Serving"):
        self.log, self._banner = Path(log), banner
        self.log.touch()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(preloaded)
        self._child = context.Process(target=_command, args=(arguments, log))
        self._child.start()
        self.pid = self._child.pid

    @property
    def exit_code(self):
        return self._child.exitcode

    def kill(self):
        self._child.kill()
        self._child.join()


def _command(arguments, log):
    from perdure.cli import main

    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(ENVIRONMENT)
    os.chdir(ROOT)
    sys.argv = ["perdure", *arguments]
    main()


def until(condition, seconds=60, every=0.01):
    """What `condition` returns once that is true, or else at the deadline."""
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(every)
    return found


class Usage(NamedTuple):
    seconds: float  # of processor time
    megabytes: float
    peak_megabytes: float


def usage(pid):
    """Linux only."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    sizes = dict(re.findall(r"(Vm\w+):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()))
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return Usage(seconds, *(int(sizes[name]) * 1024 / 1e6 for name in ("VmRSS", "VmHWM")))


def load():
    return f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
