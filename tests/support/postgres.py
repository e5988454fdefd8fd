"""Postgres servers of the tests' own, on free loopback ports."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psycopg
import pytest

from tests.support.postgres_programs import pgbouncer, postgres_folder, unprivileged

PASSWORD = "hunter2-sesame"


def free_port():
    """On Linux it stays bound, so no other test is given it, and a server can still listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform == "linux":
        atexit.register(holder.close)
    else:
        holder.close()
    return port


def _servers_folder():
    folder = Path(tempfile.mkdtemp(prefix="perdure-pg-", dir="/tmp"))
    if user := unprivileged():
        os.chown(folder, user["user"], user["group"])
    return folder


def _launch(command, folder, url, **options):
    """Start a server, and wait until it answers."""
    with open(folder / "log", "a") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, cwd=folder, **unprivileged(), **options
        )
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        try:
            psycopg.connect(url, connect_timeout=5).close()
            return process
        except psycopg.OperationalError:
            time.sleep(0.02)
    process.kill()
    process.wait()
    raise RuntimeError(f"{command[0]} did not start:\n{(folder / 'log').read_text()[-2000:]}")


class Server:
    """With `fsync` off, commits survive any end of the server, though not of the machine."""

    def __init__(self, fsync=False):
        self.folder, self.port = _servers_folder(), free_port()
        self.url = f"postgresql://postgres:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._process, self._owner = None, os.getpid()
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "on" if fsync else "off",
            "max_connections": 200,
        }
        try:
            self._create()
            self.start()
        except BaseException:
            self.close()
            raise

    def _create(self):
        secret = self.folder / "password"
        secret.write_text(PASSWORD)
        secret.chmod(0o644)
        options = [
            "-U",
            "postgres",
            "-A",
            "password",
            "--pwfile",
            secret,
            "--no-sync",
            "-E",
            "UTF8",
        ]
        command = [postgres_folder() / "initdb", "-D", "data", "--locale=C", *options]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, **unprivileged())
        assert not done.returncode, done.stderr.decode()

    def start(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [postgres_folder() / "postgres", "-D", "data", *settings]
        self._process = _launch(command, self.folder, self.url)

    def stop(self, crash=False):
        """With `crash`, it ends without a checkpoint, and must recover when it starts."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait()
            self._process = None

    def restart(self, crash=False):
        self.stop(crash)
        self.start()

    def sql(self, text, arguments=None):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(text, arguments)
            return cursor.fetchall() if cursor.description else None

    def schema_url(self):
        """For `connect`: a schema that does not exist yet."""
        return f"{self.url}?schema=s{uuid.uuid4().hex}"

    @contextmanager
    def schema(self):
        url = self.schema_url()
        yield url
        self.sql(f"DROP SCHEMA IF EXISTS {schema_of(url)} CASCADE")

    def database(self, options=""):
        """The URL of a new, empty database. Any client can open it, LangGraph's included."""
        name = f"d{uuid.uuid4().hex}"
        self.sql(f"CREATE DATABASE {name} TEMPLATE template0 {options}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def close(self):
        if os.getpid() == self._owner:
            self.stop(crash=True)
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def schema_of(url):
    return url.rpartition("schema=")[2]


@contextmanager
def pooled(server):
    """The URL of a PgBouncer in transaction mode, with two sessions that take turns."""
    (program, environment), folder, port = pgbouncer(), _servers_folder(), free_port()
    (folder / "users").write_text(f'"postgres" "{PASSWORD}"\n')
    (folder / "ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = plain\nauth_file = users\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\n"
        "server_reset_query_always = 1\n"  # so that no session state can survive by luck
    )
    for file in folder.iterdir():
        file.chmod(0o644)
    url = server.url.replace(f":{server.port}/", f":{port}/")
    process = _launch([program, "ini"], folder, url, env=environment)
    try:
        yield url
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder)


@cache
def shared_server():
    """One for each test process. A test that restarts a server makes a `Server` of its own."""
    server = Server()
    atexit.register(server.close)
    return server


@pytest.fixture(scope="session")
def postgres_server():
    return shared_server()


@pytest.fixture
def postgres_url(postgres_server):
    with postgres_server.schema() as url:
        yield url
