"""`perdure check`: says before a deploy which unfinished threads new code could not resume."""

from __future__ import annotations

from collections.abc import Iterator

from perdure._threads.inspection import Data
from perdure.cli import options, render, terminal
from perdure.cli.exits import FAILED
from perdure.cli.reports import counted
from perdure.cli.terminal import Line


def check(given: options.Targets = None, db: options.Db = None, json: options.Json = False) -> int:
    """List the unfinished threads that this code could not resume.

    No node runs, and nothing is changed. The exit code is 1 if there are any.
    """
    from perdure.cli import graphs
    from perdure.cli.checking import survey

    screen = terminal.private_stdout() if json else terminal.stdout()
    served = graphs.of_targets(given) if given else [*graphs.of_project().graphs.values()]
    options.compare_savers(graphs.compiled(served), db, must_agree=bool(given))
    with options.reading(db) as log:
        report = survey(log, served)
    if json:
        screen.json(report)
    else:
        screen.lines(_report(report))
    return FAILED if report["threads"] else 0


def _report(report: Data) -> Iterator[Line]:
    for thread in report["threads"]:
        name = (f"Thread {thread['thread_id']}", "bold")
        yield [name, ": ", render.status(thread["status"]), (f", graph {thread['graph']}", "dim")]
        for problem in thread["problems"]:
            where = f"In subgraph {problem['subgraph']}: " if problem["subgraph"] else ""
            yield [f"  {where}{problem['message']}"]
    for name, count in report["unseen_subgraphs"].items():
        threads = counted(count, "thread")
        yield [("Not checked: ", "yellow"), f"a graph that {name} calls unseen, in {threads}."]
    for name, count in report["unmade"].items():
        said = f"{counted(count, 'thread')} of {name}, whose factory fails without secrets."
        yield [("Not checked: ", "yellow"), said]
    checked, stuck = counted(report["checked"], "unfinished thread"), len(report["threads"])
    verdict = (f"{stuck:,} could not", "bold red") if stuck else ("none would fail to", "green")
    yield [f"Checked {checked}: ", verdict, " be resumed." if stuck else " resume."]
    if report["skipped"]:
        yield [(f"Skipped {counted(report['skipped'], 'thread')} of other graphs.", "dim")]
