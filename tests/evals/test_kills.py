import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from perdure.evals import evaluate, get_experiment
from tests.evals.samples import correct, double, doubles, graph_of


def test_an_experiment_goes_on_after_kill_9(tmp_path):
    def run():
        path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-W", "error::UserWarning", "-m", "tests.evals.killed"]
        environment = {**os.environ, "PYTHONPATH": path}
        return subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE)

    for ended in (1, 2):
        assert run().returncode == -signal.SIGKILL
        assert get_experiment(tmp_path / "e.db", "a").ended == ended
    scores, tokens, cost, untimed = json.loads(run().stdout)
    assert (scores, tokens, cost) == ({"correct": 1, "judge": 1}, 40, 40)
    assert untimed == [False, True, False, False]
    calls = Counter((tmp_path / "calls").read_text().splitlines())
    once = {f"{what} {n}": 1 for what in ("prepare", "judge") for n in (1, 2, 3, 4)}
    asking = {f"finish {n}": 2 for n in (1, 2, 3, 4)}
    assert calls == once | asking | {"finish 2": 3, "judge 3": 2}


def test_ctrl_c_waits_for_the_steps_that_run_and_fails_no_trial(tmp_path):
    ended = []

    def work(state, runtime):
        if not ended:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not runtime.drain_requested:
                time.sleep(0.01)
        ended.append(state["n"])
        return double(state)

    given = (graph_of(work), doubles(1, 2), [correct])
    with pytest.raises(KeyboardInterrupt):
        evaluate(*given, name="a", db=tmp_path / "e.db", concurrency=1)
    assert ended == [1]
    assert evaluate(*given, name="a", db=tmp_path / "e.db").scores == {"correct": 1}
    assert ended == [1, 2]
