"""What the tests of the web page share."""

import shlex

import pytest

from browsing import expect
from fleets import node, pod, taint
from scratch import eventually

CONFIG = """
[runtimes.local]
type = "local"
capacity = { cpu = 64, memory = "64Gi", gpu = 8 }

[queues.research]
max = { gpu = 4, memory = "8Gi" }
min = { gpu = 2 }

[queues.secret]
private = true
max_per_user = { gpu = 2, jobs = 3 }
max_priority = 0

[queues.narrow]
max = { cpu = 1 }
"""
MARKUP = "<img src=x><b>bold</b>"


@pytest.fixture
def host(shared_server):
    """The module's server. A test's jobs stop with it."""
    yield shared_server
    live = shared_server.client.list(
        statuses=["queued", "pending", "running", "restarting"], limit=None
    )
    for job in live:
        shared_server.client.stop(job.id, force=True, wait=False)
    for job in live:
        eventually(lambda job=job: shared_server.oarlock.client.status(job.id).status.final)


def wait_for(path):
    return f"until [ -e {shlex.quote(str(path))} ]; do sleep 0.05; done"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def rows(page, table="Jobs"):
    return page.get_by_role("table", name=table).locator("tbody tr")


def lines(page):
    return page.get_by_role("log").locator("p")


def status(page):
    return page.locator(".title .badge")


def tab_to(page, target):
    for _ in range(40):
        if target.evaluate("element => element === document.activeElement"):
            expect(target).to_have_css("outline-style", "solid")
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab never reaches {target}")


def forecast(host, name, replicas):
    listing = [node("a", gpu=8), node("b", gpu=8), node("c", gpu=8, taints=[taint("repair")])]
    role = {"command": "true", "replicas": replicas, "resources": {"gpu": 2}}
    jobs = [{"spec": {"name": name, "roles": {"worker": role}}}]
    body = {"listing": [*listing, pod("b", gpu=5)], "jobs": jobs}
    return host.http.post("/api/v1/forecasts", json=body).raise_for_status().json()[0]["id"]
