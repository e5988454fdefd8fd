"""The payment soak on a cluster: two API replicas, three workers, Temporal and Postgres.

python -m benchmarks.cluster_soak    exits 0 if nothing was lost, doubled or taken over too late

Each process has a temporary folder of its own, as if it were on another machine. So nobody learns
of a death from a lock file, and a takeover has to wait for the lease.
"""

import argparse
import json
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count

import httpx

from benchmarks import payments
from benchmarks.processes import ROOT, Process, load, perdure, until
from benchmarks.soak import Fleet, audit, provider, reporting
from perdure._storage.postgres.lease import process_of
from tests.support import postgres, temporal

PROMISED = 15  # seconds in which a killed worker's run goes on
CHECKPOINTS = 5  # of one order: its input, the start and three nodes
BLOWS = {"kill": 12, "freeze": 3, "kill_api": 4, "restart_temporal": 2, "restart_postgres": 2}


class Cluster:
    """Orders come and go by HTTP, through whichever replica answers."""

    def __init__(self, db, address, folder):
        project = {"dependencies": [str(ROOT)], "graphs": {"pay": "benchmarks.payments:graph"}}
        (config := folder / "langgraph.json").write_text(json.dumps(project))
        self._flags = ("--config", config, "--db", db, "--temporal", address)
        self._logs = (folder / f"api-{number}.log" for number in count())
        self._http = httpx.Client(timeout=90, trust_env=False)
        self.ports = [postgres.free_port() for _ in range(2)]
        self.replicas = [self.start_api(port) for port in self.ports]

    def _start(self, log, *arguments):
        (own := log.with_suffix(".tmp")).mkdir()
        return Process(["env", f"TMPDIR={own}", *perdure(*arguments, *self._flags)], log)

    def start_api(self, port):
        return self._start(next(self._logs), "serve", "--no-worker", "--port", str(port))

    def start_worker(self, log):
        return self._start(log, "worker")

    def mend(self):
        for place, replica in enumerate(self.replicas):
            if not replica.alive:
                self.replicas[place] = self.start_api(self.ports[place])
        return all(replica.ready for replica in self.replicas)

    def _try(self, method, path, body=None):
        """None if it is not known what became of the request."""
        url = f"http://127.0.0.1:{random.choice(self.ports)}{path}"
        try:
            response = self._http.request(method, url, json=body)
        except httpx.TransportError:
            return None
        return None if response.status_code == 503 else response.raise_for_status()

    def _call(self, method, path, body=None):
        if (response := until(lambda: self._try(method, path, body), 120, 0.1)) is None:
            raise RuntimeError(f"No replica answers {path}.")
        return response

    def place(self, order, cents, input):
        """A run that was accepted is never sent again, so losing one loses the order."""
        self._call("POST", "/threads", {"thread_id": order, "if_exists": "do_nothing"})
        runs, run = f"/threads/{order}/runs", {"assistant_id": "pay", "input": input}
        while self._try("POST", runs, run) is None:
            time.sleep(1)
            if self._call("GET", runs).json():
                break
        self._call("POST", f"/threads/{order}/signals", {"name": "checkout", "payload": cents})

    def receipt(self, order):
        thread = self._call("GET", f"/threads/{order}").json()
        return thread["values"].get("receipt") if thread["status"] == "idle" else None

    def close(self):
        self._http.close()
        for replica in self.replicas:
            replica.kill()


class Blows:
    def __init__(self, cluster, fleet, database, scheduler, chance):
        self._cluster, self._fleet, self._chance = cluster, fleet, chance
        self._database, self._scheduler = database, scheduler
        self.takeovers = {"kill": [], "freeze": []}  # seconds

    def _held_by(self, worker):
        """The worker's lock files are named after the ids that it writes under."""
        files = worker.log.with_suffix(".tmp").glob("perdure-runs-*/*")
        own = {int(file.name.rpartition("-")[2], 16) for file in files}
        sql = "SELECT thread_id, token FROM perdure_threads WHERE status = 'running'"
        return {id for id, run in self._database.sql(sql) if process_of(run) in own}

    def _stop_busy_worker(self):
        worker = self._chance.choice(self._fleet.ready())
        if self._held_by(worker):
            time.sleep(self._chance.uniform(0, 0.1))
            worker.popen.send_signal(signal.SIGSTOP)
            stopped_at = time.monotonic()
            time.sleep(0.1)  # for a commit that is on its way
            if held := self._held_by(worker):
                return worker, held, stopped_at
            worker.popen.send_signal(signal.SIGCONT)
        return None

    def _await_takeover(self, blow, worker, since):
        until(lambda: not self._held_by(worker), 90, 0.1)
        self.takeovers[blow].append(round(time.monotonic() - since, 1))

    def kill(self):
        if not (found := until(self._stop_busy_worker, 10)):
            return False
        worker, _, since = found
        worker.kill()
        self._await_takeover("kill", worker, since)
        return True

    def freeze(self):
        """It wakes in the middle of its runs, once others have finished them."""
        if not (found := until(self._stop_busy_worker, 10)):
            return False
        worker, held, since = found
        self._await_takeover("freeze", worker, since)
        until(lambda: all(map(self._cluster.receipt, held)), 60, 0.2)
        worker.popen.send_signal(signal.SIGCONT)
        return True

    def kill_api(self):
        self._chance.choice(self._cluster.replicas).kill()
        return True

    def restart_temporal(self):
        self._scheduler.stop()
        time.sleep(1)  # orders are accepted meanwhile
        return bool(self._scheduler.start())

    def restart_postgres(self):
        self._database.restart(crash=True)
        return True


