"""A sweep's results and plot on the web page, in Chromium."""

import csv
import io
import json

import pytest

from browsing import chromium, expect, tab
from pages import CONFIG, MARKUP, button, host, link, rows, status, tab_to, wait_for

__all__ = ["CONFIG", "chromium", "host", "tab"]
pytestmark = pytest.mark.browser

METRICS = '"$OARLOCK_OUTPUT_DIR/metrics.json"'


def submit(host, name, command, points, **keys):
    job = {"name": name, "roles": {"worker": {"command": command}}, "sweep": {"points": points}}
    return host.client_as(host.token, warn=lambda _: None).submit_all([job | keys], snapshot=False)


def column(page, number):
    return rows(page, "Results").locator(f"td:nth-child({number})")


def dots(page):
    return page.locator(".plot .scatterlayer .point")


def test_results_are_those_of_the_command_and_are_plotted(host, tab, tmp_path):
    files = {
        "1e-4": {"loss": 10, "lr": 1, MARKUP: 3},
        "0.5": {"loss": 9.87654321, "lr": 2},
        "0.01": {"loss": float("nan")},
        "2": {"loss": -1e-7},
        "10": [],
    }
    for lr, content in files.items():
        (tmp_path / lr).write_text(json.dumps(content))
    kinds = ["net10", "net9", "net9", MARKUP, "net9"]
    points = [{"lr": lr, "kind": kind} for lr, kind in zip(files, kinds, strict=True)]
    jobs = submit(host, "tune", f"cp {tmp_path}/{{lr}} {METRICS} # {{kind}}", points)
    page = tab.open(host, f"sweeps/{jobs[0].point.sweep}")
    expect(status(page)).to_have_text("succeeded")
    expect(column(page, 6)).to_have_text(["10", "9.87654", "nan", "-1e-7", ""])
    expect(page.locator(".callout")).to_contain_text(f"{jobs[4].name}: metrics.json must be")
    headings = ["Name", "lr", "kind", "Status", "Duration", "loss", "metrics.lr", MARKUP]
    expect(page.get_by_role("columnheader")).to_have_text(headings)

    for key in ("lr", "kind", "loss"):
        tab_to(page, button(page, key))
        for sort in (key, f"-{key}"):
            page.keyboard.press("Enter")
            printed = host.oarlock("results", "tune", "--csv", f"--sort={sort}", env=host.env)
            names = [row["name"] for row in csv.DictReader(io.StringIO(printed.stdout))]
            expect(column(page, 1)).to_have_text(names)
            assert page.url.endswith(f"sort={sort}")

    drawn = "({data: [{x, y}], layout}) => [x, y, layout.xaxis.type]"
    expect(dots(page)).to_have_count(3)
    assert page.locator(".plot").evaluate(drawn) == [[1e-4, 0.5, 2], [10, 9.87654321, -1e-7], "log"]
    page.get_by_label("Metric's scale").select_option("log")
    expect(page.get_by_text("Left out: 3 points")).to_be_visible()
    page.get_by_label("Parameter", exact=True).select_option("kind")
    page.get_by_label("Metric's scale").select_option("linear")
    expect(page.locator(".plot .xtick")).to_have_text([MARKUP, "net9", "net10"])
    page.get_by_label("Metric", exact=True).select_option(MARKUP)
    page.reload()
    expect(page.locator(".plot .ytitle")).to_have_text(MARKUP)
    page.emulate_media(color_scheme="dark")
    expect(page.locator(".plot .ytitle")).to_have_css("fill", "rgb(152, 167, 180)")
    dots(page).click(force=True)
    expect(page.get_by_role("heading", level=1)).to_have_text(jobs[0].name)
    page.go_back()
    expect(dots(page)).to_have_count(1)
    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function("() => document.querySelector('.plot svg').clientWidth < 375")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    expect(button(page, "loss")).to_be_visible()


def test_results_stay_live_and_read_only_what_has_changed(host, tab, tmp_path):
    (tmp_path / "0").write_text('{"loss": 5}')
    (tmp_path / "1").write_text('{"loss": 6}')
    command = f"cp {tmp_path}/{{n}} {METRICS}"
    command += f"; [ {{n}} = 0 ] || {{ {wait_for(tmp_path / 'go')}; }}"
    done, running, deleted = submit(host, "live", command, [{"n": n} for n in range(3)])
    host.oarlock.until(done.id, "succeeded")
    calls = []
    tab.page.on("request", lambda r: "/verbs/" in r.url and calls.append(r.post_data_json))
    page = tab.open(host, "sweeps/live")
    expect(column(page, 5)).to_have_text(["5", "6", ""])
    with open(f"{host.client.status(running.id).output_dir}/metrics.json", "w") as file:
        file.write('{"loss": 4}')
    expect(column(page, 5)).to_have_text(["5", "4", ""])
    (tmp_path / "go").touch()
    expect(column(page, 3)).to_have_text(["succeeded"] * 3)

    (tmp_path / "1").write_text('{"loss": 3}')
    [again] = host.client.rerun([running.id])
    expect(column(page, 5)).to_have_text(["5", "3", ""])
    expect(link(page, again.name)).to_have_attribute("href", f"#/jobs/{again.id}")
    assert sum(done.id in call.get("jobs", ()) for call in calls) == 1
    assert sum(call.keys() == {"sweep"} for call in calls) == 1

    tab.allow("404")  # its metrics may be asked for as it goes
    host.client.delete(deleted.id)
    expect(column(page, 5)).to_have_text(["5", "3"])


def test_a_large_sweep_comes_in_pages_and_needs_no_plugin(host, tab):
    jobs = submit(host, "large", "echo {n}", [{"n": n} for n in range(1100)], suspend=True)
    page = tab.open(host, f"sweeps/{jobs[0].point.sweep}?sort=-n")
    expect(column(page, 2)).to_have_text([str(n) for n in range(1099, 999, -1)])
    button(page, "Next").click()
    expect(column(page, 2).first).to_have_text("999")
    tab.visit(host, f"sweeps/{jobs[0].point.sweep}?sort=-n&page=99")
    expect(column(page, 2).last).to_have_text("0")

    tab.allow("404")
    absent = {"error": {"code": "not_found", "message": "no such verb is installed"}}
    page.route("**/verbs/*", lambda route: route.fulfill(status=404, json=absent))
    page.reload()
    expect(page.locator(".callout")).to_contain_text("Install oarlock-experiments")
    expect(rows(page, "Results")).to_have_count(100)


def test_a_private_sweep_shows_outsiders_only_its_status(host, tab):
    [job] = submit(host, "closed", "echo {n}", [{"n": "tumour"}], queue="secret", suspend=True)
    tab.allow("403")
    page = tab.open(host, f"sweeps/{job.point.sweep}", host.create_token("guest", role="viewer"))
    expect(page.locator(".callout")).to_contain_text("private")
    expect(status(page)).to_have_text("suspended")
    assert "tumour" not in page.locator("main").text_content()
