"""`perdure worker`: finishes crashed runs, and wakes the threads that are due."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure._io.collector import serving_for_long
from perdure._model.policies import RetryPolicy
from perdure._project import targets
from perdure._project.errors import UsageError
from perdure.cli import cluster, options, service
from perdure.cli.commands import prune
from perdure.cli.options import option
from perdure.cli.reports import counted
from perdure.cli.service import logger

if TYPE_CHECKING:
    from perdure._project.graphs import Served
    from perdure._project.project import Project
    from perdure.server.backend import Backend
    from perdure.worker import Worker

_OUTAGES = RetryPolicy(initial_interval=30, max_interval=3600)

Config = Annotated[
    str | None,
    option("--config", "FILE", "Without targets; by default langgraph.json."),
]


def _factory(what: str) -> Any:
    help = f"A function from a thread's ThreadInfo to the {what} that could not be stored."
    return typer.Option(metavar="MODULE:NAME", help=help)


def worker(
    given: options.Targets = None,
    config: Config = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=10**6, metavar="N", help="How many threads run at once.")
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
    retry_errors: Annotated[
        int, typer.Option(min=0, max=10**6, metavar="N", help="Try a failed run again N times.")
    ] = 0,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Serve Prometheus's metrics.")
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="For the metrics, which need no credentials.")
    ] = "127.0.0.1",
    once: Annotated[bool, typer.Option("--once", help="Exit when nothing is due.")] = False,
    temporal: cluster.Address = None,
    temporal_namespace: cluster.Namespace = None,
    temporal_task_queue: cluster.TaskQueue = cluster.DEFAULT_QUEUE,
    temporal_tls: cluster.Tls = False,
    record: options.Record = False,
    db: options.Db = None,
) -> int:
    """Finish crashed runs, wake timers and signals, do the server's runs, and apply retention.

    SIGTERM and Ctrl-C drain: runs stop at their next step, for the next worker to take up.
    """
    from perdure.cli import graphs

    service.check_drain_timeout(drain_timeout)
    prunes = any(flag is not None for flag in (keep_last, max_age, include or None))
    retention = prune.policy(keep_last, max_age, include) if prunes else None
    project = None if given and not config else graphs.of_project(given, config)
    served = [*project.graphs.values()] if project else graphs.of_targets(given or [])
    options.compare_savers(graphs.compiled(served), db, must_agree=project is None)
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
        "retry_errors": _OUTAGES._replace(max_attempts=retry_errors + 1) if retry_errors else None,
    }
    with options.open_saver(db, create=True) as saver, service.logging_to_stderr():
        saver._log.records_all = record
        if project is None:
            running = _for_targets(served, saver, settings)
            names = [one.graph._plan.label if one.graph else one.id for one in served]
        else:
            running, names = _for_project(project, saver, settings), list(project.graphs)
        if metrics_port is not None:
            _serve_metrics(saver, metrics_host, metrics_port)
        with service.draining(running.stop, drain_timeout):
            where = saver._log.tables.where
            logger.info("Serving %s on %s.", ", ".join(dict.fromkeys(names)), where)
            if once:
                logger.info("Took up %s.", counted(running.run_once(), "run"))
            else:
                with serving_for_long():
                    running.run_until_stopped()
        logger.info("Stopped.")
    return 0


def _serve_metrics(saver: Any, host: str, port: int) -> None:
    """Until the process ends."""
    with service.needing_the_extra():
        from prometheus_client import CollectorRegistry, start_http_server

        from perdure.worker.metrics import Metrics
    (registry := CollectorRegistry()).register(Metrics(saver._log))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. See --metrics-port."
        ) from None
    logger.info("Metrics are at http://%s:%d/metrics.", host, server.server_port)


def _for_targets(served: list[Served], saver: Any, settings: dict[str, Any]) -> Worker:
    from perdure.cli import graphs
    from perdure.server.hosting import ServerHost
    from perdure.worker import Worker

    store, host = graphs.store_of(saver), ServerHost(saver, targets=served)
    compiled = [graphs.with_store(graph, store) for graph in graphs.compiled(served)]
    makers = graphs.makers(served, saver, store)
    return Worker(compiled, checkpointer=saver, _host=host, _makers=makers, **settings)


def _for_project(project: Project, saver: Any, settings: dict[str, Any]) -> Worker:
    from perdure.server.backend import Backend

    with service.needing_the_extra():
        import cronsim  # noqa: F401  (now, and not at a cron's first tick)
    for note in project.notes:
        logger.warning("%s", note)
    return worker_of(Backend(saver, project), **settings)


def worker_of(backend: Backend, **settings: Any) -> Worker:
    from perdure.cli import graphs

    makers = graphs.makers(backend.project.graphs.values(), backend.saver, backend.store)
    return backend.worker(_makers=makers, **settings)
