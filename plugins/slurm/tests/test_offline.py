"""What needs no cluster: options, the batch script, Slurm's words and the pace of queries."""

import json
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from oarlock import Job, JobSpec, UnavailableError
from oarlock_slurm import _nodes, _queue, _reasons, _record, _verdicts
from oarlock_slurm._record import Record
from oarlock_slurm._remote import slurm, submitting
from oarlock_slurm._watcher import Watcher

CONFIG = '[runtimes.hpc]\ntype = "slurm"\nssh = "nowhere.invalid"\nssh_config = "/dev/null"\n'


@pytest.fixture
def dry_run(oarlock):
    def run(role=None, status=0, **keys):
        oarlock.configure(f'{CONFIG}partition = "a"\naccount = "b"')
        job = {"runtime": "hpc", "roles": {"w": {"command": "true", **(role or {})}}, **keys}
        result = oarlock("run", "--dry-run", "-", input=json.dumps(job), status=status)
        return result.stderr if status else re.findall(r"(?m)^#SBATCH (.*)", result.stdout)

    return run


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ({}, ["--nodes=1", "--ntasks=1"]),
        (
            {"resources": {"cpu": "1500m", "memory": "3Gi", "gpu": 2}},
            ["--nodes=1", "--ntasks=1", "--cpus-per-task=2", "--mem=3072M", "--gres=gpu:2"],
        ),
        (
            {"replicas": 4, "resources": {"cpu": 3, "memory": "1Gi", "gpu": 2}},
            [
                *("--nodes=1-4", "--ntasks=4", "--cpus-per-task=3"),
                *("--mem-per-cpu=342M", "--gpus-per-task=2"),
            ],
        ),
    ],
)
def test_resources_become_flags(dry_run, role, expected):
    flags = dry_run(role)
    assert flags[1 : flags.index("--partition=a")] == expected


@pytest.mark.parametrize(
    "given",
    [
        ["--gres=gpu:1", "--mem=1G", "--time=5"],
        ["--gres", "gpu:1", "--mem 1G", " -t5"],
        ["-G 1", "--mem-per-gpu", "1G", "-t", "5"],
    ],
)
def test_the_jobs_options_and_arguments_replace_ours(dry_run, given):
    options = {"slurm": {"partition": "c", "sbatch": given}}
    role = {"replicas": 2, "resources": {"gpu": 1, "memory": "2Gi"}}
    flags = dry_run(role, timeout="1h", options=options)
    assert {"--partition=c", "--account=b"} <= set(flags)
    assert not [flag for flag in flags[:-3] if re.search("gpu|mem|time", flag)]


@pytest.mark.parametrize("given", ["--cpus-per-task=16", "-c 16", "--cpus-per-gpu=8"])
def test_memory_is_shared_among_the_cpus_that_the_job_asks_for(dry_run, given):
    role = {"replicas": 2, "resources": {"gpu": 2, "memory": "64Gi"}}
    assert "--mem-per-cpu=4096M" in dry_run(role, options={"slurm": {"sbatch": [given]}})


def test_an_earlier_lack_of_memory_does_not_hide_a_cancellation():
    output = "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***\nDetected 1 oom-kill event(s)"
    assert _reasons.state_in(output) == "CANCELLED"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sbatch": ["--array=1-3"]}, "sbatch: --array cannot be given"),
        ({"sbatch": ["-J", "x"]}, "--job-name cannot be given"),
        ({"sbatch": ["--out=x"]}, "--output cannot be given"),
        ({"sbatch": ["script.sh"]}, "is not a flag"),
        ({"sbatch": ["--exclusive", ":", "-N1"]}, "is not a flag"),
        ({"sbatch": ["--comment=a\nrm -r ~"]}, "one line"),
        ({"partition": "a\n#SBATCH --wrap=x"}, "partition: must be one line"),
        ({"ssh": "elsewhere"}, "ssh: unknown key"),
    ],
)
def test_bad_options_are_refused(dry_run, options, words):
    assert words in dry_run(options={"slurm": options}, status=2)


def test_a_first_login_that_fails_stores_nothing(oarlock, tmp_path):
    (config := tmp_path / "ssh").write_text("ProxyCommand false\n")
    oarlock.configure(CONFIG.replace("/dev/null", str(config)))
    said = oarlock("submit", "--runtime", "hpc", "--", "true", status=1).stderr
    assert re.search("cannot reach nowhere.invalid|ssh is not installed", said)
    assert oarlock.client.list() == []


def test_loading_the_plugin_imports_only_what_describes_it():
    script = "import sys, oarlock_slurm as s; s.oarlock_runtimes(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert set(re.findall(r"oarlock_slurm\._(\w+)", loaded)) == {"options", "runtime"}


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1:01", 2), ("2:00:00", 120), ("1-0", 1440), ("1-2:03", 1563), ("1-0:0:1", 1441)],
)
def test_time_limits(text, minutes):
    assert slurm.seconds(text) == 60 * minutes
    assert slurm.seconds("infinite") is slurm.seconds("0") is None


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("Priority", "other jobs are ahead of it (Priority)"),
        ("ReqNodeNotAvail, Reserved for maintenance", "before maintenance"),
        ("QOSMaxWallDurationPerJobLimit", "longer than allowed"),
        ("QOSMaxGRESPerUser", "your other jobs"),
        ("AssocGrpGRESMinutes", "budget"),
        ("SomethingNew", "waiting: (SomethingNew); Slurm has no estimate"),
    ],
)
def test_reasons_in_plain_words(reason, words):
    row = _queue.Row("PENDING", 0, reason)
    assert words in _reasons.waiting(Record(first=1, slurm_id="7"), row, "")


