"""`perdure replay`: runs recorded threads through today's code, as a gate before a deploy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure._model.errors import NotRecordedError, PerdureError
from perdure._project.errors import UsageError
from perdure._storage.log import RowLog
from perdure._threads import listing
from perdure._threads.data import to_data
from perdure._threads.inspection import Data
from perdure.cli import json_input, options, terminal
from perdure.cli.exits import FAILED
from perdure.cli.options import option
from perdure.cli.reports import as_wrong_usage, counted
from perdure.cli.terminal import Line, lines_of, stderr

if TYPE_CHECKING:
    from perdure.testing import ReplayResult
    from perdure.testing._replay.replaying import Replayer

_USUAL, _NAMED = 100, 5  # threads that are replayed by default, and named for one divergence
_STYLES = {"-": "red", "+": "green"}

Job = tuple[str, Callable[[], "ReplayResult"]]


def replay(
    target: options.Target,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", help="From `perdure export`.")
    ] = None,
    thread: Annotated[
        list[str] | None, option("--thread", "ID", "A thread of the database.")
    ] = None,
    last: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help=f"The graph's newest threads; by default {_USUAL}."),
    ] = None,
    live: Annotated[
        list[str] | None, typer.Option(metavar="model", help="Ask the real model.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A state key that may differ.")
    ] = None,
    context: Annotated[
        str | None, typer.Option(metavar="JSON|@FILE|-", help="In place of the recorded one.")
    ] = None,
    db: options.Db = None,
    json: options.Json = False,
) -> int:
    """Run recorded threads through this code, with no call of a model, a tool or an effect.

    The exit code is 1 if any diverges or cannot be replayed.
    """
    from perdure.cli import graphs
    from perdure.testing._replay.replaying import Replayer

    if sum(map(bool, (files, thread, last))) > 1:
        raise UsageError("Choose threads in one way: by --thread, by --last or as files.")
    screen = terminal.private_stdout() if json else terminal.stdout()
    served, _ = graphs.of_target(target)
    graph = served.graph or graphs.made_for_reading(served)
    with as_wrong_usage(ValueError):
        given = context and json_input.read("--context", context)
        replayer = Replayer(graph, live or (), ignore or (), given)
    with ExitStack() as stack:
        if files:
            jobs = [(str(file), partial(_of_file, replayer, file)) for file in files]
        else:
            log = stack.enter_context(options.reading(db))
            ids = [options.known_thread(log, id).thread_id for id in thread or ()]
            ids = ids or _newest(log, {served.id, *graph._plan.labels}, last or _USUAL)
            jobs = [(id, partial(replayer.replay, log, id)) for id in ids]
        report = _report(jobs, skips_unrecorded=not (files or thread))
    screen.json(to_data(report)) if json else screen.lines(_lines(report))
    return FAILED if report["divergences"] or report["errors"] else 0


def _of_file(replayer: Replayer, file: Path) -> ReplayResult:
    from perdure.testing._replay import sources

    return replayer.replay(sources.of_file(file), None)


def _newest(log: RowLog, labels: set[str], most: int) -> list[str]:
    from perdure.testing._replay.script import is_approval

    found = listing.listed(log, ["paused", "done", "error"])
    ours = (one for one in found if one.graph in labels and not is_approval(one))
    if not (ids := [one.thread_id for one in islice(ours, most)]):
        raise UsageError(
            f"{log.tables.where} has no thread of this graph. If they go by another name, give "
            "them with --thread."
        )
    return ids


def _report(jobs: Sequence[Job], skips_unrecorded: bool) -> Data:
    from rich.progress import track

    groups: dict[Any, Data] = {}
    report: Data = {"ok": [], "divergences": [], "errors": {}, "unrecorded": []}
    is_hidden = not stderr().can_redraw
    for name, job in track(jobs, "Replaying", console=stderr(), transient=True, disable=is_hidden):
        try:
            found = job().divergence
        except (PerdureError, ValueError, OSError) as error:
            if skips_unrecorded and isinstance(error, NotRecordedError):
                report["unrecorded"].append(name)
            else:
                report["errors"][name] = str(error)
            continue
        if found is None:
            report["ok"].append(name)
            continue
        lines = tuple(line for line in found.diff.split("\n") if line[:1] in _STYLES)
        new = {**asdict(found), "diff": found.diff, "threads": []}
        groups.setdefault((found.node, found.kind, lines), new)["threads"].append(name)
    if len(report["unrecorded"]) == len(jobs):  # a gate must not pass by checking nothing
        raise UsageError(
            f"None of the {counted(len(jobs), 'thread')} was recorded. Compile the graph with "
            "record=True, or pass --record to `perdure run`, `serve` or `worker`."
        )
    return report | {"divergences": sorted(groups.values(), key=lambda one: -len(one["threads"]))}


def _lines(report: Data) -> Iterator[Line]:
    for group in report["divergences"]:
        threads = group["threads"]
        where = f"{group['kind']} at node {group['node']}"
        yield [(f"{counted(len(threads), 'thread')}: {where}", "bold")]
        yield from ([(f"  {line}", _STYLES.get(line[:1], ""))] for line in lines_of(group["diff"]))
        others = ", ".join(["", *threads[1:_NAMED], *["…"] * (len(threads) > _NAMED)])
        yield [(f"  {threads[0]} (turn {group['turn']}){others}", "dim")]
    for name, message in report["errors"].items():
        yield [(f"{name}: ", "bold red"), message]
    diverged = sum(len(group["threads"]) for group in report["divergences"])
    verdict = (f"{diverged:,} diverged", "bold red") if diverged else ("none diverged", "green")
    yield [f"Replayed {counted(len(report['ok']) + diverged, 'thread')}: ", verdict, "."]
    if skipped := report["unrecorded"]:
        yield [(f"Skipped {counted(len(skipped), 'thread')} without a record.", "dim")]
