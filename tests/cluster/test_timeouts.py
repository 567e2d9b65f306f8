"""A timeout is judged by what happened, whenever that is seen and whatever a node's clock says."""

import time

import pytest

from chaos_api import Skewed
from lab import api_server_down
from scratch import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*unreachable")


def gated(lab, code, **keys):
    """A job that exits once the file `go` appears, and leaves a file named by its id."""
    volumes = [{"path": "/gate", "host_path": str(lab.oarlock.folder)}]
    command = "echo up; until [ -e /gate/go ]; do sleep 0.1; done; echo kept >$OARLOCK_OUTPUT_DIR/a"
    command += f"; touch /gate/$OARLOCK_JOB_ID; exit {code}"
    return lab.submit(command, options={"kubernetes": {"volumes": volumes}}, **keys)


def test_what_ended_in_time_during_an_outage_has_not_timed_out(oarlock, lab):
    jobs = good, bad = [gated(lab, code, timeout="25s") for code in (0, 3)]
    began = max(oarlock.until(job, "running").started_at for job in jobs)
    with api_server_down():
        oarlock.write("go", "")
        eventually(lambda: time.time() > began + 26)
    assert lab.wait(good).status == "succeeded"
    assert (oarlock.home / "jobs" / good / "output/a").read_text() == "kept\n"
    assert lab.wait(bad).reason.startswith("worker-0 exited with code 3")


@pytest.mark.parametrize(("whose", "ahead"), [("node", -600), ("node", 600), ("cluster", 600)])
def test_a_wrong_clock_changes_no_verdict(oarlock, lab, whose, ahead):
    lab.claim()
    lab.configure('output_claim = "outputs"')
    with Skewed(lab, whose, ahead):
        timely = gated(lab, 3, timeout="20s")
        endless = lab.submit("exec sleep 600", timeout="10s", max_restarts=1)
        began = max(oarlock.until(job, "running").started_at for job in (timely, endless))
        oarlock.switch_off()
        oarlock.write("go", "")
        eventually(lambda: {pod["status"]["phase"] for pod in lab.get("pods")} == {"Failed"})
        eventually(lambda: time.time() > began + 21)
        info = lab.wait(timely)
        assert info.reason.startswith("worker-0 exited with code 3")
        assert began - 20 < info.replicas[0].finished_at < began + 20
        assert (lab.wait(endless).reason[:9], lab.wait(endless).attempt) == ("timed out", 1)
