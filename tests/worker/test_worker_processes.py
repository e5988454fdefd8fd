"""`perdure worker` as a process of its own, beside callers that really die."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count

import pytest

from benchmarks.processes import Process, perdure, until
from perdure.checkpoint import connect
from perdure.types import Command
from tests.support import worker_programs as programs
from tests.support.postgres import shared_server

NUMBERS = count()


class World:
    """A database, and the processes that a test starts on it."""

    def __init__(self, url, saver, folder, stack):
        self.url, self.saver, self.folder, self._stack = url, saver, folder, stack

    def start(self, command):
        return self._stack.enter_context(Process(command, self.folder / f"{next(NUMBERS)}.log"))

    def worker(self, *names, flags=""):
        targets = [f"tests/support/worker_programs.py:{name}" for name in names]
        return self.start(perdure("worker", *targets, "--db", self.url, *flags.split()))

    def command(self, *words):
        done = subprocess.run(perdure(*words, "--db", self.url, "--json"), capture_output=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


class Thread:
    def __init__(self, world, name):
        self.world, self.name, self.id = world, name, f"{name}-{next(NUMBERS)}"
        self.graph, self.config = (
            getattr(programs, name).compile(world.saver),
            {"thread_id": self.id},
        )
        self.folder = world.folder / self.id
        self.folder.mkdir()

    def invoke_elsewhere(self):
        arguments = [self.world.url, self.name, self.id, str(self.folder)]
        return self.world.start([sys.executable, programs.__file__, *arguments])

    def begin(self, go=True):
        self.graph.invoke({"folder": str(self.folder)}, self.config)
        if go:
            self.graph.signal(self.config, "go", "go")
        return self

    def marks(self, name):
        return (self.folder / name).stat().st_size if (self.folder / name).exists() else 0

    def reaches(self, mark, times=1):
        assert until(lambda: self.marks(mark) >= times)

    def release(self):
        (self.folder / "release").touch()

    @property
    def info(self):
        return self.world.saver._log.thread(self.id)

    def becomes(self, status):
        assert until(lambda: self.info and self.info.status == status), self.info
        return self.graph.get_state(self.config)


@contextmanager
def new_world(kind, folder):
    with ExitStack() as stack:
        url = str(folder / "t.db") if kind == "sqlite" else shared_server().schema_url()
        yield World(url, stack.enter_context(connect(url)), folder, stack)


@pytest.fixture(params=["sqlite", "postgres"])
def world(request, tmp_path):
    with new_world(request.param, tmp_path) as world:
        yield world


@pytest.fixture(params=["sqlite", "postgres"], scope="module")
def served(request, tmp_path_factory):
    """With two workers, which must outlive every test."""
    with new_world(request.param, tmp_path_factory.mktemp("served")) as world:
        names = (
            "holding",
            "woken",
            "woken_async",
            "paying",
            "counting",
            "leaving",
            "leaving_async",
        )
        workers = [world.worker(*names) for _ in range(2)]
        assert until(lambda: all(worker.ready for worker in workers))
        yield world
        assert all(worker.alive for worker in workers)


def test_a_plain_invoke_is_left_alone_while_it_lives_and_finished_once_it_is_killed(served):
    thread, woken = Thread(served, "holding"), Thread(served, "woken")
    caller = thread.invoke_elsewhere()
    thread.reaches("hold")
    woken.begin().reaches("hold")
    for _ in range(3):  # proof that the workers have looked again and again meanwhile
        probe = Thread(served, "woken")
        probe.release()
        probe.begin().becomes("done")
    assert (thread.marks("hold"), woken.marks("hold")) == (1, 1)
    caller.kill()
    for one in (thread, woken):
        one.release()
    assert thread.becomes("done").values["log"] == ["first", "hold", "last"]
    assert woken.becomes("done").values["log"] == ["go", "hold", "last"]
    assert [thread.marks(name) for name in ("first", "hold", "last")] == [1, 2, 1]


def test_an_effect_that_was_killed_is_asked_about_and_not_repeated(served):
    thread = Thread(served, "paying")
    thread.invoke_elsewhere()
    [asked] = thread.becomes("paused").interrupts
    assert (asked.value["kind"], asked.value["effect"]) == ("unknown_outcome", "wire")
    assert thread.graph.invoke(Command(resume={"result": 7}), thread.config)["log"] == [7]
    assert thread.marks("wire") == 1


def test_a_budget_and_its_count_survive_a_kill(served):
    thread = Thread(served, "counting")
    thread.invoke_elsewhere()
    state = thread.becomes("paused")
    assert state.interrupts[0].value == {"kind": "budget", "limit": "steps", "used": 5}
    assert (len(state.values["log"]), thread.marks("count")) == (5, 6)


@pytest.mark.slow("postgres")
def test_another_process_signals_a_thread_and_then_cancels_it(served):
    thread = Thread(served, "woken_async").begin(go=False)
    served.command("signal", thread.id, "go", '{"a": 1}')
    thread.reaches("hold")
    assert served.command("cancel", thread.id)["cancelled"]
    assert thread.becomes("stopped").values["log"] == [{"a": 1}]
    assert (thread.info.wake_at, thread.marks("hold")) == (None, 1)


@pytest.mark.parametrize("name", ["leaving", "leaving_async"])
def test_a_node_that_calls_exit_fails_its_thread_and_not_the_worker(served, name):
    thread = Thread(served, name).begin()
    thread.becomes("error")
    assert "SystemExit" in thread.info.error.traceback


@pytest.mark.slow("postgres")
def test_a_thread_that_kills_workers_is_parked_and_its_neighbours_finish(world):
    deadly = Thread(world, "killing").begin()
    neighbours = [Thread(world, "standing_by").begin() for _ in range(2)]
    for _ in range(6):
        worker = world.worker("killing", "standing_by", flags="--once --max-crashes 1")
        if worker.popen.wait(60) != -signal.SIGKILL:
            break
    assert (worker.popen.returncode, deadly.info.status, deadly.marks("deadly")) == (0, "error", 2)
    assert [neighbour.info.status for neighbour in neighbours] == ["done", "done"]


@pytest.mark.slow("postgres")
def test_sigterm_drains_and_the_next_worker_goes_on_and_prunes(world):
    thread, worker = Thread(world, "woken").begin(), world.worker("woken")
    thread.reaches("hold")
    worker.popen.terminate()
    assert until(lambda: "Draining" in worker.log.read_text())
    thread.release()
    assert worker.popen.wait(60) == 0
    assert (thread.becomes("stopped").next, thread.marks("last")) == (("last",), 0)
    assert world.worker("woken", flags="--once --keep-last 1").popen.wait(60) == 0
    assert [state.values["log"] for state in thread.graph.get_state_history(thread.config)] == [
        ["go", "hold", "last"]
    ]
    assert thread.marks("hold") == 1


def test_a_worker_exits_though_a_node_is_stuck_or_blocks_its_loop(tmp_path):
    with new_world("sqlite", tmp_path) as world:
        threads = [Thread(world, name).begin() for name in ("woken", "blocking_loop")]
        workers = [world.worker(thread.name, flags="--drain-timeout 0") for thread in threads]
        for thread, worker, how in zip(threads, workers, ("SIGINT", "SIGTERM"), strict=True):
            thread.reaches("hold")
            worker.popen.send_signal(getattr(signal, how))
        assert [worker.popen.wait(60) for worker in workers] == [0, 0]
        assert [thread.info.status for thread in threads] == ["crashed", "crashed"]
