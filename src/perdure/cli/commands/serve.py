"""`perdure serve`: the HTTP API, with a worker inside."""

from __future__ import annotations

import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    redirect_stdout,
)
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from perdure._project.errors import UsageError
from perdure.cli import cluster, options, service
from perdure.cli.commands.worker import Config, worker_of
from perdure.cli.options import option
from perdure.cli.reports import as_wrong_usage

if TYPE_CHECKING:
    from perdure._project.project import Project
    from perdure.server.backend import Backend
    from perdure.server.settings import Settings

logger = logging.getLogger("perdure.server")


Host = Annotated[str, option("--host", "ADDRESS", "Any but loopback needs auth.")]
Port = Annotated[int, option("--port", "N", "0 takes a free one.", min=0, max=65535)]
NoAuth = Annotated[bool, option("--no-auth", None, "Listen beyond loopback without auth.")]
Hosts = Annotated[list[str] | None, option("--allow-host", "NAME", "A name to answer to.")]
Origins = Annotated[
    list[str] | None, option("--allow-origin", "URL", "A site whose pages may call the API.")
]
Urls = Annotated[
    list[str] | None, option("--allow-url", "URL", "The start of URLs that the server may call.")
]


def serve(
    given: options.Targets = None,
    config: Config = None,
    host: Host = "127.0.0.1",
    port: Port = 2024,
    no_auth: NoAuth = False,
    allow_host: Hosts = None,
    allow_origin: Origins = None,
    allow_url: Urls = None,
    max_body: Annotated[int, option("--max-body", "MIB", "Of a request.", min=1)] = 25,
    max_queue: Annotated[
        int, option("--max-queue", "N", "Unfinished runs.", min=1, max=10**9)
    ] = 10_000,
    concurrency: Annotated[
        int, option("--concurrency", "N", "Runs at once.", min=1, max=10**6)
    ] = 100,
    drain_timeout: Annotated[
        float, option("--drain-timeout", "SECONDS", "How long runs get to stop.", min=0)
    ] = 30.0,
    no_worker: Annotated[
        bool, option("--no-worker", None, "Only the API; other processes do the runs.")
    ] = False,
    loop_only: Annotated[
        bool, option("--loop-only", None, "Only the stateless loop, with no database.")
    ] = False,
    stdio: Annotated[
        bool, option("--stdio", None, "Serve MCP on standard input and output, and no HTTP.")
    ] = False,
    reload: Annotated[bool, option("--reload", None, "Restart when the code changes.")] = False,
    temporal: cluster.Address = None,
    temporal_namespace: cluster.Namespace = None,
    temporal_task_queue: cluster.TaskQueue = cluster.DEFAULT_QUEUE,
    temporal_tls: cluster.Tls = False,
    record: options.Record = False,
    db: options.Db = None,
) -> int:
    """Serve graphs over HTTP to LangGraph's clients. Without targets, those of langgraph.json.

    Set PERDURE_API_KEY to require that key of every request.
    """
    service.check_drain_timeout(drain_timeout)
    running: dict[str, Any] = {"concurrency": concurrency, "drain_timeout": drain_timeout}
    opened = partial(_backend, db=db, max_queue=max_queue, record=record, of_targets=bool(given))
    if stdio:
        if reload or loop_only or temporal:
            raise UsageError("--stdio goes with none of --reload, --loop-only and --temporal.")
        return _serve_stdio(given, config, opened, max_body << 20, None if no_worker else running)
    if reload:
        return _reloading(os.path.dirname(config or "") or ".")
    with service.needing_the_extra():
        from perdure._project import project as projects
        from perdure.server import serving
        from perdure.server.app import api_app
        from perdure.server.mounting import mounted

    with service.logging_to_stderr():
        if loop_only and given:
            raise UsageError("--loop-only serves no graphs. Leave out the targets, or the option.")
        bare = loop_only and config is None  # a --config still brings its auth and CORS
        project = projects.Project() if bare else projects.load(given or (), config)
        allowed = (allow_host, allow_origin, allow_url)
        settings = settings_of(project, host, no_auth, *allowed, max_body=max_body << 20)
        if loop_only:
            return _serve_loop(settings, project.prefix, port, drain_timeout)
        via = cluster.temporal_of(
            db, temporal, temporal_namespace, temporal_task_queue, temporal_tls
        )
        with (
            closing(serving.listen(host, port)) as listener,
            opened(project) as backend,
            cluster.announcing_runs(via if no_worker else None, backend),
        ):
            scheduler = cluster.scheduler_on(via, concurrency)
            worker = None if no_worker else worker_of(backend, **running, scheduler=scheduler)
            server = serving.Server(mounted(api_app(settings, backend), project.prefix), worker)
            with service.draining(server.stop, drain_timeout):
                about = (", ".join(project.graphs), serving.url_of(listener) + project.prefix)
                logger.info("Serving %s at %s on %s.", *about, backend.log.tables.where)
                server.serve_on(listener)
    return 0


