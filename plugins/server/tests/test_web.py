"""The web page, in Chromium, against real jobs."""

import re
import signal

import pytest

from browsing import chromium, expect, tab
from oarlock import NodeQuota, Resources
from oarlock_server import _wire as wire
from pages import (
    CONFIG,
    MARKUP,
    button,
    forecast,
    host,
    lines,
    link,
    rows,
    status,
    tab_to,
    wait_for,
)
from scratch import eventually

__all__ = ["CONFIG", "chromium", "host", "tab"]
pytestmark = pytest.mark.browser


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


def submit_many(host, specs, token=None):
    """Suspended, unless a spec says otherwise. Their ids, oldest first."""
    base = {"suspend": True, "snapshot": False, "roles": {"worker": {"command": "true"}}}
    body = {"jobs": [{"spec": base | spec} for spec in specs]}
    made = host.http_as(token or host.token).post("/api/v1/jobs", json=body)
    assert made.status_code == 201, made.text
    return [job["id"] for job in made.json()["jobs"]]


def titles(page):
    return rows(page).locator("td.job > a")


def test_a_search_is_paged_and_kept_while_a_job_is_looked_at(host, tab):
    token = host.create_token("Robin", grants=["local"])
    names = ["été", *(f"été-{n}" for n in range(90))]
    ids = submit_many(host, [{"name": name, "labels": {"season": name}} for name in names], token)
    page = tab.open(host)
    for label, text in {"Search": "ÉTÉ", "User": "robin", "Label": "season"}.items():
        page.get_by_label(label).fill(text)
    expect(titles(page)).to_have_text(["été", *names[:41:-1]])

    older = page.url + f"&page={ids[42]}"
    button(page, "Older").click()
    expect(page).to_have_url(older)
    host.client.delete(ids[42])
    page.reload()
    expect(titles(page)).to_have_text(names[41:0:-1])

    for back in (lambda: page.locator("a.back").click(), page.go_back):
        link(page, "été-5").focus()
        top = page.evaluate("scrollY")
        assert top > 500
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("été-5")
        back()
        expect(link(page, "été-5")).to_be_focused()
        assert (page.url, page.evaluate("scrollY")) == (older, top)
    page.get_by_label("Label").fill("seas")
    expect(page.get_by_text("No jobs match")).to_be_visible()
    button(page, "Sign out").click()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_sweep_is_one_row_that_leads_to_its_points(host, tab):
    grid = {"sweep": {"grid": {"n": [*range(60)]}}, "roles": {"w": {"command": "exit {n}"}}}
    specs = [{"name": "before"}, {"name": "tune", **grid}, {"name": "later"}]
    _, *points, _ = submit_many(host, [spec | {"labels": {"folds": ""}} for spec in specs])
    for point in points[:3]:
        host.client.wait(host.client.resume(point).id)
    sweep = host.client.status(points[0]).point.sweep
    page = tab.open(host, "jobs?label=folds")
    expect(titles(page)).to_have_text(["later", "tune", "before"])
    counts = rows(page).locator(".counts li")
    expect(counts).to_have_text(["57 suspended", "1 succeeded", "2 failed"])
    tab_to(page, link(page, "2 failed"))
    page.keyboard.press("Enter")
    expect(titles(page)).to_have_text(["tune-2", "tune-1"])
    page.go_back()

    page.get_by_label("Search").fill("tune-5")
    expect(titles(page)).to_have_text(["tune-5", "tune"])
    link(page, "List those that match").click()
    expect(titles(page)).to_have_text(["tune-5", *(f"tune-{n}" for n in range(59, 49, -1))])
    page.go_back()
    page.get_by_label("Search").fill("")
    page.get_by_label("Expand sweeps").check()
    expect(rows(page)).to_have_count(50)
    page.get_by_label("Expand sweeps").uncheck()
    link(page, "tune").click()
    expect(page).to_have_url(f"{host.url}/#/sweeps/{sweep}")
    expect(page.get_by_role("heading", level=1)).to_be_focused()
    expect(page.get_by_role("navigation").locator("[aria-current]")).to_have_text("Jobs")


