"""A job's page, as the tests on every runtime use it."""

from pathlib import Path

from browsing import expect
from pages import button, lines, link, rows, status
from scratch import eventually

OFTEN = '\n[options.inspect]\nusage_every = "1s"\n'
NAME = "it's <b> a long name " + "n" * 100 + ".html"
TRAINING = f"""
cd "$OARLOCK_OUTPUT_DIR"
if [ $OARLOCK_INDEX = 0 ]; then
  mkdir -p "my runs"; echo "<script>alert(1)</script>" >"my runs/{NAME}"
else
  echo 1 >from-other
fi
echo "step $OARLOCK_ATTEMPT.$OARLOCK_INDEX"
exec sleep 600
"""


def fact(page, name):
    return page.locator(".facts div").filter(has=page.get_by_text(name, exact=True)).locator("dd")


def graph(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def drawn(page, title):
    """By name, the values that the plotting library has."""
    plot = graph(page, title).locator(".plot")
    expect(plot.locator(".scatterlayer .trace").first).to_be_attached()
    return dict(plot.evaluate("plot => plot.data.map(one => [one.name, one.y])"))


def files(page):
    return rows(page, "Output files").locator("td:first-child")


def download(page, name):
    with page.expect_download() as started:
        button(page, f"Download {name}").click()
    return Path(started.value.path()).read_bytes()


def confirm(page, action):
    button(page, action).click()
    button(page, f"{action} job").click()


def check_files(page):
    """Those of `TRAINING`."""
    expect(files(page)).to_have_text(["my runs/", "from-other"])
    link(page, "my runs/").click()
    expect(files(page)).to_have_text([NAME])
    assert download(page, NAME) == b"<script>alert(1)</script>\n"
    link(page, "output").click()
    assert download(page, "from-other") == b"1\n"


def go_through_a_jobs_life(tab, server, runtime, nodes, role):
    """On a cluster of these `nodes`, where two replicas of this `role` take two of them."""
    failing = "if [ $OARLOCK_INDEX = 1 ]; then echo 'ValueError: no <b>data</b>' >&2; exit 3; fi"
    keys = {"runtime": runtime, "restart_backoff": 0}
    job = server.submit(TRAINING, 2, role, name="training", **keys)
    server.submit(f"{failing}; exec sleep 600", 2, name="failing", **keys)

    page = tab.open(server, f"nodes?runtime={runtime}")
    expect(rows(page, "Nodes").locator("td:first-child")).to_contain_text([*nodes])
    link(page, "Jobs").click()
    _until(server, "failing", "failed")
    _until(server, job, "running")
    expect(rows(page).locator(".badge")).to_have_text(["failed", "running"])
    link(page, "failing").click()
    expect(page.locator(".callout").first).to_contain_text("worker-1")
    expect(page.locator(".callout").first).to_contain_text("ValueError: no <b>data</b>")

    page.go_back()
    link(page, "training").click()
    for index in (0, 1):
        expect(lines(page).filter(has_text=f"step 1.{index}")).to_have_count(1)
    used = [replica.node for replica in server.client.status(job).replicas]
    assert len({*used} & {*nodes}) == 2
    expect(page.locator(".outcome")).to_contain_text(used)
    expect(graph(page, "Memory").locator(".scatterlayer .trace")).to_have_count(2)
    for values in drawn(page, "Memory").values():
        assert any(values)
        assert all(value is None or 0 < value < 500 for value in values)
    assert drawn(page, "CPU").keys() <= {"worker-0", "worker-1"}
    button(page, "Show files").click()
    check_files(page)

    tab.allow("verbs/files")  # the list is renewed, and a pod may end just then
    confirm(page, "Suspend")
    _until(server, job, "suspended")
    button(page, "Resume").click()
    _until(server, job, "running")
    for index in (0, 1):
        expect(lines(page).filter(has_text=f"step 2.{index}")).to_have_count(1)
    confirm(page, "Stop")
    _until(server, job, "terminated")
    page.reload()
    expect(status(page)).to_have_text("terminated")
    assert drawn(page, "Memory").keys() == {"worker-0", "worker-1"}
    check_files(page)

    button(page, "Rerun").click()
    page.get_by_label("Resume in its output folder").check()
    button(page, "Rerun job").click()
    expect(fact(page, "Id")).not_to_have_text(job)
    again = _until(server, fact(page, "Id").inner_text(), "running")
    assert again.output_dir == server.client.status(job).output_dir
    expect(lines(page).filter(has_text="step 1.0")).to_have_count(1)
    expect(page.locator("main b, main script")).to_have_count(0)
    server.client.stop(again.id, force=True)


def _until(server, job, wanted):
    """A busy cluster may take longer than the browser waits."""
    return eventually(lambda: (info := server.client.status(job)).status == wanted and info, 150)
