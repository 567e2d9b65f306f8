"""Outputs come home from real pods, are restored, and feed the jobs that come after."""

import hashlib
import json
import os
import random
import signal
import time
from pathlib import Path

import pytest

from scratch import alive, eventually
from serving import server

__all__ = ["server"]
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1234,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def main(**keys):
    return {"kubernetes": {"pod_patch": {"spec": {"containers": [{"name": "main", **keys}]}}}}


def restrict(lab):
    lab.kubectl("label", "ns", lab.namespace, "pod-security.kubernetes.io/enforce=restricted")


def files(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text().strip() for path in found}


def copied(oarlock, source, **options):
    folder = oarlock.folder.parent / f"copy-{len([*oarlock.folder.parent.glob('copy-*')])}"
    oarlock("cp", source, f"{folder}/", **options)
    return files(folder)


def test_a_gang_that_fails_is_restored_and_each_replicas_changes_come_home(oarlock, lab):
    restrict(lab)
    lab.create(
        "LimitRange", "least", spec={"limits": [{"type": "Container", "min": {"cpu": "1m"}}]}
    )
    oarlock.write(
        "train.sh",
        """
        n=$OARLOCK_INDEX; saved=$OARLOCK_OUTPUT_DIR
        if [ $OARLOCK_ATTEMPT = 1 ]; then
          mkdir out; echo 1 >out/rank$n; echo 1 >"$saved/old $n"; echo 1 >$saved/stays; touch up
          [ $n = 0 ] && exec sleep 600
          sleep 3; exit 3
        fi
        cat out/rank0 out/rank1 "$saved/old 0" "$saved/old 1" || exit
        rm "$saved/old $n"; echo 2 >out/rank$n; echo $n >$saved/both
        mkdir __pycache__ logs; touch __pycache__/a.pyc logs/lost
        """,
    )
    keys = {"outputs": ["out", "never"], "options": main(securityContext=RESTRICTED)}
    info = lab.wait(lab.submit("sh train.sh", 2, max_restarts=1, **keys))
    assert (info.status, info.attempt, oarlock.log(info.id)) == ("succeeded", 2, "1\n" * 8)
    assert files(info.output_dir) == {"out/rank0": "2", "out/rank1": "2", "both": "0", "stays": "1"}
    assert sorted(info.warnings) == [
        "outputs: replicas wrote different both; the first replica's are kept",
        "outputs: the job did not write never",
        "the job wrote logs/lost in a pod that is gone; keep such files with --output logs",
    ]


@pytest.mark.parametrize("where", ["home", "claim"])
def test_the_images_own_folder_is_kept_through_suspension_a_forced_stop_and_resume(
    oarlock, lab, where
):
    if where == "claim":
        lab.claim()
        lab.configure('output_claim = "outputs"')
    command = """mkdir -p 'o ut'; cat 'o ut/steps' 2>/dev/null; echo $OARLOCK_ATTEMPT >>'o ut/steps'
        trap 'echo term >>"o ut/steps"' TERM; echo here >/tmp/note; echo up
        while :; do sleep 0.2; done 2>/dev/null"""
    keys = {"snapshot": False, "outputs": ["o ut"], "options": main(workingDir="/tmp")}
    job = lab.submit(command, grace_period=2, **keys)
    eventually(lambda: oarlock.log(job) == "up\n")
    assert copied(oarlock, f"{job}:o ut/steps") == {"steps": "1"}
    assert copied(oarlock, f"{job}:") == {"o ut/steps": "1"}
    assert copied(oarlock, f"{job}:/tmp/note") == {"note": "here"}
    assert "no file or folder" in oarlock("cp", f"{job}:{__file__}x", ".", status=None).stderr
    oarlock("suspend", job)
    oarlock("resume", job)
    oarlock.until(job, "running", attempt=2)
    eventually(lambda: oarlock.log(job) == "1\nterm\nup\n")
    oarlock("stop", "--force", job)
    assert copied(oarlock, f"{job}:o ut")["o ut/steps"].startswith("1\nterm\n2")
    assert "only while" in oarlock("cp", f"{job}:{__file__}", ".", status=None).stderr
    again = oarlock("rerun", job, "--resume").stdout.strip()
    eventually(lambda: oarlock.log(again).startswith("1\nterm\n2\n"))
    places = {oarlock.client.status(one).output_dir for one in (job, again)}
    home = str(oarlock.home / "jobs" / job / "output")
    assert places == {home if where == "home" else f"folder {job} on volume claim outputs"}


