"""A researcher's day with real processes, on a local home and through a server."""

import csv
import io
import json
import os
import signal
import uuid

import pytest

import oarlock as api
from scratch import eventually
from serving import shared_server

pytestmark = pytest.mark.slow

__all__ = ["shared_server"]

CONFIG = '[runtimes.other]\ntype = "local"\n'
TRAIN = r"""
    import json, os, pathlib, sys
    lr, output = sys.argv[1], pathlib.Path(os.environ["OARLOCK_OUTPUT_DIR"])
    pathlib.Path("out").mkdir()
    pathlib.Path("out/model").write_text(f"first {lr}")
    print(f"accuracy: 0.1\raccuracy: {1 - float(lr)}, done", end="")
    (output / "metrics.json").write_text(json.dumps({"loss": float(lr), "note": "text"}))
    sys.exit(lr == os.environ.get("BAD"))
"""
PIPELINE = """
    env = { WORD = "shared" }
    [[jobs]]
    name = "NAME-evaluate"
    after = "NAME"
    roles.worker.command = 'cd "$OARLOCK_INPUT_DIR" && cat */model results.json'
    [[jobs]]
    name = "NAME-prepare"
    runtime = "other"
    roles.worker.command = 'echo $WORD > "$OARLOCK_OUTPUT_DIR/data"'
    [[jobs]]
    name = "NAME"
    after = ["NAME-prepare"]
    outputs = ["model"]
    sweep.points = [{ lr = 1e-4 }, { lr = 0.10 }]
    roles.worker.command = '''
        echo $(cat "$OARLOCK_INPUT_DIR/data") {lr} > model
        echo '{"loss": {lr}}' > "$OARLOCK_OUTPUT_DIR/metrics.json"
    '''
"""


@pytest.fixture(params=["local", "remote"])
def client(request, oarlock, monkeypatch):
    """Also makes `oarlock` commands local or remote."""
    if request.param == "remote":
        for name, value in request.getfixturevalue("shared_server").env.items():
            monkeypatch.setenv(name, value)
    else:
        oarlock.configure(CONFIG)
    with api.Client(warn=lambda _: None) as made:
        yield made


@pytest.fixture
def name():
    return f"t{uuid.uuid4().hex[:6]}"


def test_a_sweep_from_submission_to_deletion(oarlock, client, name):
    oarlock.write("train.py", TRAIN)
    gate = client.submit({"suspend": True, "roles": {"w": {"command": "true"}}}).id
    flags = ["--name", name, "--grid", "lr=0.5,1e-4,0.25", "--max-parallel", 2, "--after", gate]
    ids = oarlock.submit(*flags, "--output", "./out/", "-e", "BAD=0.5", "train.py", "{lr}").split()
    assert [job.id for job in client.jobs(name)] == ids
    [line] = [line for line in oarlock("list").stdout.splitlines() if name in line]
    assert "3 queued" in line
    assert oarlock("list", name).stdout.count(f"({gate}) to succeed") == 3
    assert [row["metrics"] for row in oarlock.json("results", name, "--sort", "loss")] == [{}] * 3

    oarlock.write("train.py", TRAIN.replace("first", "edited"))
    client.resume(gate)
    said = oarlock("wait", name, status=1).stderr
    assert f"job {ids[0]} (lr=0.5) failed" in said
    assert f"sweep {name} failed: 2 succeeded, 1 failed" in said
    rows = oarlock.json("results", name, "--sort", "loss", "--metric", r"acc=accuracy: (\S+)")
    assert [(row["name"], row["status"], row["parameters"], row["metrics"]) for row in rows] == [
        (f"{name}-1", "succeeded", {"lr": "1e-4"}, {"loss": 1e-4, "acc": 0.9999}),
        (f"{name}-2", "succeeded", {"lr": "0.25"}, {"loss": 0.25, "acc": 0.75}),
        (f"{name}-0", "failed", {"lr": "0.5"}, {"loss": 0.5, "acc": 0.5}),
    ]
    oarlock("cp", f"{name}-0:out/model", "failed.txt")
    assert (oarlock.folder / "failed.txt").read_text() == "first 0.5"

    [again] = oarlock("rerun", name, "--failed", "-e", "BAD=").stdout.split()
    oarlock("wait", name)
    assert [row["id"] for row in oarlock.json("results", name)] == [again, *ids[1:]]
    oarlock("rerun", f"{name}-2", "--snapshot")
    oarlock("wait", name)
    oarlock("cp", f"{name}:out", "models")
    models = [(oarlock.folder / f"models/{name}-{n}/out/model").read_text() for n in range(3)]
    assert models == ["first 0.5", "first 1e-4", "edited 0.25"]
    assert oarlock.json("status", name)["counts"] == {"succeeded": 3}

    assert f"5 jobs of the sweep {name} deleted" in oarlock("delete", name, "-y").stderr
    assert name not in oarlock("list", "--all").stdout + str(client.sweeps())


