"""`perdure studio`: the page that shows a database's threads."""

from __future__ import annotations

from contextlib import closing

from perdure._model.errors import StorageError
from perdure._storage import savers
from perdure._storage.sqlite import SqliteDatabase
from perdure.cli import options, service
from perdure.cli.commands import serve
from perdure.cli.reports import as_wrong_usage


def studio(
    given: options.Targets = None,
    host: serve.Host = "127.0.0.1",
    port: serve.Port = 2025,
    no_auth: serve.NoAuth = False,
    allow_host: serve.Hosts = None,
    db: options.Db = None,
) -> int:
    """See threads in a browser. With targets, also run and answer them; without, only read.

    Set PERDURE_API_KEY to require that key.
    """
    if given:
        return serve.serve(
            given, host=host, port=port, no_auth=no_auth, allow_host=allow_host, db=db
        )
    with service.needing_the_extra():
        from perdure._project.project import Project
        from perdure.server import serving
        from perdure.server.app import guarded_app
        from perdure.server.studio import mount

    app = guarded_app(serve.settings_of(Project(), host, no_auth, allow_host, None, None), [])
    with (
        service.logging_to_stderr(),
        _for_reading(db) as saver,
        closing(serving.listen(host, port)) as listener,
    ):
        mount(app, saver, acts=False)
        server = serving.Server(app)
        with service.draining(server.stop, 5):
            about = (serving.url_of(listener), saver._log.tables.where)
            serve.logger.info("Serving Studio, read-only, at %s on %s.", *about)
            server.serve_on(listener)
    return 0


def _for_reading(db: str | None) -> savers.Saver:
    """SQLite is told so, since it would otherwise tidy the file when it closes it."""
    where = options.DEFAULT_DB if db is None else db
    options.check_address("--db", db)
    if savers.is_postgres(where):
        return options.open_saver(db, create=False)
    with as_wrong_usage(StorageError, ValueError):
        database = SqliteDatabase(savers._path(where), create=False, read_only=True)
        saver = savers.SqliteSaver(database, serde=options.encryption())
        saver.setup()
    return saver
