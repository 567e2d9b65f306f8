"""What a command finds in its pod: signals, a log that shows progress bars, and its `setup`."""

import os
import sys
import zipfile

import pytest

from oarlock import InputError
from scratch import eventually

FOREVER = "echo up; exec sleep 600"


def with_setup(setup, **more):
    return {"options": {"kubernetes": {"setup": setup, **more}}}


def on_path(lab, **programs):
    """Keys for a job that finds these programs first."""
    folder = lab.oarlock.folder.parent / "bin"
    folder.mkdir()
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    volumes = [{"path": "/first", "host_path": str(folder)}]
    path = f"/first:{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    return {"env": {"PATH": path}, "options": {"kubernetes": {"volumes": volumes}}}


@pytest.mark.parametrize("env", ["new", "old"])
def test_no_signal_starts_ignored_or_blocked(oarlock, lab, env):
    keys = on_path(lab, env="exit 125") if env == "old" else {}
    command = ["grep", "-aE", "^Sig(Blk|Ign)|LC_CTYPE", "/proc/self/status", "/proc/self/environ"]
    job = lab.submit(command, **keys)
    assert lab.wait(job).status == "succeeded"
    assert oarlock.log(job).split()[1::2] == ["0" * 16] * 2


def test_a_progress_bar_shows_and_is_no_stall(oarlock, lab):
    oarlock.write(
        "bar.py",
        r"""
        import sys, time
        for step in range(16):
            print(f"\rstep {step}", end="", file=sys.stderr)
            time.sleep(0.5)
        sys.stderr.buffer.write(b"\0\xff\x1b[8;2")
        """,
    )
    job = lab.submit("python bar.py", stall_timeout="5s")
    seen = eventually(lambda: oarlock.log(job), 120)
    assert "step 15" not in seen
    assert lab.wait(job).status == "succeeded"
    whole = b"".join(chunk.data for chunk in oarlock.client.logs(job))
    assert whole == b"".join(b"\rstep %d" % step for step in range(16)) + b"\0\xff\x1b[8;2"


def test_a_flood_arrives_whole_though_a_daemon_keeps_the_output_open(oarlock, lab):
    job = lab.submit("sleep 600 & seq -f %0200g 9999 >&2; printf %0200d 10000")
    assert lab.wait(job).status == "succeeded"
    assert oarlock.log(job).split() == [f"{n + 1:0200}" for n in range(10000)]


def test_output_arrives_where_python_does_not_work(oarlock, lab):
    job = lab.submit("echo out; echo error >&2", **on_path(lab, python3="exit 1"))
    assert lab.wait(job).status == "succeeded"
    assert oarlock.log(job).split() == ["out", "error"]


def test_setup_installs_a_package_for_the_command_and_for_exec(oarlock, lab):
    with zipfile.ZipFile(oarlock.folder / "extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "WORD = 'installed'")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    setup = """
        python -m pip install --no-index --target /tmp/more extra-*.whl
        export PYTHONPATH=/tmp/more ODD='$(HOME) $$ "it"'; cd /tmp
    """
    show = "import extra, os; print(extra.WORD, os.environ['ODD'], os.getcwd())"
    job = lab.submit(
        ["python", "-c", f"{show}; __import__('time').sleep(600)"], **with_setup(setup)
    )
    shown = 'installed $(HOME) $$ "it" /tmp\n'
    eventually(lambda: oarlock.log(job).endswith(shown), 120)
    assert "Successfully installed extra-1" in oarlock.log(job)
    assert oarlock("exec", job, "--", "python", "-c", show).stdout == shown


def test_a_failure_says_whether_it_was_in_the_setup(oarlock, lab):
    failed = lab.submit("echo ran", **with_setup("echo no such package; (exit 3); echo on"))
    left = lab.submit("echo ran", **with_setup("exit 0"))
    own = lab.submit("exit 4", **with_setup("true"))
    said = "worker-0 exited with code 3, in its setup; its last output was: no such package"
    assert lab.wait(failed).reason == said
    assert lab.wait(left).reason.startswith("worker-0 exited with code 1, in its setup")
    assert lab.wait(own).reason == "worker-0 exited with code 4"
    with pytest.raises(InputError, match="setup: cannot be used, as worker runs with no shell"):
        lab.submit(["true"], **with_setup("true", init_image=lab.image))


def test_a_deleted_service_is_made_again_even_by_a_later_controller(oarlock, lab):
    job = lab.submit(FOREVER, 2)
    oarlock.until(job, "running")
    for later in (False, True):
        if later:
            oarlock.switch_off()
        [old] = lab.get("services")
        lab.kubectl("delete", "services", "--all")
        [new] = eventually(lambda: oarlock.client.status(job) and lab.get("services"))
        assert new["spec"] == old["spec"]
        assert new["metadata"]["ownerReferences"] == old["metadata"]["ownerReferences"]
    peer = ["getent", "hosts", f"worker-1.{job}-1"]
    eventually(lambda: lab.kubectl("exec", f"{job}-1-worker-0", "--", *peer, check=False))
    assert oarlock.client.status(job).attempt == 1


def test_a_slow_peer_costs_nothing_and_one_that_cannot_come_is_given_up(oarlock, lab):
    lab.configure('start_timeout = "6s"')
    label = f"oarlock.test/{lab.namespace}"
    roles = {"first": {"command": "true"}, "late": {"command": "true"}}
    roles["late"]["options"] = {"kubernetes": {"node_selector": {label: "added"}}}
    promised = lab.submit("", roles=roles, max_disruptions=0)
    [pod] = eventually(lambda: lab.get("pods", "-l", "oarlock/role=late"))
    about = {"kind": "Pod", "namespace": lab.namespace, "uid": pod["metadata"]["uid"]}
    lab.create("Event", "scaling", involvedObject=about, reason="TriggeredScaleUp")
    lab.says(promised, "waiting for its peers")
    hopeless = lab.submit("", roles=roles, max_disruptions=0)
    assert "gave up waiting for late-0 to appear: fits no node" in lab.wait(hopeless).reason
    lab.kubectl("label", "nodes", "--all", f"{label}=added")
    assert lab.wait(promised).status == "succeeded"


@pytest.mark.filterwarnings("ignore:.*unreachable")
@pytest.mark.parametrize("config", ["", 'operator = "kubeflow"'], ids=["pods", "operator"])
def test_a_job_that_never_reached_its_cluster_times_out_and_can_be_stopped(oarlock, lab, config):
    lab.write_kubeconfig(port=1)
    lab.configure(config)
    lab.says(stopped := lab.submit("true", framework="pytorch"), "is unreachable")
    reason = lab.wait(lab.submit("true", framework="pytorch", pending_timeout="5s")).reason
    assert ("pending_timeout of 5s" in reason, "is unreachable" in reason) == (True, True)
    assert oarlock.client.stop(stopped).status == "terminated"
