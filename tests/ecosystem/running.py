"""Runs a program of this folder on LangGraph, and under the alias."""

import json
import subprocess
import sys
from pathlib import Path


def on_both(program, *arguments, cwd=None):
    """The JSON that it prints last: on LangGraph, and on Perdure."""
    for launcher in ([], ["-m", "perdure", "python"]):
        command = [sys.executable, *launcher, Path(__file__).with_name(program), *arguments]
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        yield json.loads(done.stdout.splitlines()[-1])