def test_an_outsider_sees_a_private_queues_caps_and_rows_but_cannot_guess_labels(host, tab):
    labels = {"labels": {"client": "acme"}}
    grid = {"sweep": {"grid": {"n": [1, 2]}}, "roles": {"w": {"command": "echo hush {n}"}}}
    private = [{"name": "deal-one"}, {"name": "deal-grid", **grid}]
    submit_many(host, [{"name": "deal-open", **labels}])
    submit_many(host, [{"queue": "secret", **labels, **spec} for spec in private])
    page = tab.open(host, "queues", token=host.create_token("outsider"))
    queue = page.get_by_role("article", name="secret")
    expect(queue.locator(".badge")).to_have_text(["private", "open"])
    expect(queue.locator(".caps li")).to_have_text(
        ["Each user may hold 2 GPU · 3 jobs", "Users may ask for a priority of up to 0"]
    )
    link(queue, "3 waiting").click()
    expect(titles(page)).to_have_text(["deal-grid", "deal-one"])
    expect(rows(page)).to_contain_text(["In a private queue"] * 2)
    assert "hush" not in page.content()
    for label in ("client", "client=acme"):
        expect(titles(tab.visit(host, f"jobs?label={label}"))).to_have_text(["deal-open"])
        query = {"label": label, "limit": 1, "fold": True}
        found = host.http_as(host.create_token("outsider")).get("/api/v1/jobs", params=query).json()
        assert ([job["name"] for job in found["jobs"]], found["next"]) == (["deal-open"], None)


def test_a_restarts_pause_holds_its_gpus_and_adds_nothing_to_its_duration(host, tab):
    role = {"resources": {"gpu": 3}}
    keys = {"queue": "research", "max_restarts": 1, "restart_backoff": 300}
    job = host.submit("exit 1", role=role, name="pauses", **keys)
    host.submit("true", role=role, queue="research")
    page = tab.open(host, "nodes")
    expect(rows(page, "Nodes")).to_contain_text(f"3 GPU held for {job}")
    expect(page.locator(".cells .held")).to_have_count(3)
    expect(page.locator(".tiles")).to_contain_text("5 of 8 idle")
    link(page, "Queues").click()
    link(page.get_by_role("article", name="research"), "1 running").click()
    expect(titles(page)).to_have_text(["pauses"])

    def an_hour_later(route):
        found = route.fetch().json()
        for one in found["jobs"]:
            one["started_at"] -= 3600
            one["ran_for"] = 65
        route.fulfill(json=found)

    page.route("**/api/v1/jobs?*", an_hour_later)
    page.reload()
    expect(rows(page).locator("[data-title=Duration]")).to_have_text("1m 5s")
    page.unroute_all(behavior="ignoreErrors")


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
    expect(page.locator(".console:not(.cause)")).to_contain_text(f"{job} has no attempt 9")
    host.client.delete(job)
    expect(page.get_by_role("alert")).to_contain_text("Not found")
    expect(page.get_by_role("log")).to_be_hidden()
    for route, text in {
        "jobs/%E0%A4%A": "Not found",
        "placement/absent": "absent",
        "jobs?page=gone-x7k2m9q": "gone-x7k2m9q",
        "nodes?runtime=moon": "moon",
        "jobs?status=odd": "Status",
    }.items():
        expect(tab.visit(host, route).get_by_role("alert")).to_contain_text(text)
    expect(tab.visit(host, "elsewhere").get_by_text("No such page")).to_be_visible()
    expect(tab.visit(host, "train-x7k2m9q")).to_have_title("train-x7k2m9q · Oarlock")


def test_every_view_fits_a_narrow_window_and_has_both_themes(host, tab):
    name = "a-long-name-" + "x" * 28
    job = host.submit("seq -s '' 300; exit 1", replicas=2, name=name, labels={"k": "v" * 60})
    tab.page.set_viewport_size({"width": 375, "height": 700})
    page = tab.open(host, token=host.create_token("u" * 40, "viewer", queues=["secret"]))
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
        for width in (375, 761, 800):
            page.set_viewport_size({"width": width, "height": 700})
            eventually(lambda: page.evaluate(spills) == 0)
    for theme, ground in {"light": "rgb(244, 246, 248)", "dark": "rgb(14, 19, 24)"}.items():
        page.emulate_media(color_scheme=theme)
        expect(page.locator("body")).to_have_css("background-color", ground)


def test_the_page_rides_out_a_hang_and_a_restart(server, tab, tmp_path):
    tab.allow("net::ERR_")
    page = tab.open(server.start())
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    script = f"echo before; {wait_for(tmp_path / 'go')}; echo after"
    server.submit(script, name="survivor")
    link(page, "survivor").click()
    expect(lines(page)).to_have_text(["before"])

    banner = page.locator("#connection").get_by_text("The server cannot be reached")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(banner).to_be_visible()  # well before a request's own timeout of a minute
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(banner).to_be_hidden()

    server.stop(signal.SIGKILL)
    expect(banner).to_be_visible()
    expect(lines(page)).to_have_text(["before"])
    (tmp_path / "go").touch()
    server.start()
    expect(status(page)).to_have_text("succeeded")
    expect(lines(page)).to_have_text(["before", "after"])
    expect(banner).to_be_hidden()
