import json

import pytest

from benchmarks import soak


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (folder := tmp_path / "soak").mkdir()
    monkeypatch.setattr(soak, "new_folder", lambda: folder)
    return lambda flags: (soak.main(flags.split()), json.loads(capsys.readouterr().out))


@pytest.mark.slow
def test_every_order_is_charged_once_despite_kills_stops_and_a_restart(run):
    code, report = run("--threads 10 --kills 5 --stops 5 --restarts 1")
    assert not any(report["faults"].values()), report
    assert (code, report["charges"], report["parcels"]) == (0, 10, 30)
    assert (report["kills"], report["stops"]) == (5, 5)


@pytest.mark.slow
def test_without_the_key_some_are_charged_twice(run):
    code, report = run("--db sqlite --threads 6 --kills 5 --stops 0 --workers 1 --no-key")
    assert (code, report["faults"]["unfinished"]) == (1, [])
    assert report["faults"]["charged twice"]


def test_an_order_that_no_worker_takes_is_stranded(run, monkeypatch):
    monkeypatch.setattr(soak, "TARGET", "benchmarks.payments:graph")
    code, report = run("--db sqlite --threads 1 --kills 0 --stops 1 --workers 1 --patience 1")
    assert (code, report["faults"]["unfinished"]) == (1, ["order-0"])


def test_the_audit_finds_a_parcel_or_an_edit_that_is_doubled_or_lost():
    def shipped(order, numbers=(0, 1, 2), marks=("paid", "delivered")):
        booked = [{"parcel": f"{order}/{n}"} for n in numbers]
        parcels = [{**one, "marks": ["packed"]} for one in booked]
        scans = [["depot", "seen"], ["door"]]
        states[order] = {"parcels": parcels, "charge": {"marks": list(marks)}, "scans": scans}
        bookings.extend(booked)

    states, bookings = {}, []
    shipped("good")
    shipped("twice", numbers=(0, 1, 1, 2))
    shipped("short", numbers=(0, 2))
    shipped("edited", marks=("paid", "paid", "delivered"))
    assert soak.audit_shipping(states, bookings) == {
        "parcel doubled or lost": ["twice", "short"],
        "wrong state": [states["edited"]],
    }


def test_the_audit_finds_each_kind_of_fault():
    orders = dict.fromkeys(["good", "twice", "never", "stuck", "cheap"], 5)
    booked = [("good", 5), ("twice", 5), ("twice", 5), ("stuck", 5), ("cheap", 4)]
    ledger = [{"order": order, "cents": cents, "id": n} for n, (order, cents) in enumerate(booked)]
    receipts = {c["order"]: f"{c['order']} {c['cents']} {c['id']}" for c in ledger}
    assert soak.audit(orders, receipts | {"never": "never 5 9", "stuck": None}, ledger) == {
        "unfinished": ["stuck"],
        "charged twice": ["twice"],
        "not charged": ["never"],
        "wrong receipt": ["never", "cheap"],
    }