def test_a_pipeline_in_one_file_hands_outputs_on(oarlock, client, name):
    result = oarlock("run", oarlock.write("all.toml", PIPELINE.replace("NAME", name)), "--json")
    assert [job["status"] for job in json.loads(result.stdout)] == ["succeeded"] * 4
    assert "1 of 4 done" in result.stderr
    first, second, rows = oarlock("logs", f"{name}-evaluate").stdout.split("\n", 2)
    assert (first, second) == ("shared 1e-4", "shared 0.10")
    assert json.loads(rows) == oarlock.json("results", name)
    assert "name each other" in oarlock("submit", "--name", "x", "all.toml", status=2).stderr


def test_ctrl_c_stops_a_whole_sweep(oarlock, client, name):
    flags = ["--name", name, "--grid", "n=600..603", "--max-parallel", 1]
    run = oarlock.start("run", *flags, "sleep", "{n}")
    assert "4 jobs submitted" in run.stderr.readline()
    eventually(lambda: client.sweep(name).status == "running")
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130
    assert client.sweep(name).counts == {"terminated": 4}
    assert [job.attempt for job in client.jobs(name)] == [1, 0, 0, 0]


def test_rerun_resumes_in_the_same_output_folder_which_outlives_the_first_job(oarlock, client):
    script = 'own="$OARLOCK_OUTPUT_DIR/own"; echo x >> state; echo y >> "$own"; cat state "$own"'
    first = oarlock.submit("--snapshot", "--output", "state", "--output", "no", "sh", "-c", script)
    assert client.wait(first).warnings == ("outputs: the job did not write no",)
    resumed, afresh = (oarlock("rerun", first, *f).stdout.strip() for f in (["--resume"], []))
    oarlock("wait", resumed, afresh)
    assert [oarlock("logs", job).stdout for job in (resumed, afresh)] == ["x\nx\ny\ny\n", "x\ny\n"]
    folder = client.status(first).output_dir
    assert client.status(resumed).output_dir == folder
    moved = oarlock("rerun", first, "--resume", "--runtime", "other", status=2)
    assert "resume it there" in moved.stderr
    oarlock("delete", first, "-y")
    oarlock("cp", f"{resumed}:", "got")
    assert (oarlock.folder / "got/state").read_text() == "x\nx\n"
    oarlock("delete", resumed, "-y")
    assert not os.path.exists(os.path.dirname(folder))


