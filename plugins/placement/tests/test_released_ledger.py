"""The ledger's file passes between the released commit and today's code, in both directions."""

import contextlib
import json
import sqlite3
import subprocess
from types import ModuleType

import pytest

from oarlock_placement import _history, _ledger
from oarlock_placement._request import Request, Shape
from release import RELEASE, runs_the_release
from scratch import ROOT

pytestmark = runs_the_release


def released(name):
    path = f"{RELEASE}:plugins/placement/src/oarlock_placement/{name}.py"
    module = ModuleType(name)
    exec(subprocess.check_output(["git", "-C", ROOT, "show", path]), vars(module))
    return module


def fill(ledger):
    """Returns the tasks' ids by job."""

    def add(job, name, **columns):
        shapes = (Shape(role="worker", count=1, usage={"gpu": 1000}),)
        times = dict.fromkeys(("submitted_at", "created_at", "asked_at"), 1.5)
        usual = {"line": "prod c", "runtime": "prod", "attempt": 1, "open": True, "priority": 0}
        usual |= {"forecast": False, "state": "waiting", **times}
        request = Request(shapes=shapes, job=job, name=name).dumps()
        return ledger.add(job=job, request=request, **usual | columns)

    ids = {job: add(job, "old", open=False, state="killed") for job in ("pruned", "kept")}
    ids |= {job: add(job, 'é"%') for job in ("placed", "expired", "waiting")}
    ids["urgent"] = add("urgent", "placed-not", priority=5)
    for name in ("old", "guess", "guess"):
        ids[name] = add("", name, line="", open=False, forecast=True, state="failed")
    for job, until in (("placed", 20.0), ("expired", 5.0)):
        nodes, verdicts = json.dumps({"worker": ["a"]}), '[{"room": 7}]'
        ledger.change(ids[job], state="success", expires_at=until, nodes=nodes, verdicts=verdicts)
        ledger.hold("prod c", ids[job], [_ledger.Hold(f"{job}/worker-0", "a", "{}")])
    ledger.overtake(ids["waiting"])
    ledger.overtake(ids["waiting"])
    return ids


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return [db.execute(f"SELECT * FROM {table}").fetchall() for table in ("tasks", "holds")]


@pytest.mark.parametrize("made_by", ["release", "today"])
@pytest.mark.parametrize("filled_by", ["release", "today"])
def test_both_versions_read_and_write_either_ones_file(tmp_path, made_by, filled_by):
    path = tmp_path / "placement.db"
    with contextlib.ExitStack() as stack:
        old, new = (
            stack.enter_context(contextlib.closing(module.Ledger(path)))
            for module in (released("_ledger"), _ledger)
        )
        ledgers, old_history = {"release": old, "today": new}, released("_history")
        assert ledgers[made_by].waiting("prod c") == []
        ids = fill(ledgers[filled_by])
        before = rows(path)

        for ledger, history in ((old, old_history), (new, _history)):
            waiting = [(task.job, task.overtaken) for task in ledger.waiting("prod c")]
            assert waiting == [("urgent", 0), ("waiting", 2)]
            assert ledger.holds("prod c", 10) == [("placed/worker-0", "a", "{}")]
            assert history.detail(ledger, "placed")["roles"] == [{"room": 7}]
            found = [history.detail(ledger, name)["id"] for name in ('é"%', "old", "guess")]
            assert found == [ids["waiting"], ids["kept"], ids["guess"]]
            assert history.detail(ledger, ids["old"])["forecast"]
        page = _history.page(new, None, 100, forecasts=True)
        assert (len(page), page) == (9, old_history.page(old, None, 100, forecasts=True))
        assert rows(path) == before

        other = old if filled_by == "today" else new
        other.prune(1)
        other.release(task=ids["placed"])
        assert not other.change(ids["kept"], state="waiting")
        left = [entry["id"] for entry in _history.page(new, None, 100, forecasts=True)]
        gone = {ids["pruned"], ids["old"], page[1]["id"]}
        assert left == [entry["id"] for entry in page if entry["id"] not in gone]
        assert old.holds("prod c", 10) == new.holds("prod c", 10) == []


def test_a_search_goes_on_past_its_first_page(tmp_path, monkeypatch):
    monkeypatch.setattr(_ledger, "_SEARCH_PAGE", 2)
    with contextlib.closing(_ledger.Ledger(tmp_path / "placement.db")) as ledger:
        ids = fill(ledger)
        assert [ledger.find(job).id for job in ("pruned", "old")] == [ids["pruned"], ids["kept"]]
        assert ledger.find("worker") is None
