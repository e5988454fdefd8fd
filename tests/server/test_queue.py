"""Each user's share of the queue, and the credentials that wait in it."""

import asyncio
import stat
from pathlib import Path

import pytest

from perdure._model.errors import (
    KeyRequiredError,
    QueueFullError,
    StorageError,
    ThreadBusyError,
    UnknownInterruptError,
)
from perdure._storage.blobs import unseal
from perdure._storage.relocation import CannotCopy, copy_file
from perdure._storage.sqlite import fence
from perdure.checkpoint import connect
from perdure.durable import Encryption
from perdure.server.tables.assistants import id_of_graph
from perdure.server.tables.crons import Cron
from tests.server.test_upkeep import backend, db, serving  # noqa: F401
from tests.storage.kit import on_disk

HUSH = "hunter2"
SECRETS = [
    {"config": {"configurable": {"api_key": HUSH}}},
    {"context": {"db": f"postgresql://me:{HUSH}@host/db"}},
    {"user": {"identity": "ann", "token": HUSH}},
    {"webhook": f"http://127.0.0.1/hook?token={HUSH}"},
]


def draft(backend, thread_id=None, **request):  # noqa: F811
    assistant = backend.assistants.get(id_of_graph("g"))
    return backend.draft(assistant, {"input": {}, **request}, thread_id)


def send(backend, **request):  # noqa: F811
    return asyncio.run(backend.enqueue(lambda _: [draft(backend, **request)]))[0].run


def send_at_once(backend, makers):  # noqa: F811
    async def main():
        return await asyncio.gather(*map(backend.enqueue, makers), return_exceptions=True)

    return asyncio.run(main())


def store_each(backend, request):  # noqa: F811
    cron = Cron("c", None, None, id_of_graph("g"), 0, 0, None, {"order": request})
    yield lambda: send(backend, **request)
    yield lambda: backend.crons.create(cron)
    yield lambda: backend.assistants.create("a", None, request)


def test_no_user_can_fill_the_queue(backend):  # noqa: F811
    backend.max_queue, accepted = 16, {}
    for user in ("ann", "bob", "cy", None):
        accepted[user] = 0
        with pytest.raises(QueueFullError):
            while send(backend, after_seconds=60, user=user and {"identity": user}):
                accepted[user] += 1
    assert accepted == {"ann": 8, "bob": 4, "cy": 2, None: 2}


def test_requests_that_come_together_share_a_commit(postgres_url):
    with connect(postgres_url) as saver:
        served = serving(saver)
        sent = send_at_once(served, [lambda _: [draft(served)]] * 20)
        sql = "SELECT count(*), count(DISTINCT xmin::text) FROM perdure_runs"
        assert served.queue.rows.query(sql) == [[20, 1]]
        for (one,) in sent:
            thread = served.catalog.get(one.run.thread_id)
            assert (thread.served_as, thread.graph, thread.is_busy) == ("g", "g", True)


def test_each_of_the_requests_that_come_together_has_its_own_fate(backend):  # noqa: F811
    backend.catalog.create(backend.new_thread("idle", None, {}))
    busy, answer = send(backend).thread_id, {"input": None, "command": {"resume": 1}}
    fates = send_at_once(
        backend,
        [
            lambda _: [draft(backend)],
            lambda _: [draft(backend), draft(backend, busy, multitask_strategy="reject")],
            lambda _: [draft(backend, "idle", **answer)],
            lambda _: [1 / 0],
            lambda _: [draft(backend, busy)],
        ],
    )
    kinds = [list, ThreadBusyError, UnknownInterruptError, ZeroDivisionError, list]
    assert all(map(isinstance, fates, kinds)), fates
    assert backend.queue.rows.query("SELECT count(*) FROM perdure_runs") == [[3]]


@pytest.mark.parametrize("secret", [*SECRETS, {"user": {"identity": "ann", "odd": HUSH}}])
def test_beside_a_file_credentials_get_a_key_that_only_its_owner_reads(tmp_path, secret):
    with connect(path := tmp_path / "a.db") as saver:
        send(served := serving(saver))
        key = Path(f"{path}-key")
        assert not key.exists()
        run, *_ = (store() for store in store_each(served, secret))
        assert stat.S_IMODE(key.stat().st_mode) == 0o600
        for sql in ("request FROM perdure_runs", "body FROM perdure_crons"):
            with pytest.raises(StorageError):  # compression would hide it from a search
                unseal(served.queue.rows.query(f"SELECT {sql}")[-1][0])
        assert HUSH.encode() not in on_disk(path)
    with connect(path) as saver:
        assert HUSH in str(saver._log.queue.request(run.run_id))
    key.unlink()
    with connect(path) as saver, pytest.raises(StorageError, match=r"a\.db-key"):
        saver._log.queue.request(run.run_id)


def test_postgres_refuses_credentials_until_it_has_a_key(postgres_url):
    with connect(postgres_url) as saver:
        served = serving(saver)
        for store in (store for secret in SECRETS for store in store_each(served, secret)):
            with pytest.raises(KeyRequiredError, match="PERDURE_ENCRYPTION_KEY"):
                store()
        assert not (served.queue.unfinished() or served.crons.all(None) or served.threads.list())
        user = {"identity": "ann", "permissions": ["secrets:read", "x"], "email": "a@example.com"}
        send(served, user=user, config={"configurable": {"api_key": None, "auth": True}})
    with connect(postgres_url, serde=Encryption(Encryption.new_key())) as saver:
        assert HUSH in str(saver._log.queue.request(send(serving(saver), **SECRETS[0]).run_id))


def test_credentials_leave_their_key_file_only_for_another_key(tmp_path, postgres_url):
    key = Encryption(Encryption.new_key())
    with connect(path := tmp_path / "a.db") as saver:
        run = send(serving(saver), **SECRETS[0])
        with connect(postgres_url) as target, pytest.raises(CannotCopy, match="ENCRYPTION_KEY"):
            copy_file(saver, target)
        with connect(postgres_url, serde=key) as target:
            copy_file(saver, target)
            assert HUSH in str(target._log.queue.request(run.run_id))
    with connect(path, serde=key) as saver:
        fence.take_down(saver._database)
        assert saver.reencrypt().complete
    Path(f"{path}-key").unlink()
    with connect(path, serde=key) as saver:
        assert HUSH in str(saver._log.queue.request(run.run_id))
