"""An empty database of each kind, for a fixture."""

from contextlib import contextmanager


@contextmanager
def new_database(request, kind):
    if kind == "sqlite":
        yield request.getfixturevalue("tmp_path_factory").mktemp("server") / "perdure.db"
    else:
        from tests.support import temporal  # its SDK is missing where only the core is tested

        with request.getfixturevalue("postgres_server").schema() as url:
            yield temporal.Scheduled(url) if kind == "temporal" else url
