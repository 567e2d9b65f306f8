"""Logs on the web page, in Chromium."""

import sys

import pytest

import redrawing
from browsing import chromium, expect, tab
from pages import (
    CONFIG,
    host,
    lines,
    status,
    tab_to,
    wait_for,
)

__all__ = ["CONFIG", "chromium", "host", "tab"]
pytestmark = pytest.mark.browser

READ = """async ([text, step]) => {
    const Xterm = await (await import("/static/libraries.js")).loadXterm();
    const transcript = new (await import("/static/transcript.js")).Transcript(Xterm);
    const bytes = new TextEncoder().encode(text);
    // xterm.js waits for a timer after each write, which would take minutes here.
    const timer = setTimeout;
    globalThis.setTimeout = (action) => queueMicrotask(action);
    for (let n = 0; n < bytes.length; n += step) {
        await transcript.write("a", bytes.slice(n, n + step));
    }
    globalThis.setTimeout = timer;
    const shown = [...transcript.lines].filter((line) => !line.hidden);
    return shown.map((line) => line.runs.map((run) => run.text).join(""));
}"""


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
        "é😀训\r\n\nb\ta": ["é😀训", "", "b       a"],
        "long line\rshort\n": ["short"],
        "gone\r\x1b[K\nkept\x1b[K\n": ["", "kept"],
        "1/9\b\b\b2/9\x07\0": ["2/9"],
        "\x1b[38;5;200ma\x1b[48;2;1;2;3mb\x1b(B\x1b[m\x1b[?25l\x1b[2Ac": ["abc"],
        "\x1b]0;title\x07a\x1b]8;;file:x\x1b\\b": ["ab"],
        "long line\r\x1b[32mshort": ["short"],
        "kept\n\x1b[2J\x1b[3J\x1bc\x1b[?1049h\x1b[9Sa\x1b[1;1Hb": ["kept", "a", "b"],
        "\x1b]broken\n\x1bPbroken\n\x1b(0\x0e\x9dTraceback": ["", "", "Traceback"],
        "a\x1b[2000000000b\x1b[2000000000L": ["a"],
        "wide " * 300 + "end\nnext": ["wide " * 300 + "end", "next"],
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


def test_a_log_is_only_text_and_the_keyboard_passes_through_it(host, tab):
    title, clipboard = r"\033]0;taken\007", r"\033]52;c;dGFrZW4=\007"
    hyperlink = r"\033]8;;#/nodes\033\\link\033]8;;\033\\"
    job = host.submit(f"seq 200; printf '{title}{clipboard}{hyperlink} {'word ' * 60}end'")
    tab.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab.page.set_viewport_size({"width": 375, "height": 700})
    page = tab.open(host)
    page.evaluate("navigator.clipboard.writeText('mine')")
    tab.visit(host, f"jobs/{job}")
    log = page.get_by_role("log")
    expect(lines(page).last).to_have_text(f"link {'word ' * 60}end")
    assert "taken" not in page.title()
    assert page.evaluate("navigator.clipboard.readText()") == "mine"
    expect(log.locator(":not(p, span)")).to_have_count(0)
    assert log.evaluate("box => box.scrollWidth <= box.clientWidth && box.clientWidth < 375")
    assert "link word" in log.aria_snapshot()

    tab_to(page, log)
    page.keyboard.press("Home")
    expect(lines(page).first).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(page.get_by_role("button", name="Jump to end")).to_be_focused()


def test_the_cause_of_a_noisy_failure_comes_first_and_is_never_dropped(host, tab, tmp_path):
    program = f"""
import os, pathlib, signal, time
def wait(name):
    while not pathlib.Path({str(tmp_path)!r}, name).exists():
        time.sleep(0.05)
if os.environ["OARLOCK_INDEX"] == "1":
    wait("fail")
    raise ValueError("the shapes differ")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print("ready", flush=True)
wait("shout")
print(*range(1, 20001), sep="\\n")
"""
    job = host.submit([sys.executable, "-c", program], replicas=3, grace_period=120)
    page = tab.open(host, f"jobs/{job}")
    expect(lines(page)).to_have_count(2)
    (tmp_path / "fail").touch()
    error = page.locator("[role=log] p", has_text="worker-1 ValueError: the shapes differ")
    expect(error).to_have_class("blamed")
    (tmp_path / "shout").touch()
    expect(page.locator("[role=log] p", has_text="20000")).to_have_count(2)
    expect(status(page)).to_have_text("failed")
    assert lines(page).count() <= 5000

    for _ in ("followed", "opened afterwards"):
        expect(error).to_have_class("blamed")
        expect(page.locator(".blamed", has_not_text="worker-1")).to_have_count(0)
        cause = page.get_by_role("region", name="Last lines of worker-1")
        expect(cause.locator("p").first).to_have_text("Traceback (most recent call last):")
        expect(cause.locator("p").last).to_have_text("ValueError: the shapes differ")
        assert cause.bounding_box()["y"] < page.get_by_role("log").bounding_box()["y"]
        page.reload()
    page.get_by_role("link", name="Its whole log").click()
    expect(page.get_by_label("Replica", exact=True).locator(":checked")).to_have_text(
        "worker-1 (cause)"
    )
    expect(lines(page).last).to_have_text("ValueError: the shapes differ")
    expect(cause).to_be_hidden()


def test_a_private_log_says_so_once(host, tab):
    job = host.submit("echo hidden", queue="secret")
    host.oarlock.until(job, "succeeded")
    outsider = host.create_token("outsider", role="viewer")
    refusal = host.http_as(outsider).get(f"/api/v1/jobs/{job}/logs/stream")
    assert refusal.status_code == 403
    tab.allow("403")
    page = tab.open(host, "queues", token=outsider)
    streams = []
    page.on("request", lambda request: "logs/stream" in request.url and streams.append(request))
    panel = """async (job) => {
        const { Page } = await import("/static/page.js");
        const logs = (await import("/static/views/logs.js")).logPanel(
            new Page([], new URLSearchParams()));
        document.body.append(logs.element);
        logs.show(job, []);
    }"""
    page.clock.install()
    page.evaluate(panel, host.http_as(outsider).get(f"/api/v1/jobs/{job}").json())
    said = page.locator(".console").get_by_role("status")
    expect(said).to_contain_text(refusal.json()["error"]["message"], ignore_case=True)
    page.clock.run_for(10_000)
    page.evaluate("fetch('/healthz').then(() => {})")  # any retry was sent before this
    assert len(streams) == 1
    expect(page.get_by_role("log")).to_be_hidden()