def test_cp_from_a_running_job(oarlock, client):
    script = 'mkdir out; echo now > out/a; ln -s /etc "$OARLOCK_OUTPUT_DIR/etc"; echo up; sleep 600'
    job = oarlock.submit("--snapshot", "--output", "out", "sh", "-c", script)
    eventually(lambda: oarlock("logs", job).stdout)
    assert "copied 1 file, 4 B to here/out" in oarlock("cp", f"{job}:out", "here/").stderr
    assert (oarlock.folder / "here/out/a").read_text() == "now\n"
    for path, words in {"absent": "no file", "../code": "leads out", "etc": "leads out"}.items():
        assert words in oarlock("cp", f"{job}:{path}", "x", status=2).stderr
    remote = isinstance(client, api.RemoteClient)
    oarlock("cp", f"{job}:{oarlock.write('full', 'text')}", "x", status=2 * remote)
    assert (oarlock.folder / "x").exists() != remote
    client.stop(job, force=True)


def test_through_a_server_files_reruns_and_inputs_are_the_owners(oarlock, shared_server):
    tokens = [shared_server.create_token(user, grants=["local"]) for user in ("ana", "bo")]
    ana, bo = (shared_server.client_as(token, warn=lambda _: None) for token in tokens)
    write = """echo '{"loss": 1}' > $OARLOCK_OUTPUT_DIR/metrics.json"""
    job = {"name": "data", "roles": {"worker": {"command": write}}}
    own, other = bo.run(job), ana.run(job)
    for forbidden in (
        lambda: bo.read_files(other.id),
        lambda: bo.rerun([other.id]),
        lambda: bo.submit(job, after=[other.id]),
    ):
        with pytest.raises(api.OarlockError, match="belongs to ana"):
            forbidden()
    assert bo.run(job, after=["data"]).after == (own.id,)
    assert b"loss" in b"".join(shared_server.client.read_files(other.id))
    assert bo.call("metrics", jobs=[other.id]) == {other.id: {"metrics": {"loss": 1}}}
    with pytest.raises(api.OarlockError, match="needs the grant"):
        bo.rerun([own.id], options={"slurm": {"account": "other"}})
    assert shared_server.client.rerun([other.id])[0].user == "ana"
    [point] = ana.submit_all([job], sweep={"grid": {"n": 1}})
    with pytest.raises(api.InputError, match="not one of your sweeps"):
        bo.submit_all([job], sweep={"grid": {"n": 1}, "extends": point.point.sweep})


def test_csv_cells_stay_text_and_odd_metrics_are_explained(oarlock):
    values = ["=1+1", "-2", "@x", "a,b"]
    texts = ['{"v": NaN, "=h": 1}', '{"v": 10, "name": 3}', '{"v": 9, "in": {"a": "-1.5"}}', "{"]
    points = [{"p": value, "text": text} for value, text in zip(values, texts, strict=True)]
    command = 'printf %s {text} > "$OARLOCK_OUTPUT_DIR/metrics.json"; : {p}'
    job = {"name": "s", "sweep": {"points": points}, "roles": {"w": {"command": command}}}
    oarlock("run", oarlock.write("s.json", json.dumps(job)))
    result = oarlock("results", "s", "--csv", "--sort", "v", "--metric", "m=absent (.*)")
    rows = [*csv.DictReader(io.StringIO(result.stdout))]
    assert [row["p"] for row in rows] == ["'@x", "-2", "'=1+1", "a,b"]
    assert (rows[0]["in.a"], rows[1]["metrics.name"], rows[2]["'=h"]) == ("-1.5", "3", "1")
    assert "s-3: metrics.json is not valid JSON" in result.stderr
    assert "--metric m: no log has" in result.stderr
    assert [row["name"] for row in oarlock.json("results", "s", "--sort=-v")][:2] == ["s-1", "s-2"]
    assert "keys: id, name, p" in oarlock("results", "s", "--sort", "w", status=2).stderr


def test_a_sweep_stores_one_snapshot_and_keeps_only_what_points_wrote(oarlock):
    oarlock.write("lib/code.txt", "code")
    oarlock("run", "--name", "s", "--grid", "n=0..2", "sh", "-c", "[ {n} != 1 ] || touch lib/new")
    assert len([*oarlock.home.rglob("*.tar.gz")]) == 1
    eventually(lambda: not oarlock.processes())
    assert [path.name for path in oarlock.home.glob("jobs/*/code/*/*")] == ["new"]
    assert "kept" in oarlock("delete", "s", "--keep-output").stderr
    assert not [*oarlock.home.glob("sweeps/*")]