def test_replicas_merge_their_outputs_on_a_claim_and_a_failed_copy_is_no_success(lab):
    folder = lab.claim()
    lab.configure('output_claim = "outputs"')
    command = """mkdir -p out/.a; cd out; echo $OARLOCK_INDEX | tee both >.a/$OARLOCK_INDEX
        until [ $OARLOCK_INDEX = 1 ] || [ -e $OARLOCK_OUTPUT_DIR/out/both ]; do sleep 0.1; done
        sleep 1; touch both $OARLOCK_OUTPUT_DIR/out/both 2>/dev/null; true"""
    options = main(securityContext=RESTRICTED)
    blocked = lab.submit("mkdir out; touch out/a $OARLOCK_OUTPUT_DIR/out", outputs="out")
    info = lab.wait(lab.submit(command, 2, outputs=["out", "never"], options=options))
    assert files(folder / info.id) == {"out/both": "0", "out/.a/0": "0", "out/.a/1": "1"}
    assert sorted(info.warnings) == [
        "outputs: replicas wrote different out/both; the first replica's are kept",
        "outputs: the job did not write never",
    ]
    assert "not kept: worker-0: cannot copy out" in lab.wait(blocked).reason


def test_pods_keep_their_files_until_a_controller_returns_and_no_longer(oarlock, lab):
    data = random.Random(0).randbytes(8 << 20)
    (oarlock.folder.parent / "blob").write_bytes(data)
    gate = {"kubernetes": {"volumes": [{"path": "/gate", "host_path": str(oarlock.folder.parent)}]}}
    wait = "until [ -e /gate/go ]; do sleep 0.1; done"
    saves = f"{wait}; [ -e model ] && exec sha256sum model; cp /gate/blob model; exit 7"
    jobs = [lab.submit(text, options=gate, outputs="model") for text in (saves, wait)]
    for job in jobs:
        oarlock.until(job, "running")
    os.kill(controller := oarlock.controller(), signal.SIGKILL)
    eventually(lambda: not alive(controller))
    (oarlock.folder.parent / "go").touch()

    def status(job):
        return lab.get("pod", f"{job}-1-worker-0")["status"]

    eventually(lambda: status(jobs[1])["phase"] == "Succeeded")
    eventually(lambda: "terminated" in status(jobs[0])["containerStatuses"][0]["state"])
    assert status(jobs[0])["phase"] == "Running"
    returned = time.time()
    info = lab.wait(jobs[0])
    assert (info.replicas[0].exit_code, info.finished_at < returned) == (7, True)
    assert Path(info.output_dir, "model").read_bytes() == data
    again = oarlock("rerun", jobs[0], "--resume").stdout.strip()
    assert lab.wait(again).status == "succeeded"
    assert oarlock.log(again).split()[0] == hashlib.sha256(data).hexdigest()


def test_outputs_over_the_limit_fail_the_job_and_can_be_rescued(oarlock, lab):
    lab.configure('output_limit = "1Mi"')
    command = "mkdir out; yes | head -c 2000000 >out/big; echo 1 >$OARLOCK_OUTPUT_DIR/small"
    flaky = lab.submit(
        f"[ $OARLOCK_ATTEMPT = 2 ] || {{ {command}; false; }}", outputs="out", max_restarts=1
    )
    info = lab.wait(lab.submit(command, outputs="out"))
    assert (info.status, "output_limit of 1Mi" in info.reason) == ("failed", True)
    assert f"oarlock cp {info.id}: DEST" in info.reason
    assert {name: len(x) for name, x in copied(oarlock, f"{info.id}:").items()} == {
        "out/big": 1999999,
        "small": 1,
    }
    assert any(warning.endswith("so it starts over") for warning in lab.wait(flaky).warnings)
    assert oarlock.log(flaky).endswith("so it starts over\n")
    lab.kubectl(*info.reason.split("`")[-2].split()[1:], "--now")


