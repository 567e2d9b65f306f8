"""A job's page, in Chromium."""

import os
import random
import re
import shlex
import sys
from pathlib import Path

import pytest

import pages
from browsing import chromium, expect, tab
from job_page import OFTEN, TRAINING, check_files, confirm, download, drawn, fact, files, graph
from pages import (
    MARKUP,
    button,
    host,
    lines,
    link,
    rows,
    status,
    tab_to,
)
from scratch import eventually

__all__ = ["chromium", "host", "tab"]
pytestmark = pytest.mark.browser

CONFIG = pages.CONFIG + OFTEN
HANGING = f"""
import os, time
def wait():
    time.sleep(600)
def read():
    time.sleep(600)
read.__code__ = read.__code__.replace(co_filename={MARKUP!r})
(read if os.environ["OARLOCK_INDEX"] == "1" else wait)()
"""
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

    assert fact(page, "Command of chief").inner_text() == shlex.join(words)
    assert fact(page, "Command of worker").inner_text() == roles["worker"]["command"]
    assert Path(fact(page, "Snapshot folder").inner_text(), "out").exists()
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
    viewer = "This token is a viewer's. It takes a user's or an administrator's to"
    sentences = (
        f"{who} stop, suspend or rerun it." for who in (viewer, "Only ana and administrators can")
    )
    for token, buttons in tokens.items():
        page = tab.open(host, f"jobs/{job}", token)
        expect(status(page)).to_have_text("running")
        for action in ("Stop", "Suspend", "Rerun", "Show files", "Show where it is now"):
            expect(button(page, action)).to_have_count(buttons)
        if not buttons:
            expect(page.locator(".job-actions")).to_have_text(next(sentences))
            expect(page.locator(".job-files")).to_contain_text("see and download them")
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


def test_a_job_is_suspended_resumed_and_rerun_once(host, tab):
    job = host.submit("sleep 600", name="again")
    page = tab.open(host, f"jobs/{job}")
    expect(status(page)).to_have_text("running")
    confirm(page, "Suspend")
    expect(status(page)).to_have_text("suspended")
    expect(fact(page, "Duration")).to_have_text(f"{int(host.client.status(job).ran_for)}s")
    tab_to(page, button(page, "Resume"))
    page.keyboard.press("Enter")
    expect(page.locator(".attempt h3")).to_contain_text(["Attempt 1", "Attempt 2"])
    first = host.client.stop(job, force=True)
    expect(page.locator(".job-actions button")).to_have_text(["Rerun"])

    def lose_the_answer(route):
        assert route.fetch().status == 201
        route.abort()

    tab.allow("ERR_FAILED")
    page.route("**/reruns", lose_the_answer, times=1)
    button(page, "Rerun").click()
    page.get_by_label("Resume in its output folder").check()
    button(page, "Rerun job").click()
    expect(page.get_by_role("dialog")).to_contain_text("cannot be reached")
    button(page, "Rerun job").click()
    expect(fact(page, "Id")).not_to_have_text(job)
    second, _ = host.client.list(name="again")
    expect(fact(page, "Id")).to_have_text(second.id)
    assert second.output_dir == first.output_dir


def test_a_job_links_to_what_it_waits_for_and_to_what_waits_for_it(host, tab):
    gpus = {"resources": {"gpu": 4}}
    holder = host.submit("sleep 600", role=gpus, name="holder", queue="research")
    host.oarlock.until(holder, "running")
    job = host.submit("true", role=gpus, name="middle", queue="research")
    point = host.submit(
        "echo {lr}", name="grid", after=[job], snapshot=False, sweep={"grid": {"lr": [1, 2]}}
    )
    sweep = host.client.status(point).point.sweep
    host.submit("true", name="last", after=[job, sweep])
    page = tab.open(host, f"jobs/{job}")

    def related(title):
        return page.get_by_role("list", name=title).get_by_role("listitem")

    expect(related("Holding what it lacks")).to_have_text(["holderrunningadmin · 4 GPU"])
    expect(link(page, "holder")).to_have_attribute("href", f"#/jobs/{holder}")
    expect(related("Waiting for it")).to_have_text(["lastqueued", "gridqueuedsweep of 2 jobs"])
    tab.allow("404")  # a sweep's id is first tried as a job's
    link(page, "last").click()
    expect(related("Waits for")).to_have_text(["middlequeued", "gridqueuedsweep of 2 jobs"])
    host.client.stop(holder, force=True)
    expect(related("Waits for").locator(".badge")).to_have_text(["succeeded"] * 2)
    host.client.delete(job)
    expect(related("Waits for").first).to_have_text(f"{job}deleted")
    tab.visit(host, f"jobs/{point}")
    expect(fact(page, "Sweep").get_by_role("link")).to_have_attribute("href", f"#/sweeps/{sweep}")
    expect(fact(page, "Parameters")).to_contain_text("lr=")