def test_an_earlier_runs_files_do_not_pass_for_a_jobs_own(oarlock):
    oarlock.write("metrics.json", '{"loss": 0}')
    own = """echo '{"loss": 7}' > $OARLOCK_OUTPUT_DIR/metrics.json"""
    flags = ["--name", "s", "--grid", "n=0..2", "--output", "metrics.json"]
    script = f"case {{n}} in 0) exit 1 ;; 1) {own} ;; esac"
    said = oarlock("run", *flags, "sh", "-c", script, status=1).stderr
    assert "the snapshot has metrics.json already" in said
    assert "metrics.json is as it was before the job" in said
    rows = oarlock.json("results", "s")
    assert [row["metrics"] for row in rows] == [{}, {"loss": 7}, {"loss": 0}]
    assert "2 of the 3 jobs of the sweep s" in oarlock("wait", "s-1", "s-2").stderr
    oarlock("delete", "s-0", "-y")
    assert "also had 1 failed and deleted" in oarlock("wait", "s", status=1).stderr


def test_a_job_in_place_never_resumes_from_another_runs_checkpoint(oarlock):
    job = {"outputs": "out", "roles": {"w": {"command": "mkdir -p out; echo $WHO >> out/ck"}}}
    first = oarlock.client.run(job, env={"WHO": "a"})
    oarlock.client.run(job, env={"WHO": "b"})
    refused = oarlock.client.wait(oarlock.client.rerun([first.id], resume=True)[0].id)
    assert (refused.status, "has changed since" in refused.reason) == ("failed", True)
    (oarlock.folder / "out").rename(oarlock.folder / "aside")
    oarlock("wait", oarlock("rerun", first.id, "--resume").stdout.strip())
    oarlock("cp", f"{first.id}:out/ck", "got")
    assert (oarlock.folder / "got").read_text() == "a\na\n"


def test_deleting_a_dependency_keeps_the_input_of_a_live_job(oarlock):
    first = oarlock.submit("sh", "-c", 'echo data > "$OARLOCK_OUTPUT_DIR/d"')
    oarlock("wait", first)
    gate = oarlock.client.submit({"suspend": True, "roles": {"w": {"command": "true"}}}).id
    last = oarlock.submit("--after", first, "--after", gate, "sh", "-c", "cat $OARLOCK_INPUT_DIR/d")
    assert "kept" in oarlock("delete", first, "-y").stderr
    oarlock("resume", gate)
    assert oarlock.client.wait(last).warnings == ()
    assert oarlock.log(last) == "data\n"


def test_a_rerun_says_what_it_will_lack_and_cp_where_a_file_is(oarlock):
    script = oarlock.write("train.sh", "touch last.pt $OARLOCK_OUTPUT_DIR/$1")
    for name, kept in (("lost", ""), ("kept", "last.pt")):
        oarlock("run", "--name", name, "--snapshot", "--", "sh", "train.sh", kept)
    said = oarlock("cp", "lost:last.pt", ".", status=2).stderr
    assert f"its snapshot has {oarlock.client.status('lost').snapshot_dir}/last.pt" in said
    assert "snapshot" not in oarlock("cp", "lost:other.pt", ".", status=2).stderr
    assert "the output folder is empty" in oarlock("rerun", "--resume", "lost").stderr
    assert "warning" not in oarlock("rerun", "--resume", "kept").stderr
    script.write_text("true")
    assert "has changed, and the rerun uses the earlier snapshot" in oarlock("rerun", "kept").stderr
    assert "warning" not in oarlock("rerun", "--snapshot", "kept").stderr
