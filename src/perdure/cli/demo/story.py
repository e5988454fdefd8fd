"""Takes the agent through a crash and an approval, with one `perdure run` process for each part."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure._threads import listing
from perdure.cli import asking, options, render
from perdure.cli.demo import ledger
from perdure.cli.terminal import Screen, has_user

_TARGET = "perdure.cli.demo.agent:agent"
_THREAD = "ticket-7"
_COMPLAINT = "My kettle arrived broken. The order is A-1042."
_MARKS = dict(map(render.mark, ("done", "paused", "error")))


class DemoFailed(Exception):
    pass


@dataclass
class Story:
    screen: Screen
    folder: Path

    def tell(self) -> None:
        self.screen.say(("Perdure: a support agent survives kill -9", "bold"))
        self._note("The model is scripted, so no key is needed. The processes, the kill, the", 0)
        self._note("SQLite database and the tools' ledger are real.", 0)

        self._heading("1. A customer asks for help, and the process is killed midway")
        self.screen.say(f"   Customer: {_COMPLAINT}")
        messages = {"messages": [{"role": "user", "content": _COMPLAINT}]}
        self._process("crashed", "--input", json.dumps(messages))

        self._heading("2. A new process continues from the last finished step")
        paused = self._process("paused")

        self._heading("3. The refund waits for a person, with no process running")
        approved = self._approval(paused["interrupts"][0]["value"])
        done = self._process("done", "--resume", json.dumps(approved))
        self.screen.say(f"   Agent: {done['values']['messages'][-1]['content']}")

        self._heading("4. The ledger that the tools wrote")
        self._audit(approved)

    def _heading(self, text: str) -> None:
        self.screen.say()
        self.screen.say((text, "bold cyan"))

    def _note(self, text: str, indent: int = 3) -> None:
        self.screen.say(" " * indent, (text, "dim"))

    def _process(self, expected: str, *arguments: str) -> Any:
        """Run the agent until it is `expected`. Returns what `--json` printed."""
        command = ["-m", "perdure", "run", _TARGET, "--thread", _THREAD, "--json", *arguments]
        with subprocess.Popen(
            [sys.executable, *command],
            cwd=self.folder,
            env=_environment(hold=expected == "crashed"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,  # Ctrl-C is for the demo, which then ends its child
        ) as child:
            try:
                self._note(f"Process {child.pid} starts.")
                self._relay(child)
                printed, _ = child.communicate()
            finally:
                child.kill()
        with options.reading(str(self.folder / options.DEFAULT_DB)) as log:
            status = listing.status_of(log, options.known_thread(log, _THREAD))
        self.screen.say(("   The database says the thread is ", "dim"), render.status(status))
        if status != expected:
            raise DemoFailed(f"The thread should be {expected}, but is {status}.")
        return json.loads(printed) if printed else None

    def _relay(self, child: subprocess.Popen[str]) -> None:
        assert child.stderr is not None
        for line in map(str.rstrip, child.stderr):
            if line == ledger.THINKING:
                child.kill()
                how = f"kill -9 {child.pid}"
                self.screen.say("   ", (f"✗ {how}", "bold red"), f" while {line}")
            elif line[:1] in _MARKS:
                name, gap, said = line[1:].partition("  ")
                self.screen.say("   ", (line[0], _MARKS[line[0]]), (name, "bold"), gap, said)
            elif not line.startswith("Thread "):
                self._note(line)

    def _approval(self, question: str) -> bool:
        if has_user():
            return asking.confirm(f"   {question}")
        self.screen.say("   ", (question, "bold yellow"), " yes")
        self._note("There is no terminal to ask at, so the demo gave this approval itself.")
        return True

    def _audit(self, approved: bool) -> None:
        entries = ledger.read(self.folder)
        for entry in entries:
            call = f"{entry['tool']}({render.compact(entry['arguments'])[1:-1]})"
            self.screen.say(f"   {call:44}", (f"by process {entry['pid']}", "dim"))
        calls = Counter(entry["tool"] for entry in entries)
        counted = f"Lookups: {calls['look_up_order']}. Refunds: {calls['refund']}."
        if calls != Counter(look_up_order=1, refund=int(approved)):
            raise DemoFailed(f"The ledger does not hold what it should. {counted}")
        self.screen.say()
        self.screen.say((f"{counted} No tool call was repeated.", "bold green"))
        self._note("Only the model's unfinished turn ran again. To run a graph of your own:", 0)
        self.screen.say("perdure run file.py:graph --input '{...}'")


def _environment(hold: bool) -> dict[str, str]:
    # Without the user's database, and without tracing to an outside service.
    dropped = ("LANGSMITH_", "LANGCHAIN_", "PERDURE_")
    environment = {name: v for name, v in os.environ.items() if not name.startswith(dropped)}
    if paths := environment.get("PYTHONPATH"):  # the child starts in another folder
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    plain = {"PYTHONIOENCODING": "utf-8", "TTY_COMPATIBLE": "0", "FORCE_COLOR": ""}
    return {**environment, **plain, ledger.HOLD: "1" if hold else ""}
