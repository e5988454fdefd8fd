"""`perdure worker`: finishes crashed runs, and wakes the threads that are due."""

from __future__ import annotations

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer

from perdure._api.graph import AnyGraph
from perdure._storage import live
from perdure.cli import cluster, options, targets
from perdure.cli.commands import prune
from perdure.cli.commands.upkeep import counted
from perdure.cli.exits import FAILED, INTERRUPTED, UsageError
from perdure.cli.failures import trace_of
from perdure.cli.terminal import lines_of, visible

logger = logging.getLogger("perdure.worker")

_GRACE = 2.0  # seconds past the drain timeout, for cancelled runs to let go of their threads
_DRAINING = b"Draining. Press Ctrl-C to quit without waiting for running tasks.\n"


Config = Annotated[
    str | None,
    typer.Option("--config", metavar="FILE", help="Without targets; by default langgraph.json."),
]


def _factory(what: str) -> Any:
    help = f"A function from a thread's ThreadInfo to the {what} that could not be stored."
    return typer.Option(metavar="MODULE:NAME", help=help)


def worker(
    given: options.Targets = None,
    config: Config = None,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many threads run at once.")
    ] = 32,
    drain_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long runs get to stop.")
    ] = 30.0,
    max_crashes: Annotated[
        int, typer.Option(min=1, metavar="N", help="Park a thread that kills N workers in a row.")
    ] = 5,
    keep_last: prune.KeepLast = None,
    max_age: prune.MaxAge = None,
    include: prune.Include = None,
    context_factory: Annotated[str | None, _factory("context")] = None,
    config_factory: Annotated[str | None, _factory("config")] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit when nothing is due.")] = False,
    temporal: cluster.Address = None,
    temporal_namespace: cluster.Namespace = None,
    temporal_task_queue: cluster.TaskQueue = cluster.DEFAULT_QUEUE,
    temporal_tls: cluster.Tls = False,
    db: options.Db = None,
) -> int:
    """Finish crashed runs, wake timers and signals, and apply retention.

    SIGTERM and Ctrl-C drain: runs stop at their next step, for the next worker to take up.
    """
    from perdure.worker import Worker  # asyncio is slow to import

    if not math.isfinite(drain_timeout):
        raise UsageError("--drain-timeout must be a finite number of seconds.")
    prunes = any(flag is not None for flag in (keep_last, max_age, include or None))
    retention = prune.policy(keep_last, max_age, include) if prunes else None
    project = None if given and not config else project_of(given, config)
    graphs = [] if project else graphs_of(given)
    db = db or os.environ.get("PERDURE_DB", db)  # the project's .env may have set it
    if once and temporal is not None:
        raise UsageError("--once goes straight to the database. Leave it or --temporal out.")
    via = cluster.temporal_of(db, temporal, temporal_namespace, temporal_task_queue, temporal_tls)
    settings: dict[str, Any] = {
        "scheduler": cluster.scheduler_on(via, concurrency),
        "context": None if context_factory is None else targets.function(context_factory),
        "config": None if config_factory is None else targets.function(config_factory),
        "retention": retention,
        "concurrency": concurrency,
        "max_crashes": max_crashes,
        "drain_timeout": drain_timeout,
    }
    with options.open_saver(db, create=True) as saver, _logging():
        options.warn_of_own_savers(graphs, saver, db)
        if project is None:
            service = Worker(graphs, checkpointer=saver, **settings)
        else:
            service = _for_server(project, saver, settings)
        labels = ", ".join(project.graphs if project else (graph._plan.label for graph in graphs))
        with _draining(service.stop, drain_timeout):
            logger.info("Serving %s on %s.", labels, saver._log.tables.where)
            if once:
                logger.info("Took up %s.", counted(service.run_once(), "run"))
            else:
                service.run_until_stopped()
        logger.info("Stopped.")
    return 0


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}. Install it with: pip install 'perdure[server]'") from None


def project_of(given: list[str] | None, config: str | None) -> Any:
    from perdure.server import project

    with needing_the_extra():
        return project.load(given or (), config)


def _for_server(project: Any, saver: Any, settings: dict[str, Any]) -> Any:
    """A worker that also takes the runs and crons that `perdure serve` has accepted."""
    from perdure.server.backend import Backend

    with needing_the_extra():
        import cronsim  # noqa: F401  (now, and not at a cron's first tick)
    for note in project.notes:
        logger.warning("%s", note)
    logging.getLogger("perdure.server").parent = logger
    return Backend(saver, project).worker(**settings)


def graphs_of(given: list[str] | None, config: str | None = None) -> list[AnyGraph]:
    """The graphs that a command's TARGET arguments mean."""
    if not given or config:
        served = project_of(given, config).graphs.values()
        both = (graph for one in served if one.graph for graph in (one.graph, one.labelled))
        return list({id(graph): graph for graph in both}.values())
    found: dict[str, tuple[str, AnyGraph]] = {}
    for target in dict.fromkeys(given):
        graph = targets.load(target)
        for label in graph._plan.labels:
            other, known = found.setdefault(label, (target, graph))
            if known._plan is not graph._plan:
                raise UsageError(
                    f"{other} and {target} both go by {label!r}, so their threads cannot be told "
                    "apart. Give each a name of its own with compile(name=...)."
                )
    return list({id(graph): graph for _, graph in found.values()}.values())


class _Formatter(logging.Formatter):
    """Users' text can neither steer a terminal nor pass for an entry of its own."""

    def format(self, record: logging.LogRecord) -> str:
        text = f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"
        if record.exc_info and record.exc_info[1]:
            text += f"\n{trace_of(record.exc_info[1]).rstrip()}"
        return "\n  ".join(map(visible, lines_of(text)))


@contextmanager
def _logging() -> Iterator[None]:
    handler, before = logging.StreamHandler(sys.stderr), (logger.level, logger.propagate)
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logger.level or logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


@contextmanager
def _draining(stop: Callable[[], None], timeout: float) -> Iterator[None]:
    """SIGTERM or Ctrl-C calls `stop`, and from then on the process has a deadline."""
    asked = threading.Event()

    def drain(number: int, _frame: object) -> None:
        if asked.is_set():
            if number == signal.SIGINT:
                os._exit(INTERRUPTED)
            return
        asked.set()
        stop()
        # Python cannot end a thread, and at its exit waits for those that run nodes.
        deadline = threading.Timer(min(timeout + _GRACE, threading.TIMEOUT_MAX), _give_up)
        deadline.daemon = True
        deadline.start()
        with suppress(OSError):
            os.write(2, _DRAINING)

    numbers = (signal.SIGTERM, signal.SIGINT)
    before = {number: signal.signal(number, drain) for number in numbers}
    try:
        yield
        # Closing the database would free the threads of nodes that still run.
        while asked.is_set() and live.holders:
            time.sleep(0.02)
    except BaseException as error:
        logger.critical("The worker cannot go on.", exc_info=error)
        _quit(FAILED)
    finally:
        for number in () if asked.is_set() else numbers:
            signal.signal(number, before[number])


def _give_up() -> None:
    if stuck := len(live.holders):
        logger.warning("Left %s unfinished, for the next worker.", counted(stuck, "run"))
    _quit(0)


def _quit(code: int) -> None:
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(code)
