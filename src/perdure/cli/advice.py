"""Puts a diagnosis into words: what a thread waits for, and the command that moves it on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from perdure._io.driver import now
from perdure._threads.inspection import Data
from perdure.cli import render
from perdure.cli.reports import counted
from perdure.cli.terminal import Line

ANSWERED = ("answer", "unknown_outcome")  # the kinds of wait that a person ends

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))
_ENDED = {
    "signal": "a signal brought",
    "timer": "the sleep ended",
    "default": "nobody answered, so it took",
    "timeout": "its time ran out",
}


def when(moment: str) -> str:
    seconds = (datetime.fromisoformat(moment) - datetime.fromtimestamp(now(), UTC)).total_seconds()
    unit, size = next((u for u in _UNITS if abs(seconds) >= 2 * u[1]), _UNITS[-1])
    span = counted(round(abs(seconds) / size), unit)
    return f"{render.local_time(moment)} ({f'in {span}' if seconds > 0 else f'{span} ago'})"


def wait(one: Data, owner: str | None) -> Iterator[Line]:
    yield from _subject(one)
    terms = [f"Since {when(one['since'])}."] if one["since"] else []
    if one["until"] and one["kind"] not in ("sleep", "limit"):
        terms.append(f"{'Expired' if one['over'] else 'Expires'} {when(one['until'])}.")
    if one["kind"] in ANSWERED and one["allowed"]:
        terms.append(f"Only {', '.join(one['allowed'])} may answer.")
    elif one["kind"] in ANSWERED and owner is not None:
        terms.append(f"Its owner {owner} may answer, or a call that names no user.")
    yield from ([(f"  {term}", "dim")] for term in terms)


def _subject(one: Data) -> Iterator[Line]:
    kind, value = one["kind"], one["value"]
    if kind == "sleep":
        yield [("Sleeps", "bold yellow"), f" until {when(one['until'])}"]
    elif kind == "signal":
        yield [("Waits for signal", "bold yellow"), f" {one['signal']}"]
    elif kind == "children":
        yield [("Waits for its children", "bold yellow")]
    elif kind == "limit":
        yield [("Waits for limit", "bold yellow"), f" {value['name']} until {when(one['until'])}"]
    elif kind == "budget":
        used = round(value["used"], 6)
        yield [("Budget spent", "bold yellow"), f": {value['limit']}, with {used:,} used"]
    elif kind == "unknown_outcome":
        yield [("Unknown outcome", "bold yellow"), (f" {one['id']}", "dim")]
        yield [f"  Effect {value['effect']}({render.compact(value['args'])[1:-1]}) was begun,"]
        yield ["  but its end was not recorded. Find out whether it took place."]
        yield [f"  Its idempotency key: {value['key']}"]
    else:
        yield [("Question", "bold yellow"), (f" {one['id']}", "dim")]
        yield from render.block(value)
        if schema := one["response_schema"]:
            yield [(f"  The answer must fit {render.compact(schema)}", "dim")]


def answer(one: Data) -> Line:
    who = "a call that named no user" if one["by"] is None else one["by"]
    said = _ENDED.get(one["source"], f"{who} answered")
    if one["source"] not in ("timer", "timeout"):
        said += f" {render.compact(one['answer'])}"
    about = (f"  {render.glance(one['question'])}", "dim")
    return [(f"  {render.local_time(one['at'])}", "dim"), f"  {said}", about]


def children(counts: Data) -> str:
    return ", ".join(f"{count:,} {word}" for word, count in counts.items())


def remarks(thread: Data) -> Iterator[Line]:
    """What keeps the thread where it is, besides its waits."""
    status = thread["status"]
    if thread["cancelled"] and status != "queued":
        running = "It has been cancelled, and stops when its running tasks let it."
        yield [running if status == "running" else "It was cancelled, so no worker takes it up."]
    elif status == "queued" and thread["error"] and thread["wake_at"] and not thread["due"]:
        yield [f"It has failed, and is tried again at {render.local_time(thread['wake_at'])}."]
    elif status == "queued":
        yield ["A run is queued, and starts when it is due and a worker takes it up."]
    elif status == "crashed":
        again = f" Workers have died on it too: {thread['crashes']}." if thread["crashes"] else ""
        yield [f"Its process died, and no worker has taken it up.{again}"]
    elif thread["parked"]:
        yield ["It is parked, so no worker takes it up."]
    elif thread["overdue"]:
        said = ": no worker has taken it up. Is one running for its graph?"
        yield [("Overdue", "bold red"), said]
    elif thread["due"]:
        yield ["It is due, and goes on when a worker takes it up."]
    elif thread["stopped"] and not thread["waits"]:
        yield ["It was stopped (cancelled, interrupted or drained), and no worker takes it up."]
    elif status == "paused" and not thread["waits"]:
        yield ["It waits at a breakpoint, after an edit or as imported, for a call to continue it."]
    if thread["withheld"] and status != "done":
        yield [
            f"Not stored, being secret or no plain data: {', '.join(thread['withheld'])}. "
            "Whoever continues the thread must give that again."
        ]


@dataclass
class Commands:
    """Command lines for one thread, ready to paste."""

    thread_id: str
    db: str | None
    target: str = "TARGET"
    user: str | None = None

    def next_steps(self, thread: Data) -> Iterator[Line]:
        if thread["status"] not in ("done", "running", "queued", "new") and thread["next"]:
            for purpose, command in dict.fromkeys(self._steps(thread)):
                yield [(f"{purpose}: ", "dim"), command]

    def _steps(self, thread: Data) -> Iterator[tuple[str, str]]:
        waits = [one for one in thread["waits"] if not one["over"]]
        several = sum(one["kind"] in ANSWERED for one in thread["waits"]) > 1
        for one in waits:
            yield from self._ending(one, several)
        if thread["cancelled"] or thread["status"] != "paused" or thread["due"] or not waits:
            again = " --context JSON" * ("context" in thread["withheld"])
            yield "To continue", self._run(self.user) + again
        if thread["status"] == "error" and thread.get("graph") and not thread["parked"]:
            yield "To have a worker go on", self._about_it("retry")
        by_itself = thread["wake_at"] or any(one["kind"] in ("signal", "children") for one in waits)
        if (by_itself or thread["status"] == "crashed") and not thread["cancelled"]:
            parts = sorted({name.partition(".")[0] for name in thread["withheld"]})
            factories = "".join(f" --{part}-factory MODULE:NAME" for part in parts)
            is_projects = ":" not in self.target and self.target != "TARGET"
            worker = self._line("worker", *[self.target] * (not is_projects))
            yield "To have it go on by itself", worker + factories

    def _ending(self, one: Data, several: bool) -> Iterator[tuple[str, str]]:
        allowed = one["allowed"]
        run = self._run(allowed[0] if allowed and self.user not in allowed else self.user)

        def resume(answer: str) -> str:
            given = f'{{"{one["id"]}": {answer}}}' if several else answer
            return f"{run} --resume {given if given == 'JSON' else render.quoted(given)}"

        if one["kind"] == "answer":
            yield "To answer", resume("JSON")
        elif one["kind"] == "unknown_outcome":
            yield "If it took place", resume('{"result": JSON}')
            yield "To call it again", resume('{"retry": true}')
        elif one["kind"] == "budget":
            yield "To go on", f"{run} --max-{one['value']['limit']} MORE"
        elif one["kind"] == "signal":
            yield "To signal", self._about_it("signal", one["signal"], "JSON")

    def _about_it(self, command: str, *more: str) -> str:
        if any(word.startswith("-") for word in (self.thread_id, *more)):
            return render.command(command, *self._db(), "--", self.thread_id, *more)
        return self._line(command, self.thread_id, *more)

    def _run(self, user: str | None) -> str:
        as_user = () if user is None else ("--user", user)
        return self._line("run", self.target, "--thread", self.thread_id, *as_user)

    def _line(self, *words: str) -> str:
        return render.command(*words, *self._db())

    def _db(self) -> tuple[str, ...]:
        db = self.db
        if db is None or db == os.environ.get("PERDURE_DB"):
            return ()
        return "--db", "URL" if "://" in db and not db.startswith("sqlite:") else db
