"""The web page, in Chromium, against real jobs."""

import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

import redrawing
from browsing import chromium, expect, tab
from fleets import node, pod, taint
from oarlock import NodeQuota, Resources
from oarlock_server import _wire as wire
from scratch import eventually

__all__ = ["chromium", "tab"]
pytestmark = pytest.mark.browser

CONFIG = """
[runtimes.local]
type = "local"
capacity = { cpu = 64, memory = "64Gi", gpu = 8 }

[queues.research]
max = { gpu = 4, memory = "8Gi" }
min = { gpu = 2 }

[queues.narrow]
max = { cpu = 1 }
"""
MARKUP = "<img src=x><b>bold</b>"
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
READ = """async ([text, step]) => {
    const terminal = new (await import("/static/terminal.js")).Terminal();
    const bytes = new TextEncoder().encode(text);
    for (let n = 0; n < bytes.length; n += step) terminal.write("a", bytes.slice(n, n + step));
    const shown = terminal.lines.filter((line) => !line.hidden);
    return shown.map((line) => line.runs.map((run) => run.text).join(""));
}"""


@pytest.fixture
def host(shared_server):
    """The module's server. A test's jobs stop with it."""
    yield shared_server
    live = shared_server.client.list(statuses=["queued", "pending", "running"], limit=None)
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