def test_nodes_with_several_kinds_of_gpu():
    row = {"NodeList": "g1", "Partition": "a*", "StateLong": "mixed", "CPUsState": "2/6/0/8"}
    row |= {"Memory": "2048", "AllocMem": "1024", "Features": "(null)", "Reason": "none"}
    row |= {"Gres": "gpu:a100:4(S:0,1),gpu:t4:2,mps:100", "GresUsed": "gpu:a100:3(IDX:0,2-3),mps:0"}
    down = row | {"NodeList": "g2", "StateLong": "drained*", "Reason": "bad fan"}
    quota = _nodes.summary([row, row | {"Partition": "b"}, down], None)
    assert (quota.total.gpu, quota.idle.gpu, quota.idle.cpu) == (6, 3, 6)
    assert quota.nodes[0].labels == {"partition": "a,b", "gpu_type": "a100,t4"}
    assert quota.unusable[0].problem == "drained: bad fan"


@pytest.mark.parametrize("answers", [True, False])
def test_at_most_six_queries_in_any_minute_and_a_failed_one_loses_no_job(monkeypatch, answers):
    now, asked = [1000.0], []
    monkeypatch.setattr(_queue, "time", SimpleNamespace(monotonic=lambda: now[0], time=time.time))

    def call(method, **_):
        asked.append(now[0])
        if not answers:
            raise UnavailableError("down")
        return []

    queue = _queue.Queue(SimpleNamespace(call=call))
    for tick in range(2400):
        now[0] += 0.25
        if tick // 400 % 2:  # bursts of news
            queue.hurry(now[0] - 1)
            queue.row(str(tick), now[0] - 30, ask_accounting=True)
        queue.refresh_if_due()
    assert 4 <= max(sum(at <= other <= at + 60 for other in asked) for at in asked) <= 6
    assert (queue.row("7", 0, ask_accounting=False) is None) == (not answers)


def test_a_submission_that_comes_after_its_stop_does_nothing(tmp_path):
    folder = f"{tmp_path}/jobs/a/allocation-1"
    submitting.stop(folder, "a.1", "", {"final": True}, cancel=False)
    with pytest.raises(slurm.RefusedError, match="has been stopped"):
        submitting.submit(folder, str(tmp_path), {"name": "a.1"})
    assert not [*tmp_path.glob("jobs/*")]


def test_a_node_failure_is_named_even_if_slurm_forgets_the_job_as_it_clears_it_up(tmp_path):
    spec = JobSpec.model_validate({"roles": {"w": {"command": "true"}}})
    job = Job(id="a", spec=spec, attempt=1, sizes={"w": 1}, folder=tmp_path)
    state = {"serial": 1, "time": time.time(), "replicas": {"w-0": {"node": "n1"}}}
    found = {"submitted": None, "claim": "7", "output": "", "state": state, "exists": True}
    found |= {"more": False, "lagging": False, "ended": False, "pieces": [], "files": []}
    found["dropped"] = False
    login = SimpleNamespace(call=lambda *_, **__: {"now": time.time(), "attempts": [found]})
    rows = [("RUNNING", "None"), ("COMPLETING", "NodeDown"), (_queue.FORGOTTEN, "")]
    queue = SimpleNamespace(hurry=lambda _: None, problem="", answered_at=0)
    queue.row = lambda *_, **__: _queue.Row(rows[0][0], time.monotonic(), rows.pop(0)[1])
    with _record.changing(job) as record:
        record.slurm_id, record.claimed = "7", True
    watcher = Watcher(login, queue, lambda *_: "", lambda _: None)
    watcher.close()  # so that only this test looks
    while rows:
        record = watcher.look(job)
    assert _verdicts.failure(job, record).message == "w-0 was lost: node n1 failed (Slurm job 7)"


def test_output_that_could_not_be_read_is_not_silence(tmp_path, monkeypatch):
    spec = JobSpec.model_validate({"roles": {"w": {"command": "true"}}})
    job = Job(id="a", spec=spec, attempt=1, sizes={"w": 1}, folder=tmp_path)
    found = {"submitted": None, "claim": "7", "output": "", "state": None, "exists": True}
    found |= {"more": False, "lagging": False, "ended": False, "pieces": [], "files": []}
    now = [time.time()]
    clock = SimpleNamespace(time=lambda: now[0], monotonic=time.monotonic)
    monkeypatch.setattr("oarlock_slurm._watcher.time", clock)
    login = SimpleNamespace(call=lambda *_, **__: {"now": now[0], "attempts": [found]})
    queue = SimpleNamespace(hurry=lambda _: None, problem="", row=lambda *_, **__: None)
    with _record.changing(job) as record:
        record.slurm_id, record.claimed = "7", True
    watcher = Watcher(login, queue, lambda *_: "", lambda _: None)
    watcher.close()  # so that only this test looks
    for _ in range(2):
        assert watcher.is_behind(job)
        watcher.look(job)
        assert not watcher.is_behind(job)
        now[0] += 3600  # the laptop sleeps