def torment(settings, cluster, fleet, blows, orders, port):
    """Each blow falls while a share of the orders is being placed. Returns those that fell."""
    plan = [blow for blow in BLOWS for _ in range(getattr(settings, blow))]
    random.Random(settings.seed).shuffle(plan)
    fell = Counter()

    def place(share):
        for order in share:
            cluster.place(order, orders[order], {"order": order, "port": port, "keyed": keyed})
            time.sleep(0.15)

    keyed = not settings.no_key
    with ThreadPoolExecutor(1) as client:
        for number, blow in enumerate(plan or [None]):
            if not until(lambda: len(fleet.ready()) == 3 and cluster.mend(), 120):
                raise RuntimeError("The cluster does not come up.")
            placing = client.submit(place, list(orders)[number :: len(plan) or 1])
            time.sleep(0.4)
            if blow is not None:
                fell[blow] += getattr(blows, blow)()
            placing.result()
            print(f"{number + 1} of {len(plan)}: {blow}. {blows.takeovers}", file=sys.stderr)
    cluster.mend()
    return dict(fell)


def settle(deployment, fleet, orders, patience):
    """The receipts, once all have come or none has for `patience` seconds."""
    receipts = dict.fromkeys(orders)

    def news():
        fleet.mend()
        found = {order: deployment.receipt(order) for order in orders if not receipts[order]}
        receipts.update(found)
        return any(found.values())

    while not all(receipts.values()) and until(news, patience, 0.5):
        time.sleep(len(orders) / 500)  # reading every thread takes the workers' processor
    return receipts


def audit_storage(database):
    """A stale worker that got a write in would leave a checkpoint too many."""
    counted = database.sql(
        "SELECT thread_id, count(*) FROM perdure_threads JOIN perdure_checkpoints ON thread = key "
        "GROUP BY thread_id"
    )
    unsuccessful = "SELECT thread_id FROM perdure_runs WHERE status <> 'success'"
    until(lambda: not database.sql(unsuccessful), 20, 0.2)
    return {
        "wrong history": [id for id, found in counted if found != CHECKPOINTS],
        "run did not succeed": [id for (id,) in database.sql(unsuccessful)],
    }


def soak(settings, folder):
    began = time.monotonic()
    orders = {f"order-{number}": 100 + number for number in range(settings.threads)}
    with ExitStack() as stack:
        database = stack.enter_context(postgres.Server(fsync=True))
        scheduler = stack.enter_context(temporal.Server(lasting=True)).start()
        url = database.url + (f"?lease={settings.lease}" if settings.lease else "")
        port = stack.enter_context(provider())
        cluster = stack.enter_context(closing(Cluster(url, scheduler.address, folder)))
        fleet = stack.enter_context(closing(Fleet(cluster.start_worker, 3, folder)))
        blows = Blows(cluster, fleet, database, scheduler, random.Random(settings.seed))
        fell = torment(settings, cluster, fleet, blows, orders, port)
        receipts = settle(cluster, fleet, orders, settings.patience)
        ledger, counts = payments.call(port, "/ledger"), payments.call(port, "/counts")
        faults = audit(orders, receipts, ledger) | audit_storage(database)
    late = [seconds for seconds in blows.takeovers["kill"] if seconds > settings.within]
    return {
        "threads": len(orders),
        "blows": fell,
        "seconds to take over": blows.takeovers,
        "other exits of workers": fleet.deaths.total() - fleet.deaths[-9],
        "charges": len(ledger),
        **counts,
        "seconds": round(time.monotonic() - began),
        "machine": load(),
        "faults": faults | {"late takeover": late, "never fell": [b for b in fell if not fell[b]]},
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=500)
    for blow, times in BLOWS.items():
        parser.add_argument(f"--{blow.replace('_', '-')}", type=int, default=times, metavar="N")
    parser.add_argument("--lease", type=float, help="seconds, in place of the default")
    parser.add_argument("--within", type=float, default=PROMISED, help="seconds for a takeover")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=90, help="seconds for a late thread")
    parser.add_argument("--no-key", action="store_true")
    return reporting(soak, parser.parse_args(arguments))


if __name__ == "__main__":
    sys.exit(main())
