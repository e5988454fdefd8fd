"""Python, the command line, HTTP and Studio say the same of a thread, and do the same to it."""

import json

import pytest

from perdure.checkpoint import connect
from perdure.threads import Threads
from tests.cli.conftest import folder, here  # noqa: F401
from tests.server.servers import Process, Server
from tests.support.databases import new_database


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def api(request):
    with new_database(request, request.param) as db, Server(db, "--no-worker") as server:
        yield server


@pytest.fixture
def doors(api, saver, here):  # noqa: F811
    class Doors:
        client, threads = api.sdk(), Threads(saver)

        def command(self, *arguments):
            return json.loads(here(*arguments, "--json", "--db", str(api.db)).out)

        def statuses(self, id, word, api_word):
            listed = self.command("threads", "--status", word)
            found = self.client.threads.search(status=api_word, ids=[id])
            assert id in [one["thread_id"] for one in listed] and found
            assert id in [one.thread_id for one in self.threads.list(status=word)]
            studio = self.client.http.get("/studio/api/thread", params={"id": id})
            said = {
                self.threads.get(id).status,
                self.command("show", id)["status"],
                studio["status"],
            }
            assert (said, self.client.threads.get(id)["status"]) == ({word}, api_word)

        def work(self):
            with Process("worker", "--db", api.db, "--once") as worker:
                assert worker.process.wait() == 0

    return Doors()


@pytest.fixture
def saver(api):
    with connect(api.db) as opened:
        yield opened


@pytest.mark.slow("postgres")
def test_each_shows_a_queued_run_and_can_cancel_it(doors):
    client = doors.client
    cancels = [
        lambda id, run: doors.threads.cancel(id),
        lambda id, run: doors.command("cancel", id)["cancelled"],
        lambda id, run: client.runs.cancel(id, run) is None,
        lambda id, run: (
            client.http.post("/studio/api/cancel", json={"runs": [run]}, params={"id": id}) is None
        ),
    ]
    ids = [client.threads.create()["thread_id"] for _ in cancels]
    doors.statuses(ids[0], "new", "idle")
    for id in ids[1:]:
        client.runs.create(id, "steps", input={})
    doors.work()
    for id, cancel in zip(ids, cancels, strict=True):
        run = client.runs.create(id, "steps", input={"log": ["never"]})["run_id"]
        doors.statuses(id, "queued", "busy")
        assert cancel(id, run)
        assert client.runs.get(id, run)["status"] == "interrupted"
        doors.statuses(id, "new" if id == ids[0] else "done", "idle")
    doors.work()
    assert "never" not in str([client.threads.get(id)["values"] for id in ids])


@pytest.mark.slow("postgres")
def test_each_shows_a_run_that_failed_before_its_first_step(doors):
    client = doors.client
    new, used = (client.threads.create()["thread_id"] for _ in range(2))
    client.runs.create(used, "steps", input={})
    for id in (new, used):
        client.runs.create(id, "steps", input=["no", "state"])
    doors.work()
    for id in (new, used):
        doors.statuses(id, "error", "error")
        assert "InvalidUpdateError" in doors.threads.get(id).error
        assert client.threads.get(id)["error"]["error"] == "InvalidUpdateError"
    assert doors.threads.retry(new)
    doors.statuses(new, "queued", "busy")
    client.runs.create(used, "steps", input={})
    doors.work()
    doors.statuses(used, "done", "idle")
    assert [run["status"] for run in client.runs.list(new)] == ["error", "error"]


@pytest.mark.slow("postgres")
def test_python_answers_a_servers_thread_in_a_run_that_clients_see(doors):
    client = doors.client
    id = client.threads.create(metadata={"shop": "eu"})["thread_id"]
    client.runs.create(id, "steps", input={"do": {"ask": ["Sure?"]}})
    doors.work()
    doors.statuses(id, "paused", "interrupted")
    assert [one.thread_id for one in doors.threads.list(metadata={"shop": "eu"})] == [id]
    assert doors.threads.fork(id).metadata["shop"] == "eu"
    doors.threads.answer(id, "yes")
    with pytest.raises(Exception, match="UnknownInterruptError"):
        client.runs.create(id, "steps", command={"resume": "no"})
    doors.work()
    assert client.runs.join(id, client.runs.list(id)[0]["run_id"])["log"] == ["first", "yes"]


@pytest.mark.slow("postgres")
def test_who_follows_a_thread_hears_how_a_clients_run_ends(doors):
    id = doors.client.threads.create()["thread_id"]
    for input in ({}, ["no", "state"]):
        doors.client.runs.create(id, "steps", input=input)
    doors.work()
    ends = [event.data for event in doors.threads.events(id) if event.mode == "end"]
    assert ends == [{"status": "done"}, {"status": "error"}]
