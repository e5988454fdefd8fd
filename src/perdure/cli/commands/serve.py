"""`perdure serve`: the HTTP API, with a worker inside."""

from __future__ import annotations

import logging
import math
import os
import sys
from contextlib import ExitStack, closing, nullcontext, redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure._project.errors import UsageError
from perdure.cli import cluster, options, service
from perdure.cli.commands.worker import Config, worker_of

if TYPE_CHECKING:
    from perdure._project.project import Project
    from perdure.server.settings import Settings

logger = logging.getLogger("perdure.server")


def _option(flag: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, **more)


Host = Annotated[str, _option("--host", "ADDRESS", "Any but loopback needs auth.")]
Port = Annotated[int, _option("--port", "N", "0 takes a free one.", min=0, max=65535)]
NoAuth = Annotated[bool, _option("--no-auth", None, "Listen beyond loopback without auth.")]
Hosts = Annotated[list[str] | None, _option("--allow-host", "NAME", "A name to answer to.")]
Origins = Annotated[
    list[str] | None, _option("--allow-origin", "URL", "A site whose pages may call the API.")
]
Urls = Annotated[
    list[str] | None, _option("--allow-url", "URL", "The start of URLs that the server may call.")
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
    max_body: Annotated[int, _option("--max-body", "MIB", "Of a request.", min=1)] = 25,
    max_queue: Annotated[
        int, _option("--max-queue", "N", "Unfinished runs.", min=1, max=10**9)
    ] = 10_000,
    concurrency: Annotated[
        int, _option("--concurrency", "N", "Runs at once.", min=1, max=10**6)
    ] = 100,
    drain_timeout: Annotated[
        float, _option("--drain-timeout", "SECONDS", "How long runs get to stop.", min=0)
    ] = 30.0,
    no_worker: Annotated[
        bool, _option("--no-worker", None, "Only the API; other processes do the runs.")
    ] = False,
    loop_only: Annotated[
        bool, _option("--loop-only", None, "Only the stateless loop, with no database.")
    ] = False,
    stdio: Annotated[
        bool, _option("--stdio", None, "Serve MCP on standard input and output, and no HTTP.")
    ] = False,
    reload: Annotated[bool, _option("--reload", None, "Restart when the code changes.")] = False,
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
    if stdio:
        if reload or loop_only or temporal:
            raise UsageError("--stdio goes with none of --reload, --loop-only and --temporal.")
        working = (
            None if no_worker else {"concurrency": concurrency, "drain_timeout": drain_timeout}
        )
        return _serve_stdio(given, config, db, max_body << 20, max_queue, working)
    if reload:
        return _reloading(os.path.dirname(config or "") or ".")
    with service.needing_the_extra():
        from perdure._project import project as projects
        from perdure.server import serving
        from perdure.server.app import api_app
        from perdure.server.backend import Backend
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
        db = db or os.environ.get("PERDURE_DB")
        via = cluster.temporal_of(
            db, temporal, temporal_namespace, temporal_task_queue, temporal_tls
        )
        with (
            closing(serving.listen(host, port)) as listener,
            options.open_saver(db, create=True) as saver,
            closing(Backend(saver, project, max_queue)) as backend,
            cluster.announcing_runs(via if no_worker else None, backend),
        ):
            saver._log.records_all = record
            compiled = (one.graph for one in project.graphs.values() if one.graph is not None)
            options.warn_of_own_savers(compiled, saver, db)
            backend.offer_runs(to_targets=bool(given))
            for note in project.notes:
                logger.warning("%s", note)
            running = {"concurrency": concurrency, "drain_timeout": drain_timeout}
            scheduler = cluster.scheduler_on(via, concurrency)
            worker = None if no_worker else worker_of(backend, **running, scheduler=scheduler)
            server = serving.Server(mounted(api_app(settings, backend), project.prefix), worker)
            with service.draining(server.stop, drain_timeout):
                about = (", ".join(project.graphs), serving.url_of(listener) + project.prefix)
                logger.info("Serving %s at %s on %s.", *about, saver._log.tables.where)
                server.serve_on(listener)
    return 0


def _reloading(folder: str) -> int:
    with service.needing_the_extra():
        from perdure.server.reloading import reloading

    with service.logging_to_stderr():
        return reloading([one for one in sys.argv[1:] if one != "--reload"], folder)


def _serve_stdio(
    given: list[str] | None,
    config: str | None,
    db: str | None,
    max_body: int,
    max_queue: int,
    working: dict[str, Any] | None,
) -> int:
    with service.needing_the_extra():
        from perdure._project import project as projects
        from perdure.server.app import api_app
        from perdure.server.backend import Backend
        from perdure.server.settings import Settings
    with service.needing_the_extra("mcp"):
        import anyio

        from perdure.server.protocols.mcp import stdio

    with service.logging_to_stderr(), ExitStack() as stack:
        with redirect_stdout(sys.stderr):  # the client reads nothing but messages
            project = projects.load(given or (), config)
        db = db or os.environ.get("PERDURE_DB")
        saver = stack.enter_context(options.open_saver(db, create=True))
        backend = stack.enter_context(closing(Backend(saver, project, max_queue)))
        backend.offer_runs(to_targets=bool(given))
        app = api_app(Settings(app=project.app, max_body=max_body), backend)
        logger.info(
            "Serving %s over MCP on %s.", ", ".join(project.graphs), saver._log.tables.where
        )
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
    try:
        allowed = AllowList(urls or ())
    except ValueError as error:
        raise UsageError(str(error)) from None
    own = (project.app, project.guards_app)
    return Settings(host, key, project.auth, hosts or (), allowed, cors, *own, **limits)
