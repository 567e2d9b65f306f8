"""Sweeps and dependencies, which Slurm holds, so that they go on while the laptop is closed."""

import json
import os
import time

import pytest

from scratch import eventually
from slurm_lab import run

# Notes when it runs in the file $0, once the file $0.go exists.
POINT = """
until [ -e "$0.go" ]; do sleep 0.1; done
echo "+ $N" >>"$0"; sleep 1; echo "- $N" >>"$0"
"""


def job(name, command, **keys):
    return {"name": name, "roles": {"w": {"command": command}}, "restart_backoff": 0, **keys}


def submit(oarlock, *jobs):
    """The ids, and what the command said."""
    text = "\n---\n".join(map(json.dumps, jobs))
    result = oarlock("submit", oarlock.write("jobs.yaml", text))
    return result.stdout.split(), result.stderr


def until(lab, name):
    return f"until [ -e {lab.shared}/{name} ]; do sleep 0.1; done"


def handed_over(lab, ids):
    eventually(lambda: all(lab.slurm_ids(one, "pending,running") for one in ids))
    homes = [lab.oarlock.home / "jobs" / one for one in ids]
    records = (max(home.glob("attempt-*/slurm.json")) for home in homes)
    for record in records:
        eventually(lambda record=record: json.loads(record.read_text())["slurm_id"])


def drained():
    eventually(lambda: not run("squeue", "-h"), 120)


def most_at_once(notes):
    signs = [1 if line[0] == "+" else -1 for line in notes.read_text().splitlines()]
    return max(sum(signs[: n + 1]) for n in range(len(signs)))


def test_a_pipeline_runs_to_its_end_with_the_laptop_closed(oarlock, lab):
    notes = lab.shared / "notes"
    oarlock.write("library.py", "")
    train = f"""{POINT} cat "$OARLOCK_INPUT_DIR/data/set"; mkdir out; echo $N >out/model
        [ $N != 1 ] || echo x >stray; printf '{{"é": {{"loss": %s}}, "a": NaN, "b": true}}' $N \
        >"$OARLOCK_OUTPUT_DIR/metrics.json" """
    sweep = {"grid": {"n": [1, 2, 3, 4, 5], "tag": ["ü"]}, "max_parallel": 2}
    evaluate = 'cd "$OARLOCK_INPUT_DIR"; cat */out/model; cp results.json "$OARLOCK_OUTPUT_DIR"'
    ids, said = submit(
        oarlock,
        job("prepare", f"{until(lab, 'go')}; mkdir data; echo ready >data/set", outputs=["data"]),
        job(
            "tune",
            ["sh", "-c", train, str(notes)],
            env={"N": "{n}", "TAG": "{tag}"},
            sweep=sweep,
            after="prepare",
            outputs="out",
        ),
        job("evaluate", evaluate, after="tune", timeout=8),
    )
    assert "laptop" not in said
    handed_over(lab, ids)
    lab.says("evaluate", "waiting for the sweep tune")
    assert [path.parent.name for path in lab.folder.glob("jobs/*/code")] == sorted(
        [ids[0], ids[-1]]
    )
    lab.close_the_laptop()
    with lab.without("login"):
        (lab.shared / "go").touch()
        (lab.shared / "notes.go").touch()
        drained()
    over_at = time.time()
    assert not [*lab.folder.glob("jobs/tune-*/code/library.py")]
    assert most_at_once(notes) == 2

    prepare, *points, last = [oarlock.client.wait(one) for one in ids]
    assert {(one.status, one.attempt) for one in (prepare, *points, last)} == {("succeeded", 1)}
    assert prepare.finished_at < min(one.started_at for one in points)
    assert max(one.finished_at for one in points) < last.started_at < last.finished_at < over_at
    assert [oarlock.log(one.id) for one in points] == ["ready\n"] * 5
    assert oarlock.log(last.id) == "1\n2\n3\n4\n5\n"
    rows = json.loads((lab.folder / "jobs" / last.id / "output/results.json").read_text())
    assert rows == oarlock.json("results", "tune")
    assert rows[2]["metrics"] == {"é.loss": 3, "a": None}
    code = lab.folder / "jobs" / points[0].id / "code"
    assert sorted(path.name for path in code.parent.iterdir()) == ["code", "output"]
    assert sorted(path.name for path in code.iterdir()) == ["out", "stray"]
    assert f"(stray) is on the cluster in {code};" in points[0].warnings[0]
    assert points[1].warnings == ()


