import json

import pytest

from benchmarks import soak


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (folder := tmp_path / "soak").mkdir()
    monkeypatch.setattr(soak, "new_folder", lambda: folder)
    return lambda flags: (soak.main(flags.split()), json.loads(capsys.readouterr().out))


def test_every_order_is_charged_once_despite_kills_and_a_restart(run):
    code, report = run("--threads 40 --kills 6 --restarts 1")
    assert not any(report["faults"].values()), report
    assert (code, report["charges"], report["kills"]) == (0, 40, 6)


def test_without_the_key_some_are_charged_twice(run):
    code, report = run("--db sqlite --threads 30 --kills 3 --workers 1 --no-key")
    assert (code, report["faults"]["unfinished"]) == (1, [])
    assert report["faults"]["charged twice"]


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
