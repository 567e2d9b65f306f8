"""A job's page, in Chromium."""

import shlex
from pathlib import Path

import pytest

from browsing import chromium, expect, tab
from pages import (
    CONFIG,
    MARKUP,
    button,
    host,
    lines,
    link,
    rows,
    status,
    tab_to,
)

__all__ = ["CONFIG", "chromium", "host", "tab"]
pytestmark = pytest.mark.browser

DOUBTING = f"""
import oarlock

class Doubting(oarlock.ReplicatedJob):
    framework = "doubting"

    def attempt_warnings(self, job, replicas, reports):
        return ["no process group", {MARKUP!r}]

@oarlock.hookimpl
def oarlock_jobs():
    return [Doubting]
"""


def test_a_failed_job_has_its_cause_timeline_and_logs(host, tab, tmp_path):
    script = f"""
        echo "{MARKUP} $OARLOCK_ATTEMPT.$OARLOCK_INDEX"
        cd {tmp_path}
        if [ $OARLOCK_INDEX = 0 ]; then touch $OARLOCK_ATTEMPT; exec sleep 600; fi
        until [ -e $OARLOCK_ATTEMPT ]; do sleep 0.05; done
        exit 7
    """
    job = host.submit(script, replicas=2, max_restarts=1, labels={"note": MARKUP})
    page = tab.open(host, f"jobs/{job}")
    expect(status(page)).to_have_text("failed")
    expect(page.locator(".callout")).to_have_text(f"Why it failed{host.client.status(job).reason}")
    expect(page.locator(".attempt .badge")).to_have_text(["terminated", "failed"] * 2)
    expect(page.locator(".attempt li").last).to_contain_text("exit 7")
    bars = [bar.bounding_box() for bar in page.locator(".track i").all()]
    assert bars[1]["x"] < bars[3]["x"]
    types = [event.type for event in host.client.events(job)]
    expect(rows(page, "Events").locator(".badge")).to_have_text(types[::-1])

    link(page, "worker-1").first.click()
    expect(lines(page)).to_have_text([f"{MARKUP} 1.1"])
    page.get_by_role("combobox", name="Attempt").select_option("2")
    expect(lines(page)).to_have_text([f"{MARKUP} 2.1"])
    page.get_by_role("combobox", name="Replica").select_option("All")
    expect(lines(page)).to_have_text([f"worker-{n} {MARKUP} 2.{n}" for n in (0, 1)])
    expect(page.get_by_text("End of output")).to_be_visible()
    expect(page.get_by_text(f"note={MARKUP}")).to_be_visible()
    expect(page.locator("main img, main b")).to_have_count(0)
    expect(button(page, "Stop")).to_have_count(0)


def test_a_success_with_warnings_is_no_plain_success(oarlock, server, tab):
    server.start(env=oarlock.install("doubting", DOUBTING))
    for framework in ("command", "doubting"):
        server.submit("true", name=framework, framework=framework)
    page = tab.open(server)
    badges = rows(page).locator(".badge")
    expect(badges).to_have_text(["succeeded, with warnings", "succeeded"])
    expect(badges).to_have_class(["badge warn", "badge good"])
    expect(rows(page).locator(".warning")).to_have_text([f"Warning: no process group; {MARKUP}"])
    link(page, "doubting").click()
    expect(status(page)).to_have_text("succeeded, with warnings")
    expect(page.locator(".callout p")).to_have_text(["no process group", MARKUP])
    expect(page.locator(".callout").last).to_be_in_viewport()
    expect(page.locator("main img, main b")).to_have_count(0)


def test_a_job_shows_what_it_ran_and_where_its_files_are(host, tab, oarlock):
    words = ["echo", MARKUP, "it's", "", "--lr=1"]
    roles = {"chief": {"command": words}, "worker": {"command": "echo  $HOME\ntouch out"}}
    job = host.client_as(host.token, warn=print).run({"roles": roles})
    page = tab.open(host, f"jobs/{job.id}")

    def fact(name):
        return page.locator(".facts div").filter(has_text=name).locator("dd")

    assert fact("Command of chief").inner_text() == shlex.join(words)
    assert fact("Command of worker").inner_text() == roles["worker"]["command"]
    assert Path(fact("Snapshot folder").inner_text(), "out").exists()
    expect(page.locator("main img, main b")).to_have_count(0)


def test_a_long_timeline_is_folded_around_the_failure(host, tab):
    job = host.submit("true")
    host.oarlock.until(job, "succeeded")
    real = host.http.get(f"/api/v1/jobs/{job}/attempts").json()[0]["replicas"][0]
    replicas = [real | {"index": n} for n in range(39)] + [real | {"index": 39, "status": "failed"}]
    attempts = [{"number": n, "reason": "", "replicas": replicas} for n in range(1, 8)]
    tab.page.route("**/attempts", lambda route: route.fulfill(json=attempts))
    page = tab.open(host, f"jobs/{job}")
    latest = page.locator(".attempt").last.get_by_role("link")
    expect(latest).to_have_text([f"worker-{n}" for n in [*range(15), 39]])
    expect(page.locator(".attempt h3")).to_have_text([f"Attempt {n}" for n in range(3, 8)])
    button(page, "Show all 40 replicas").last.click()
    expect(latest).to_have_count(40)
    button(page, "Show all 7 attempts").click()
    expect(page.locator(".attempt")).to_have_count(7)


def test_only_its_owner_or_an_administrator_can_stop_a_job(host, tab):
    owner = host.create_token("ana", grants=["local"])
    job = host.submit("sleep 600", name="mine", token=owner)
    tokens = {host.create_token("ana", "viewer"): 0, host.create_token("bo"): 0, host.token: 1}
    for token, buttons in tokens.items():
        page = tab.open(host, f"jobs/{job}", token)
        expect(status(page)).to_have_text("running")
        expect(button(page, "Stop")).to_have_count(buttons)
        button(page, "Sign out").click()

    # From here on, by keyboard alone.
    tab.open(host, "jobs", owner)
    tab_to(page, link(page, "mine"))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="mine")).to_be_focused()
    tab_to(page, button(page, "Stop"))
    page.keyboard.press("Enter")
    expect(button(page, "Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Stop")).to_be_focused()
    assert "stop-requested" not in [event.type for event in host.client.events(job)]
    page.keyboard.press("Enter")
    tab_to(page, button(page, "Stop job"))
    page.keyboard.press("Enter")
    expect(status(page)).to_have_text("terminated")
    expect(rows(page, "Events").filter(has_text="stop-requested")).to_contain_text("ana")
    expect(page.get_by_role("heading", name="mine")).to_be_focused()