def test_max_parallel_holds_when_points_are_stopped_disrupted_and_rerun(oarlock, lab):
    notes = lab.shared / "notes"
    command = ["sh", "-c", POINT, str(notes)]
    sweep = {"grid": {"n": [*range(6)]}, "max_parallel": 2}
    ids, _ = submit(
        oarlock,
        job("tune", command, env={"N": "{n}"}, sweep=sweep),
        job("last", f'wc -l <{notes}; grep -c succeeded "$OARLOCK_INPUT_DIR/"*n', after_any="tune"),
    )
    handed_over(lab, ids)
    running = eventually(
        lambda: len(found := [i for i in ids if lab.slurm_ids(i, "running")]) == 2 and found
    )
    waiting = [one for one in ids[:-1] if one not in running]
    for one in waiting[:2]:
        oarlock("stop", one)
    oarlock.until(running[0], "running")
    run("scontrol", "update", f"job={lab.slurm_id(running[0])}", "requeue=1")
    run("scontrol", "requeue", lab.slurm_id(running[0]))
    oarlock.until(running[0], "pending", attempt=2)
    handed_over(lab, [running[0], *oarlock("rerun", "tune", "--failed").stdout.split()])
    (lab.shared / "notes.go").touch()
    assert oarlock.client.wait("last").status == "succeeded"
    assert (oarlock.log("last"), most_at_once(notes)) == ("12\n6\n", 2)


def test_a_job_after_a_sweep_waits_for_a_point_that_is_rerun(oarlock, lab):
    command = f"""[ {{n}} = 1 ] || {{ {until(lab, "go")}; exit; }}
        mkdir {lab.shared}/tried && exit 1; {until(lab, "again")}"""
    ids, _ = submit(
        oarlock,
        job("tune", command, sweep={"grid": {"n": [1, 2]}}),
        job("last", f"touch {lab.shared}/ran", after_any="tune"),
    )
    handed_over(lab, ids[1:])
    assert oarlock.client.wait(ids[0]).status == "failed"
    handed_over(lab, oarlock("rerun", "tune", "--failed").stdout.split())
    lab.close_the_laptop()
    (lab.shared / "go").touch()
    eventually(lambda: not lab.slurm_ids(ids[-1], "pending,running"))
    assert not (lab.shared / "ran").exists()
    (lab.shared / "again").touch()
    info = oarlock.client.wait("last")
    assert (info.status, info.restarts) == ("succeeded", 0)
    assert "the points of tune" in lab.reasons("last")[0]


def test_only_a_real_success_or_end_lets_a_job_run(oarlock, lab):
    def noting(name, **keys):
        return job(name, f'echo {name} $(ls "$OARLOCK_INPUT_DIR") >>{lab.shared}/ran', **keys)

    # It exits with 0 when it is told to stop, and so does its agent.
    saver = f"trap 'exit 0' TERM; echo up; {until(lab, 'resumed')}"
    ids, _ = submit(
        oarlock,
        job("fails", f"{until(lab, 'go')}; touch half; exit 3", outputs="half", max_restarts=1),
        job("stopped", saver),
        job("paused", saver),
        noting("a", after="fails"),
        noting("b", after_any="fails"),
        noting("c", after="stopped"),
        noting("d", after="paused"),
        noting("e", after_any="paused"),
        noting("f", after="a"),
        noting("g", after_any=["stopped", "fails"]),
        noting("h", after="paused", options={"slurm": {"sbatch": ["--begin=now+1hour"]}}),
    )
    handed_over(lab, ids)
    eventually(lambda: oarlock.log("stopped") and oarlock.log("paused"))
    oarlock("stop", "stopped")
    oarlock("suspend", "paused")
    oarlock.until("paused", "suspended")
    oarlock("stop", "h")
    lab.close_the_laptop()
    (lab.shared / "go").touch()
    drained()
    assert sorted((lab.shared / "ran").read_text().splitlines()) == ["b half", "g"]

    (lab.shared / "resumed").touch()
    oarlock("resume", "paused")
    ends = {name: oarlock.client.wait(name) for name in "abcdefg"}
    assert [name for name in ends if ends[name].status == "succeeded"] == [*"bdeg"]
    for name, why in {"a": "failed", "c": "was terminated", "f": "was terminated"}.items():
        assert ends[name].status == "terminated"
        assert ends[name].reason.endswith(f") {why}")
    assert len((lab.shared / "ran").read_text().splitlines()) == 4
    assert (ends["d"].restarts, ends["d"].started_at) == (0, ends["d"].replicas[0].started_at)