@contextmanager
def _backend(
    project: Project, db: str | None, max_queue: int, record: bool, of_targets: bool
) -> Iterator[Backend]:
    from perdure.server.backend import Backend

    options.compare_savers(filter(None, (one.graph for one in project.graphs.values())), db)
    with (
        options.open_saver(db, create=True) as saver,
        closing(Backend(saver, project, max_queue)) as backend,
    ):
        saver._log.records_all = record
        backend.offer_runs(to_targets=of_targets)
        for note in project.notes:
            logger.warning("%s", note)
        yield backend


def _reloading(folder: str) -> int:
    with service.needing_the_extra():
        from perdure.server.reloading import reloading

    with service.logging_to_stderr():
        return reloading([one for one in sys.argv[1:] if one != "--reload"], folder)


def _serve_stdio(
    given: list[str] | None,
    config: str | None,
    opened: Callable[[Project], AbstractContextManager[Backend]],
    max_body: int,
    working: dict[str, Any] | None,
) -> int:
    with service.needing_the_extra():
        from perdure._project import project as projects
        from perdure.server.app import api_app
        from perdure.server.settings import Settings
    with service.needing_the_extra("mcp"):
        import anyio

        from perdure.server.protocols.mcp import stdio

    with service.logging_to_stderr(), ExitStack() as stack:
        with redirect_stdout(sys.stderr):  # the client reads nothing but messages
            project = projects.load(given or (), config)
        backend = stack.enter_context(opened(project))
        app = api_app(Settings(app=project.app, max_body=max_body), backend)
        where = backend.log.tables.where
        logger.info("Serving %s over MCP on %s.", ", ".join(project.graphs), where)
        worker = nullcontext() if working is None else worker_of(backend, **working)
        anyio.run(stdio.serve, app, worker)
    return 0


def _serve_loop(settings: Settings, prefix: str, port: int, drain_timeout: float) -> int:
    from perdure.server import serving
    from perdure.server.app import create_loop_app
    from perdure.server.mounting import mounted

    with closing(serving.listen(settings.host, port)) as listener:
        server = serving.Server(mounted(create_loop_app(replace(settings, app=None)), prefix))
        server.config.timeout_graceful_shutdown = math.ceil(drain_timeout)  # a cut run is lost
        with service.draining(server.stop, drain_timeout):
            logger.info("Serving the stateless loop at %s.", serving.url_of(listener) + prefix)
            server.serve_on(listener)
    return 0


def settings_of(
    project: Project,
    host: str,
    no_auth: bool,
    hosts: list[str] | None,
    origins: list[str] | None,
    urls: list[str] | None,
    **limits: Any,
) -> Settings:
    from perdure.server.guard import is_loopback
    from perdure.server.settings import API_KEY, Settings, api_key
    from perdure.server.urls import AllowList

    key = api_key()
    if not (is_loopback(host) or key or project.auth or no_auth):
        raise UsageError(
            f"Anyone who can reach {host!r} could run graphs and read every thread. Set {API_KEY}, "
            "add `auth` to langgraph.json or, if something in front checks callers, pass --no-auth."
        )
    cors = dict(project.cors)
    if origins:
        listed = [origin.rstrip("/") for origin in origins]
        cors["allow_origins"] = [*cors.get("allow_origins", ()), *listed]
    with as_wrong_usage(ValueError):
        allowed = AllowList(urls or ())
    own = (project.app, project.guards_app)
    return Settings(host, key, project.auth, hosts or (), allowed, cors, *own, **limits)
