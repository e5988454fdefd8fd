"""The `--temporal` flags of `serve` and `worker`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from perdure._project.errors import UsageError
from perdure._storage.savers import is_postgres
from perdure.cli.options import option
from perdure.cli.reports import as_wrong_usage

if TYPE_CHECKING:
    from perdure._storage.queue.runs import QueuedRun
    from perdure.server.backend import Backend
    from perdure.worker.ports import Scheduler
    from perdure.worker.temporal import Temporal


Address = Annotated[
    str | None,
    option("--temporal", "HOST:PORT", "Have Temporal schedule runs.", envvar="PERDURE_TEMPORAL"),
]
# Temporal's own loader reads the variables of these two, and TEMPORAL_API_KEY.
Namespace = Annotated[str | None, option("--temporal-namespace", "NAME", "Or TEMPORAL_NAMESPACE.")]
Tls = Annotated[
    bool, option("--temporal-tls", None, "Or TEMPORAL_TLS. TEMPORAL_API_KEY implies it.")
]
TaskQueue = Annotated[
    str, option("--temporal-task-queue", "NAME", "One per database.", envvar="TEMPORAL_TASK_QUEUE")
]
DEFAULT_QUEUE = "perdure"


def temporal_of(
    db: str | None, address: str | None, namespace: str | None, task_queue: str, tls: bool
) -> Temporal | None:
    """Checks all that it can before a database is opened."""
    if address is None:
        if namespace is not None or tls:
            raise UsageError("The --temporal-... flags need --temporal HOST:PORT.")
        return None
    import asyncio

    with as_wrong_usage(ImportError):
        from perdure.worker.temporal.connection import Temporal
        from perdure.worker.temporal.scheduler import NEEDS_POSTGRES
    if not is_postgres(db or ""):
        raise UsageError(f"{NEEDS_POSTGRES} Give --db postgresql://..., or leave --temporal out.")
    given = {name: value for name, value in (("namespace", namespace), ("tls", tls)) if value}
    with as_wrong_usage(ValueError):
        temporal = Temporal(address, task_queue, **given)
        asyncio.run(temporal.check())
    return temporal


def scheduler_on(temporal: Temporal | None, concurrency: int) -> Scheduler | None:
    if temporal is None:
        return None
    from perdure.worker.temporal import TemporalScheduler

    return TemporalScheduler(temporal, concurrency)


@contextmanager
def announcing_runs(temporal: Temporal | None, backend: Backend) -> Iterator[None]:
    """Tell Temporal of each run that the API accepts. A delayed one becomes a timer there."""
    if temporal is None:
        yield
        return
    from perdure.worker.finding import awaiting
    from perdure.worker.temporal.dispatch import announcing

    def listen(run: QueuedRun | None) -> None:
        if run is not None:
            announce(awaiting(run)._replace(wake_at=run.due_at or None))

    with announcing(temporal) as announce:
        backend.log.listeners.append(listen)
        try:
            yield
        finally:
            backend.log.listeners.remove(listen)