def test_a_job_runs_after_a_dependency_whose_node_failed(oarlock, lab):
    once = '[ "$OARLOCK_ATTEMPT" != 1 ] || sleep 600; echo 2 >"$OARLOCK_OUTPUT_DIR/a"'
    ids, _ = submit(
        oarlock,
        job("first", once),
        job("second", 'cp "$OARLOCK_INPUT_DIR/a" "$OARLOCK_OUTPUT_DIR"', after="first"),
        job("third", 'cat "$OARLOCK_INPUT_DIR/a"', after="second"),
        job("any", 'cat "$OARLOCK_INPUT_DIR/a"', after_any="first"),
    )
    handed_over(lab, ids)
    node = oarlock.until("first", "running").replicas[0].node
    lab.close_the_laptop()
    with lab.without(node):
        eventually(lambda: not lab.slurm_ids(states="pending,running"), 120)
        ends = [oarlock.client.wait(one) for one in ids]
    assert [(one.status, one.restarts) for one in ends] == [
        ("succeeded", 1),
        *[("succeeded", 0)] * 3,
    ]
    assert oarlock.log("third") == oarlock.log("any") == "2\n"


def test_a_users_own_dependency_and_scancel_still_count(oarlock, lab):
    other = lab.as_user("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    own = {"slurm": {"sbatch": ["-d", f"afterok:{other}"]}}
    ids, _ = submit(
        oarlock,
        job("first", until(lab, "go")),
        job("both", "true", after="first", options=own),
        job("cancelled", "true", after="first"),
    )
    handed_over(lab, ids)
    shown = lab.show(ids[1])["Dependency"]
    assert f"afterok:{other}" in shown
    assert f"afterok:{lab.slurm_id(ids[0])}" in shown
    run("scancel", lab.slurm_id(ids[2]))
    (lab.shared / "go").touch()
    assert "cancelled" in oarlock.client.wait("cancelled").reason
    assert lab.slurm_ids(ids[1], "pending")
    run("scontrol", "release", other)
    assert oarlock.client.wait("both").status == "succeeded"


@pytest.mark.accounting
def test_a_sweep_keeps_within_the_sites_limit(oarlock, lab):
    run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=3")
    try:
        eventually(lambda: "MaxSubmitJobsPU=3(" in run("scontrol", "show", "assoc_mgr"))
        ids, said = submit(
            oarlock,
            job("tune", f"{until(lab, 'go')}; : {{n}}", sweep={"grid": {"n": [*range(5)]}}),
            job("last", 'ls "$OARLOCK_INPUT_DIR" | wc -l', after="tune"),
        )
        assert "keep a laptop open: it takes 3 points at once" in said
        handed_over(lab, ids[:3])
        assert [oarlock.client.status(one).status for one in ids[3:]] == ["queued"] * 3
        (lab.shared / "go").touch()
        assert (oarlock.client.wait("last").status, oarlock.log("last")) == ("succeeded", "6\n")
        assert {oarlock.client.status(one).attempt for one in ids} == {1}
    finally:
        run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=-1")


def test_a_queue_with_a_max_needs_the_laptop(oarlock, lab):
    lab.configure('[queues.q]\nruntime = "hpc"\nmax = { jobs = 1 }')
    (lab.shared / "notes.go").touch()
    command = ["sh", "-c", POINT + "[ $N = 1 ]", str(lab.shared / "notes")]
    _, said = submit(
        oarlock,
        job("tune", command, env={"N": "{n}"}, sweep={"grid": {"n": [1, 2]}}, queue="q"),
        job("last", 'cat "$OARLOCK_INPUT_DIR/results.json"', after_any="tune", queue="q"),
    )
    assert "keep a laptop open: queue q has a max" in said
    assert oarlock.client.wait("last").status == "succeeded"
    rows = json.loads(oarlock.log("last"))
    assert rows == oarlock.json("results", "tune")
    assert [row["status"] for row in rows] == ["succeeded", "failed"]
    assert most_at_once(lab.shared / "notes") == 1


def test_inputs_go_from_the_laptop_to_slurm_and_back(oarlock, lab):
    data = oarlock.folder.parent / "data"
    data.write_bytes(os.urandom(20 << 20))
    check = 'cd "$OARLOCK_INPUT_DIR"; stat -c %i é; md5sum <é >"$OARLOCK_OUTPUT_DIR/sum{n}"'
    ids, said = submit(
        oarlock,
        job("prepare", f'cp {data} "$OARLOCK_OUTPUT_DIR/é"', runtime="local"),
        job("tune", check, sweep={"grid": {"n": [1, 2, 3]}}, after="prepare"),
        job("last", 'cd "$OARLOCK_INPUT_DIR"; ls; cat */sum*', after="tune", runtime="local"),
    )
    assert "keep a laptop open: prepare runs on local" in said
    assert oarlock.client.wait("last").status == "succeeded"
    sums = f"{run('md5sum', data).split()[0]}  -\n" * 3
    assert oarlock.log("last") == f"results.json\ntune-0\ntune-1\ntune-2\n{sums}"
    [sent] = lab.folder.glob("inputs/*")
    assert {oarlock.log(one) for one in ids[1:4]} == {f"{(sent / 'é').stat().st_ino}\n"}