def test_signing_in_and_out(host, tab):
    tab.allow("401")
    page = tab.visit(host, "queues")
    tab.sign_in("wrong ✓")
    expect(page.get_by_role("alert")).to_have_text("That token is wrong, or was revoked.")
    expect(page.get_by_label("Token")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0

    tab.sign_in(host.token)
    expect(page.get_by_role("heading", name="Queues")).to_be_visible()
    page.reload()
    expect(page.get_by_role("heading", name="research")).to_be_visible()
    assert tab.context.storage_state() == {"cookies": [], "origins": []}

    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_empty()
    assert page.evaluate("sessionStorage.length") == 0
    assert "research" not in page.content()

    tab.sign_in(host.create_token("leaver"))
    expect(page.get_by_role("banner")).to_contain_text("leaver")
    host.http.delete("/api/v1/tokens/leaver").raise_for_status()
    expect(page.get_by_role("alert")).to_have_text("Your token is no longer valid.")


def test_the_list_is_live_and_keeps_focus_and_selection(host, tab, tmp_path):
    page = tab.open(host, "jobs?search=live-")
    expect(page.get_by_text("No jobs match")).to_be_visible()
    first = host.submit(wait_for(tmp_path / "go"), name="live-one")
    expect(rows(page)).to_contain_text(["running"])
    link(page, "live-one").focus()
    page.get_by_text(first).evaluate("element => getSelection().selectAllChildren(element)")

    host.submit("exit 3", name="live-two")
    (tmp_path / "go").touch()
    expect(rows(page).locator(".badge")).to_have_text(["failed", "succeeded"])
    expect(link(page, "live-one")).to_be_focused()
    assert page.evaluate("String(getSelection())") == first

    page.get_by_label("Status").select_option("failed")
    expect(rows(page)).to_have_text([re.compile("live-two")])
    page.go_back()
    expect(rows(page)).to_have_count(2)
    expect(page.get_by_label("Status")).to_have_value("")
    page.get_by_label("Search").press("End")
    page.keyboard.type("one")
    expect(rows(page)).to_have_text([re.compile("live-one")])
    expect(page.get_by_label("Search")).to_have_value("live-one")


def test_filters_paging_and_the_waiting_reason(host, tab):
    core = {"resources": {"cpu": 1}}
    host.submit("sleep 600", role=core, queue="narrow", name="holder")
    token = host.create_token("pat", queues=["narrow"], grants=["local"])
    for n in range(52):
        keys = {"name": f"page-{n}", "labels": {"n": str(n)}, "queue": "narrow"}
        last = host.submit("true", role=core, token=token, **keys)
    page = tab.open(host)
    page.get_by_label("User").fill("pat")
    page.get_by_role("combobox", name="Queue").select_option("narrow")
    expect(rows(page)).to_have_count(50)
    button(page, "Older").click()
    expect(rows(page).get_by_role("link")).to_have_text(["page-1", "page-0"])
    page.reload()
    expect(button(page, "Older")).to_be_disabled()
    button(page, "Newer").click()
    expect(rows(page)).to_have_count(50)
    page.get_by_label("Label").fill("n=51")
    expect(rows(page).get_by_role("link")).to_have_text(["page-51"])

    link(page, "page-51").click()
    reason = host.client.status(last).reason
    assert reason
    expect(page.locator(".callout")).to_have_text(f"Why it is waiting{reason}")
    expect(page.get_by_role("log")).to_be_empty()
    page.go_back()
    expect(page.get_by_label("Label")).to_have_value("n=51")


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


@pytest.mark.parametrize("form", ["--lr {}", "--lr={}", "--set=depth=50,lr={},decay=0.1"])
def test_the_list_tells_apart_jobs_that_differ_deep_in_their_commands(host, tab, tmp_path, form):
    before, after = (" ".join(f"--{side}-{n} {n}" for n in range(30)) for side in ("a", "z"))
    labels, rates = {"rates": tmp_path.name}, [f"0.{n:02}" for n in range(12)]
    for rate in rates:
        command = f"python train.py {before} {form.format(rate)} {after}"
        host.submit(command.split(), suspend=True, labels=labels)
    host.submit(f"echo '{MARKUP}'", suspend=True, labels=labels)
    page = tab.open(host, f"jobs?label=rates={tmp_path.name}")
    shown = rows(page).locator(".command")
    briefs = [re.compile(f"^python train.py .*lr.{rate}") for rate in reversed(rates)]
    expect(shown).to_have_text([f"echo '{MARKUP}'", *briefs])
    expect(shown.nth(1)).to_have_attribute("title", command)
    assert shown.evaluate_all("all => all.every((one) => one.scrollHeight <= one.clientHeight)")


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


def test_a_hidden_tab_lets_go_of_its_stream_and_misses_nothing(host, tab, tmp_path):
    job = host.submit(f"echo before; {wait_for(tmp_path / 'go')}; echo after")
    page = tab.open(host, f"jobs/{job}")
    expect(lines(page)).to_have_text(["before"])
    # Headless tabs are always visible.
    hide = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with page.expect_event("requestfailed", lambda request: "logs/stream" in request.url):
        page.evaluate(hide, arg=True)
    (tmp_path / "go").touch()
    host.oarlock.until(job, "succeeded")
    expect(lines(page)).to_have_text(["before"])
    page.evaluate(hide, arg=False)
    expect(lines(page)).to_have_text(["before", "after"])
    expect(status(page)).to_have_text("succeeded")


def test_logs_follow_like_a_terminal_and_stay_bounded(host, tab, tmp_path):
    script = rf"""
        printf '\033[1;31mred\033[0m plain\r\n10%%\r50%%\303'
        {wait_for(tmp_path / "1")}
        printf '\251\r100%%\n'
        {wait_for(tmp_path / "2")}
        seq 30000
        {wait_for(tmp_path / "3")}
        echo last
    """
    page = tab.open(host, f"jobs/{host.submit(script)}")
    expect(lines(page)).to_have_text(["red plain", "50%"])
    expect(lines(page).get_by_text("red")).to_have_css("color", "rgb(255, 139, 132)")
    lines(page).first.evaluate("element => getSelection().selectAllChildren(element)")
    (tmp_path / "1").touch()
    expect(lines(page)).to_have_text(["red plain", "100%"])
    assert page.evaluate("String(getSelection())").strip() == "red plain"

    page.evaluate("getSelection().removeAllRanges()")
    log, output = page.locator(".output"), page.locator(".output p")
    log.scroll_into_view_if_needed()
    (tmp_path / "2").touch()
    expect(output.last).to_have_text("30000")
    expect(output.last).to_be_in_viewport()
    assert output.all_text_contents() == [str(n) for n in range(25001, 30001)]
    expect(page.locator(".console footer")).to_contain_text("Only recent lines")

    page.set_viewport_size({"width": 1000, "height": 500})  # the box shrinks, and still follows
    log.scroll_into_view_if_needed()
    expect(output.last).to_be_in_viewport()

    log.evaluate("element => element.scrollTop = 5000")
    (tmp_path / "3").touch()
    expect(output.last).to_have_text("last")
    expect(output.last).not_to_be_in_viewport()
    page.locator(".console button").click()
    expect(output.last).to_be_in_viewport()


def test_the_terminal_reads_the_same_however_output_is_cut(host, tab):
    page = tab.visit(host)
    cases = {
        "é😀\ta\r\n\nb": ["é😀\ta", "", "b"],
        "long line\rshort\n": ["short"],
        "gone\r\x1b[K\nkept\x1b[K\n": ["", "kept"],
        "1/9\b\b\b2/9\x07\0": ["2/9"],
        "\x1b[38;5;200ma\x1b[48;2;1;2;3mb\x1b(B\x1b[m\x1b[?25l\x1b[2Ac": ["abc"],
        "\x1b]0;title\x07a\x1b]8;;file:x\x1b\\b": ["ab"],
    }
    for text, expected in cases.items():
        for step in (1, 3, 1000):
            assert page.evaluate(READ, [text, step]) == expected, (text, step)
    kept = "".join(page.evaluate(READ, ["x" * 3_000_000 + "end", 1 << 20]))
    assert 900_000 < len(kept) <= 1_000_000
    assert kept.endswith("xend")


def test_the_terminal_shows_what_a_real_one_would(host, tab):
    page = tab.visit(host)
    outputs = [*map(redrawing.output_of, redrawing.PROGRAMS), *map(redrawing.scribble, range(100))]
    for text in outputs:
        for step in (1, 1 << 20):
            shown = redrawing.tidy(page.evaluate(READ, [text, step]))
            assert shown == redrawing.on_a_terminal(text), (text, step)


@pytest.mark.parametrize("program", ["tqdm", "rich progress"])
def test_each_replica_redraws_its_own_bars(host, tab, program):
    job = host.submit([sys.executable, "-c", redrawing.PROGRAMS[program]], replicas=2)
    page = tab.open(host, f"jobs/{job}")
    expect(page.get_by_text("End of output")).to_be_visible()
    expected = redrawing.on_a_terminal(redrawing.output_of(program))
    for name in ("worker-0", "worker-1"):
        own = page.locator(".output p:visible").filter(has_text=name)
        expect(own).to_have_text([f"{name} {line}" for line in expected])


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


def test_queues_and_nodes_show_what_is_in_use(host, tab):
    page = tab.open(host, "queues")
    queue = page.get_by_role("article", name="research")
    gpus = queue.get_by_role("meter", name="GPU")
    expect(gpus).to_have_attribute("aria-valuenow", "0")
    each = {"resources": {"gpu": 1, "memory": "512Mi", "cpu": "500m"}}
    job = host.submit("sleep 600", replicas=3, role=each, queue="research")
    host.submit("true", replicas=2, role=each, queue="research", name="next")
    usage = ["GPU 3min 2 · max 4", "CPU 1.5no max", "Memory 1.5Gimax 8Gi"]
    expect(queue.locator(".usage")).to_have_text(usage)
    widths = gpus.locator("i").evaluate_all("parts => parts.map((part) => part.style.width)")
    assert widths == ["50%", "25%"]
    link(queue, "1 waiting").click()
    expect(rows(page).get_by_role("link")).to_have_text(["next"])

    host.oarlock.until(job, "running")
    link(page, "Nodes").click()
    expect(page.locator(".tiles")).to_contain_text("5 of 8 idle")
    expect(rows(page, "Nodes")).to_contain_text("1.5Gi of 64Gi in use")
    expect(page.locator(".cells .used")).to_have_count(3)
    expect(page.locator(".cells .free")).to_have_count(5)


def test_a_queue_that_limits_its_jobs_says_so(host, tab):
    assert host.client.queues.create("pair", max={"jobs": 2}).max_jobs == 2
    jobs = [host.submit("sleep 600", queue="pair") for _ in range(3)]
    queue = tab.open(host, "queues").get_by_role("article", name="pair")
    expect(queue.locator(".usages")).to_have_text("Jobs 2max 2")
    expect(queue.get_by_role("meter", name="Jobs")).to_have_attribute("aria-valuenow", "2")
    assert host.client.status(jobs[2]).status == "queued"

    host.client.queues.update("pair", max={"jobs": 4})
    expect(queue.locator(".usages")).to_have_text("Jobs 3max 4")
    metrics = host.http.get("/metrics").text
    for kind, number in {"used": 3, "max": 4}.items():
        assert f'_{kind}{{queue="pair",resource="jobs",runtime="local"}} {number}.0' in metrics
    host.client.queues.update("pair", max={"jobs": None})
    expect(queue.locator(".usages")).to_contain_text("No limits")


def test_a_default_queue_links_to_the_jobs_of_its_own_runtime(oarlock, server, tab):
    oarlock.configure('[runtimes.other]\ntype = "local"')
    server.start()
    for runtime in ("local", "other"):
        server.submit("sleep 600", runtime=runtime, name=f"on-{runtime}")
    page = tab.open(server, "queues")
    link(page.get_by_role("article", name="default on other"), "1 running").click()
    expect(rows(page).get_by_role("link")).to_have_text(["on-other"])
    page.get_by_label("Runtime").select_option("")
    expect(rows(page)).to_have_count(2)


def test_a_large_cluster_is_paged_and_searched(host, tab):
    total, idle, held = Resources(gpu=8, cpu=64), Resources(gpu=2, cpu=8), Resources(gpu=1)
    nodes = [NodeQuota(name=f"n{n}", total=total, idle=idle, pending=held) for n in range(150)]
    down = NodeQuota(name="down", total=total, idle=total, problem="cordoned", taints=(MARKUP,))
    reply = wire.Nodes(tuple(nodes), (down,), total * 150, idle * 150)
    body = wire.adapter(wire.Nodes).dump_json(reply)
    tab.page.route("**/api/v1/nodes", lambda route: route.fulfill(body=body))
    page = tab.open(host, "nodes")
    expect(page.locator(".tiles")).to_contain_text("150 of 151 usable")
    expect(rows(page, "Nodes").first).to_contain_text(f"down{MARKUP}unusablecordoned")
    button(page, "Next").click()
    expect(rows(page, "Nodes")).to_have_count(51)
    page.get_by_label("Search").fill("n42")
    expect(rows(page, "Nodes")).to_have_text([re.compile("n42.*5 of 8 in use, 1 held")])


def test_placement_history_has_verdicts_for_each_node(host, tab):
    forecast(host, "small", 5)
    forecast(host, "large", 6)
    page = tab.open(host, "placement")
    expect(page.get_by_text("No decisions yet")).to_be_visible()
    page.get_by_label("Show forecasts").check()
    expect(rows(page, "Decisions").filter(has_text="large")).to_contain_text("does not fit")
    link(page, "small").click()
    expect(status(page)).to_have_text("fits")
    verdicts = rows(page, "Verdicts for worker")
    expect(verdicts.locator("[data-title=Node]")).to_have_text(["a", "b", "c"])
    expect(verdicts.locator("[data-title=Placed]")).to_have_text(["4", "1", ""])
    expect(verdicts.locator("[data-title=GPU]")).to_have_text(["4", "1", "4"])
    expect(verdicts.locator("[data-title=Taints]")).to_have_text(["any", "any", "0"])
    expect(verdicts.last).to_contain_text("repair")


def test_what_does_not_exist_says_so(host, tab):
    tab.allow("404|400")
    job = host.submit("echo hi")
    page = tab.open(host, f"jobs/{job}")
    expect(status(page)).to_have_text("succeeded")
    tab.visit(host, f"jobs/{job}?attempt=9")
    expect(page.locator(".console")).to_contain_text("has no attempt 9")
    host.client.delete(job)
    expect(page.get_by_role("alert")).to_contain_text("Not found")
    expect(page.get_by_role("log")).to_be_hidden()
    for route, text in {
        "jobs/%E0%A4%A": "Not found",
        "placement/absent": "absent",
        "nodes?runtime=moon": "moon",
        "jobs?status=odd": "Status",
    }.items():
        expect(tab.visit(host, route).get_by_role("alert")).to_contain_text(text)
    expect(tab.visit(host, "elsewhere").get_by_text("No such page")).to_be_visible()


def test_every_view_fits_a_phone_and_has_both_themes(host, tab):
    name = "a-long-name-" + "x" * 28
    job = host.submit("seq -s '' 300; exit 1", replicas=2, name=name, labels={"k": "v" * 60})
    tab.page.set_viewport_size({"width": 375, "height": 700})
    page = tab.open(host, token=host.create_token("u" * 40, "viewer"))
    spills = """() => [...document.querySelectorAll("html, .scroller, .output")]
        .filter((box) => box.scrollWidth > box.clientWidth).length"""
    for route, content in {
        f"jobs/{job}": ".output p",
        "jobs": "tbody tr",
        "queues": ".queue",
        "nodes": ".cells",
        f"placement/{forecast(host, name, 9)}": ".verdicts",
        "placement?forecasts=1": "[data-title=Outcome]",
    }.items():
        expect(tab.visit(host, route).locator(content).first).to_be_visible()
        assert page.evaluate(spills) == 0, route
    for theme, ground in {"light": "rgb(244, 246, 248)", "dark": "rgb(14, 19, 24)"}.items():
        page.emulate_media(color_scheme=theme)
        expect(page.locator("body")).to_have_css("background-color", ground)


def test_the_page_rides_out_a_restart(server, tab, tmp_path):
    tab.allow("net::ERR_")
    page = tab.open(server.start())
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    script = f"echo before; {wait_for(tmp_path / 'go')}; echo after"
    server.submit(script, name="survivor")
    link(page, "survivor").click()
    expect(lines(page)).to_have_text(["before"])

    server.stop(signal.SIGKILL)
    banner = page.get_by_text("The server cannot be reached")
    expect(banner).to_be_visible()
    expect(lines(page)).to_have_text(["before"])
    (tmp_path / "go").touch()
    server.start()
    expect(status(page)).to_have_text("succeeded")
    expect(lines(page)).to_have_text(["before", "after"])
    expect(banner).to_be_hidden()