def test_a_private_job_gets_one_sentence(host, tab):
    job = host.submit("echo confidential; sleep 600", queue="secret")
    page = tab.open(host, f"jobs/{job}", host.create_token("outsider"))
    expect(status(page)).to_have_text("running")
    expect(page.locator(".withheld")).to_have_text(
        "The queue secret is private, so only its members and administrators can see this job's "
        "details."
    )
    expect(fact(page, "User")).to_have_text("admin")
    expect(page.locator("main :is(h2, button, .callout, .problem):visible")).to_have_count(0)


def test_usage_is_drawn_with_its_gaps_and_files_are_downloaded(host, tab, tmp_path):
    (tmp_path / "cards").write_text("".join(f"{n}, GPU-{n}, 97, 2048, 81920\n" for n in range(8)))
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat {tmp_path}/cards")
    tool.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = host.submit(TRAINING, 2, {"resources": {"gpu": 1}}, env=env)

    def measured():
        return host.client.call("usage-history", job=job)["gpu"].get("worker-1", [])

    eventually(lambda: 97 in measured())
    tool.unlink()
    eventually(lambda: measured()[-1] is None)
    eventually(lambda: all(f"step 1.{n}" in host.oarlock.log(job) for n in (0, 1)))
    top = Path(host.client.stop(job, force=True).output_dir)

    tab.page.set_viewport_size({"width": 375, "height": 700})
    page = tab.open(host, f"jobs/{job}")
    assert {*drawn(page, "GPU use")["worker-1"]} == {97, None}
    assert {*drawn(page, "GPU memory")["worker-1"]} == {2, None}
    expect(graph(page, "GPU memory")).to_contain_text("highest sample 2Gi")
    assert any(drawn(page, "Memory")["worker-0"])
    assert drawn(page, "CPU").keys() == {"worker-0", "worker-1"}

    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    tab_to(page, button(page, "Show files"))
    page.keyboard.press("Enter")
    check_files(page)
    (top / "weights").write_bytes(weights := random.Random(1).randbytes(3_000_001))
    (top / "empty").touch()
    with (top / "huge").open("wb") as file:
        file.truncate(9 << 30)
    (top / "many").mkdir()
    for number in range(1001):
        (top / f"many/{number}").touch()
    button(page, "Refresh").click()
    assert download(page, "weights") == weights
    assert download(page, "empty") == b""
    news = page.locator(".transfer")
    button(page, "Download huge").click()
    expect(news).to_contain_text(
        f"too much for this tab's memory. Copy it with oarlock cp {job}:huge ."
    )
    os.truncate(top / "empty", 9 << 30)  # since it was listed
    button(page, "Download empty").click()
    expect(news).to_contain_text("empty is over 512MiB")
    page.route("**/files?*", lambda route: route.fulfill(body=route.fetch().body()[:99_999]))
    button(page, "Download weights").click()
    expect(news).to_have_text("weights was not downloaded: it was cut short on its way; try again")
    assert not [address for address in addresses if host.token in address]
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    link(page, "many/").click()
    expect(page.locator(".cut")).to_contain_text("This list was cut")
    expect(files(page)).to_have_count(1000)


def test_stacks_are_grouped_now_and_after_a_stall(host, tab):
    command = [sys.executable, "-c", HANGING]
    stalled = host.submit("sleep 600", stall_timeout=1)
    job = host.submit(command, 3)
    page = tab.open(host, f"jobs/{job}")

    def asleep():
        groups = host.client.call("stack", job=job)["groups"]
        return [(len(one["processes"]), len(one["frames"])) for one in groups] == [(1, 2), (2, 2)]

    host.oarlock.until(job, "running")
    eventually(asleep)
    tab_to(page, button(page, "Show where it is now"))
    page.keyboard.press("Enter")
    expect(page.locator(".group h3")).to_have_text(
        [re.compile(r"^worker-1 \(pid \d+\)stands out$"), re.compile(r"^worker-0 .*, worker-2 ")]
    )
    expect(page.locator(".group pre").first).to_contain_text(f"{MARKUP}:6 in read")
    expect(page.locator("main img, main b")).to_have_count(0)

    tab.visit(host, f"jobs/{stalled}")
    expect(status(page)).to_have_text("failed")
    button(page, "Show when attempt 1 stalled").click()
    expect(page.locator(".verdict")).to_contain_text("When attempt 1 stalled")
    button(page, "Sign out").click()
    tab.open(host, f"jobs/{stalled}", host.create_token("cy"))
    expect(page.locator(".job-stacks")).to_contain_text(
        "Only administrators can see where it stalled."
    )
