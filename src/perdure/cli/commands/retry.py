"""`perdure retry`: has workers go on with threads that failed or were stopped."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any

import typer

from perdure._project.errors import UsageError
from perdure._threads import listing
from perdure._threads.data import to_data
from perdure.cli import options
from perdure.cli.reports import counted, name_failures
from perdure.cli.terminal import stdout

Status = StrEnum("Status", ["error", "crashed"])

_NO_GRAPH = (
    "it was imported without its graph, so no worker would take it. Import it again with that "
    "graph as TARGET, or continue it with `perdure run`"
)


def retry(
    thread_ids: Annotated[list[str] | None, typer.Argument(metavar="[ID...]")] = None,
    status: Annotated[Status | None, typer.Option(help="Every thread with this status.")] = None,
    graph: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="With --status, only this graph's.")
    ] = None,
    db: options.Db = None,
    json: options.Json = False,
) -> None:
    """Have a worker go on with threads that failed or were cancelled, from their last steps."""
    if bool(thread_ids) == bool(status) or (graph and not status):
        raise UsageError("Give the ids of threads, or --status error and perhaps --graph.")
    others: list[str] = []
    with options.threads_with(db, *thread_ids or ()) as threads:
        if status is not None:
            wanted: Any = [status.value]
            found = [*listing.listed(threads._log, wanted)]
            others = sorted({one.graph for one in found}.difference(graph)) if graph else []
            thread_ids = [one.thread_id for one in found if not graph or one.graph in graph]
        infos = [options.known_thread(threads._log, id) for id in thread_ids or ()]
        failed = (one for one in infos if one.status == "error" and not one.failed_to_start)
        orphans = [one.thread_id for one in failed if not one.graph]
        retried = {id: id not in orphans and threads.retry(id) for id in thread_ids or ()}
    done, left = ([id for id in retried if retried[id] is was] for was in (True, False))
    if json:
        stdout().json(to_data({"retried": done, "left": left}))
    else:
        stdout().say(f"Queued {counted(len(done), 'thread')} for a worker to go on with.")
        if others and not done:
            stdout().say(f"The threads with this status are of other graphs: {', '.join(others)}.")
        for id in () if status else (id for id in left if id not in orphans):
            stdout().say(f"Thread {id} has neither failed nor been stopped. See `perdure show`.")
    name_failures({f"thread {id!r}": _NO_GRAPH for id in orphans})
