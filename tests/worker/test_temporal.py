"""What is particular to Temporal. test_schedulers.py has what it shares with the other."""

import asyncio
import ssl
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import trustme
from temporalio import activity

from benchmarks.processes import ROOT, perdure, until
from perdure._project.errors import UsageError
from perdure.checkpoint import connect
from perdure.cli.cluster import temporal_of
from perdure.durable import sleep, wait_for
from perdure.errors import StorageError
from perdure.worker import Runner, Worker
from perdure.worker.temporal import Temporal, TemporalScheduler
from perdure.worker.temporal.dispatch import Dispatcher
from tests.support import temporal
from tests.support.graphs import THREAD, Log, chain, say
from tests.support.postgres import free_port
from tests.worker.test_schedulers import gate, log_of, reaches, saver, waiting  # noqa: F401
from tests.worker.test_worker import dies_once, info

# ruff: noqa: F811 (the fixture `saver`)

BEARER_SESAME = bytes.fromhex("ba51d85b1441503a4b")  # in the Huffman code of HTTP/2's headers


@pytest.fixture
def server():
    return temporal.shared_server()


@pytest.fixture
def patient(monkeypatch):
    """For a test that would take a slow Temporal for one that is down."""
    monkeypatch.setattr("perdure.worker.temporal.connection.PATIENCE", 60)


@pytest.fixture
def via(server):
    return Temporal(server.address, temporal.new_queue())


def worker(graph, via, poll=0.05, **options):
    return Worker(graph, scheduler=TemporalScheduler(via, poll=poll), **options)


def closed(server, workflow):
    """Its whole history. It needs a worker to close, and holds no failure until its end."""

    async def fetch(client):
        handle = client.get_workflow_handle(workflow.id, run_id=workflow.run_id)
        await handle.result()
        return (await handle.fetch_history()).events

    return server.ask(fetch)


def attributes(events, kind):
    name = f"{kind}_event_attributes"
    return [getattr(event, name) for event in events if event.HasField(name)]


def test_histories_hold_no_state_key_or_error_text(server, via, saver, monkeypatch):
    troubles = [RuntimeError("CANARY of a fault"), StorageError("CANARY of the database")]

    async def troubled(runner, thread, advance=Runner.advance):
        if troubles:
            raise troubles.pop()
        return await advance(runner, thread)

    monkeypatch.setattr(Runner, "advance", troubled)

    def fails(state):
        raise ValueError(state)

    graph = chain(Log, a=lambda _: {"log": [wait_for("go")]}, fails=fails).compile(saver)
    graph.invoke({"log": ["CANARY"]}, {"thread_id": "order-7", "api_key": "CANARY"})
    graph.signal({"thread_id": "order-7"}, "go", "CANARY")
    with worker(graph, via, 1000, config=lambda _: {"api_key": "CANARY"}):
        assert reaches("error", graph, "order-7")
        workflow, *_ = until(lambda: server.workflows(via.task_queue), every=0.1)
        events = closed(server, workflow)
    assert "CANARY" in info(graph, "order-7").error.summary
    (started,) = attributes(events, "activity_task_started")
    assert workflow.id.startswith("order-7/") and started.HasField("last_failure")
    stored = b"".join(event.SerializeToString() for event in events)
    assert (b"order-7" in stored, b"CANARY" in stored) == (True, False)


def test_asking_again_starts_nothing_and_steps_do_not_pass_through_temporal(server, via, saver):
    builder = chain(Log, gate=gate, step=say(1))
    builder.add_conditional_edges("step", lambda s: "step" if len(s["log"]) < 20 else "__end__")
    waiting(graph := builder.compile(saver))
    id, found = Dispatcher(via)._id_of(info(graph)), []
    for _ in range(3):  # as three processes would that know nothing of each other
        assert until(lambda: asyncio.run(Dispatcher(via).start(info(graph))))
        found.append(server.ask(lambda client: client.get_workflow_handle(id).describe()))
    assert len({workflow.run_id for workflow in found}) == 1
    with worker(graph, via, poll=1000):
        assert reaches("done", graph)
        assert len(attributes(closed(server, found[0]), "activity_task_scheduled")) == 1
    assert log_of(graph) == [1] * 20