def test_an_evicted_pod_hands_over_its_last_checkpoint_and_a_vanished_one_says_so(oarlock, lab):
    command = """cd $OARLOCK_OUTPUT_DIR; cat saved 2>/dev/null; [ $OARLOCK_ATTEMPT = 3 ] && exit
        trap 'echo $OARLOCK_ATTEMPT >saved; exit' TERM; echo up; sleep 600 & wait"""
    job = lab.submit(command, grace_period=60)
    eventually(lambda: oarlock.log(job) == "up\n")
    lab.kubectl("delete", "pod", f"{job}-1-worker-0", "--wait=false")
    eventually(lambda: oarlock.log(job) == "1\nup\n")
    lab.kubectl("delete", "pod", f"{job}-2-worker-0", "--force", "--grace-period=0")
    [warning] = lab.wait(job).warnings
    assert warning.endswith("so it starts from what was saved before that")
    assert oarlock.log(job) == f"oarlock: {warning}\n1\n"


@pytest.mark.parametrize("where", ["home", "claim"])
def test_a_pipeline_crosses_runtimes_and_its_sweep_has_results(oarlock, lab, server, where):
    if where == "claim":
        lab.claim()
        lab.configure('output_claim = "outputs"')
    prod, save = ("--runtime", "prod"), '>"$OARLOCK_OUTPUT_DIR"/'
    oarlock.submit("--name", "prepare", "--", "sh", "-c", f"echo 10 {save}data")
    score = f"echo '{{\"score\": '$(($(cat $OARLOCK_INPUT_DIR/data) + $1))}} {save}metrics.json"
    oarlock.write("score.sh", score)
    grid = ("--after", "prepare", "--grid", "x=1..3")
    oarlock.submit(*prod, "--name", "tune", *grid, "--", "sh", "score.sh", "{x}")
    show = ("--", "sh", "-c", 'cd "$OARLOCK_INPUT_DIR"; find . -type f | sort')
    one = oarlock.submit(*prod, "-n", 2, "--after", "tune-1", *show)
    both = [oarlock.submit(*flags, "--after", "tune", *show) for flags in (prod, ())]
    listing = "".join(["./results.json\n", *(f"./tune-{n}/metrics.json\n" for n in range(3))])
    for job, log in ((one, "./metrics.json\n" * 2), *((job, listing) for job in both)):
        assert (lab.wait(job).status, oarlock.log(job)) == ("succeeded", log)
    copies = [*(oarlock.home / "jobs").glob("*/attempt-1/plan")]
    mounted = [json.loads(path.read_text())["input_claim"] for path in copies]
    assert sum(map(bool, mounted)) == (where == "claim")

    def readers():
        events = lab.get("events", "--field-selector", "reason=Scheduled")
        return sum("-reader-" in event["involvedObject"]["name"] for event in events)

    before = readers()
    restrict(lab)
    assert [row["metrics"]["score"] for row in oarlock.json("results", "tune")] == [11, 12, 13]
    assert readers() - before == (where == "claim")
    server.start()
    env = server.env | {"OARLOCK_TOKEN": server.create_token("root", "admin")}
    assert copied(oarlock, "tune-2:", env=env) == {"metrics.json": '{"score": 13}'}
    eventually(lambda: not lab.leftovers())


def test_an_image_with_its_own_entrypoint_keeps_its_output_folder(oarlock, lab):
    args = ["/bin/sh", "-c", "echo 1 >$OARLOCK_OUTPUT_DIR/a; echo up; exec sleep $0"]
    keys = {"snapshot": False, "grace_period": 1}
    ends, stays = (lab.submit(None, options=main(args=[*args, n]), **keys) for n in ("0", "600"))
    eventually(lambda: oarlock.log(stays))
    assert copied(oarlock, f"{stays}:") == {"a": "1"}
    stopped = oarlock.client.stop(stays)
    assert "just before it was stopped" in stopped.warnings[0]
    assert [files(info.output_dir) for info in (lab.wait(ends), stopped)] == [{"a": "1"}] * 2


def test_without_exec_jobs_run_as_before_and_say_what_they_lose(oarlock, lab):
    rules = [r for r in lab.get("role", "oarlock")["rules"] if r["resources"] != ["pods/exec"]]
    lab.kubectl("patch", "role", "oarlock", "-p", json.dumps({"rules": rules}))
    eventually(lambda: "may not get pods/exec" in oarlock("doctor").stdout)
    writes, names = lab.submit("touch $OARLOCK_OUTPUT_DIR/a"), lab.submit("true", outputs="out")
    info = lab.wait(writes)
    assert (info.status, "may not use pods/exec" in info.warnings[0]) == ("succeeded", True)
    assert "its outputs cannot come home" in lab.wait(names).reason
