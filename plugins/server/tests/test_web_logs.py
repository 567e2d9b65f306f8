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
    wait_for,
)

__all__ = ["CONFIG", "chromium", "host", "tab"]
pytestmark = pytest.mark.browser

READ = """async ([text, step]) => {
    const terminal = new (await import("/static/terminal.js")).Terminal();
    const bytes = new TextEncoder().encode(text);
    for (let n = 0; n < bytes.length; n += step) terminal.write("a", bytes.slice(n, n + step));
    const shown = terminal.lines.filter((line) => !line.hidden);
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