def test_temporals_timer_wakes_a_sleeper_without_another_pass(via, saver):
    graph = chain(Log, nap=lambda _: sleep(2) and None).compile(saver)
    graph.invoke({}, THREAD)
    with worker(graph, via, poll=1000):
        assert reaches("done", graph)


def test_temporal_retries_a_run_that_died_without_another_pass(via, saver):
    graph = chain(Log, gate=gate, b=dies_once(saver, lambda *_: {"log": ["b"]})).compile(saver)
    waiting(graph)
    with worker(graph, via, poll=1000):
        assert reaches("done", graph)
    assert log_of(graph) == ["b"]


def test_a_live_run_goes_on_when_temporal_gives_up_on_it(via, saver):
    starts = []

    async def outlives(_):
        starts.append(1)
        await activity.client().get_workflow_handle(activity.info().workflow_id).terminate()
        await activity.wait_for_cancelled()
        await asyncio.sleep(0.05)  # in which a cancellation would reach it
        return {"log": ["on"]}

    waiting(graph := chain(Log, gate=gate, outlives=outlives).compile(saver))
    with worker(graph, via, poll=1000):
        assert reaches("done", graph)
    assert (starts, log_of(graph)) == ([1], ["on"])


@pytest.fixture
def behind_tls(server, tmp_path, monkeypatch):
    """A relay to the server that wants TLS and a client's certificate, and what it is sent."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("temporal.test").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    own = authority.issue_cert("worker.test")
    pems = {"SERVER_CA_CERT": authority.cert_pem, "CLIENT_KEY": own.private_key_pem}
    for name, pem in {**pems, "CLIENT_CERT": own.cert_chain_pems[0]}.items():
        pem.write_to_path(tmp_path / name)
        monkeypatch.setenv(f"TEMPORAL_TLS_{name}_PATH", str(tmp_path / name))
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "temporal.test")

    async def pour(reader, writer, seen):
        with suppress(OSError):
            while data := await reader.read(2**16):
                seen += data
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        replies, requests = await asyncio.open_connection("127.0.0.1", server.port)
        sent.append(seen := bytearray())
        await asyncio.gather(pour(reader, requests, seen), pour(replies, writer, bytearray()))

    async def serve():
        async with await asyncio.start_server(relay, "127.0.0.1", port, ssl=context):
            listening.set()
            await asyncio.to_thread(stop.wait)

    port, listening, stop, sent = free_port(), threading.Event(), threading.Event(), []
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    listening.wait()
    yield f"127.0.0.1:{port}", sent
    stop.set()


@pytest.mark.usefixtures("patient")
def test_tls_and_an_api_key_come_from_temporals_own_variables(behind_tls, saver, monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", "sesame")
    address, sent = behind_tls
    via = Temporal(address, temporal.new_queue(), tls=True)
    asyncio.run(via.check())
    assert BEARER_SESAME in sent[0]
    waiting(graph := chain(Log, gate=gate).compile(saver))
    with worker(graph, via):
        assert reaches("done", graph)


@pytest.mark.parametrize("address", ["host", "host:0", "host:99999", "https://u:pw@host:7233", ""])
def test_a_malformed_address_is_refused_without_being_quoted(address):
    with pytest.raises(ValueError, match="as HOST:PORT") as refused:
        Temporal(address)
    assert "pw" not in str(refused.value)


def test_without_the_sdk_the_import_says_how_to_install_it():
    code = "import sys; sys.modules['temporalio'] = None; import perdure.worker.temporal"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install" in done.stderr and '"temporalio>=' in done.stderr


def test_a_worker_on_sqlite_is_refused(via, tmp_path):
    with connect(tmp_path / "t.db") as file, pytest.raises(ValueError, match="needs Postgres"):
        worker(chain(Log, gate=gate).compile(file), via).run_until_stopped()


def test_the_flag_is_refused_with_sqlite_before_a_file_is_made(server, tmp_path):
    command = perdure("serve", f"{ROOT}/benchmarks/payments.py:graph", "--temporal", server.address)
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "Temporal needs Postgres" in " ".join(done.stderr.split())
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])


@pytest.mark.usefixtures("patient")
def test_an_unknown_namespace_is_refused(server, postgres_url):
    with pytest.raises(UsageError, match="refuses the namespace 'nowhere'"):
        temporal_of(postgres_url, server.address, "nowhere", "perdure", tls=False)
