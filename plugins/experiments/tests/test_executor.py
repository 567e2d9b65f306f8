"""`Executor` on a local runtime and through a server.

Functions are nested, so that they travel by value as those of a script or a notebook do.
"""

import asyncio
import concurrent.futures as cf
import dataclasses
import linecache
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import venv
from pathlib import Path

import pytest

from oarlock import InputError, JobFlags
from oarlock_experiments import Executor, JobError
from old_python import python36
from scratch import eventually
from serving import server as server


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where payloads go. None may be left."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert [*folder.glob(".oarlock-call-*")] == []


@pytest.fixture
def bare_python(tmp_path):
    """One that has neither Oarlock nor cloudpickle."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare/bin/python"


def held():
    def until_there_is(name):
        while not os.path.exists(name):
            time.sleep(0.02)
        return name

    return until_there_is


def python(*args, **options):
    result = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_results_come_back_as_themselves(oarlock):
    @dataclasses.dataclass
    class Score:
        value: int

        def doubled(self):
            return 2 * self.value

    def score(base, *, plus):
        print("scoring")
        return Score(base + plus + int(Path("data.txt").read_text())), os.environ["NOTE"], sys.argv

    async def awaited(executor):
        return await asyncio.get_running_loop().run_in_executor(executor, pow, 2, 10)

    oarlock.write("data.txt", "100")
    method, large, called = Score.doubled, random.Random(0).randbytes(30 << 20), []
    with Executor(env={"NOTE": "{call} $x"}, labels={"team": "a"}, cpu="100m") as executor:
        future = executor.submit(score, 1, plus=20)
        future.add_done_callback(called.append)
        job = oarlock.client.status(future.job_id)
        assert (job.name, job.labels["team"], job.resources.milli) == ("score-0", "a", {"cpu": 100})
        assert executor.submit(lambda data: data[::-1], large).result() == large[::-1]
        assert asyncio.run(awaited(executor)) == 1024
        assert [*executor.map(divmod, range(5), [2] * 9, chunksize=2)] == [
            divmod(n, 2) for n in range(5)
        ]
        assert [*executor.map(abs, [])] == []
    value, note, argv = future.result(timeout=0)
    assert (value, note, argv[1:], called) == (Score(121), "{call} $x", [], [future])
    assert Score.doubled is method
    assert not future.cancel()
    assert oarlock.log(future.job_id) == "scoring\n"
    assert [(sweep.name, sweep.counts) for sweep in oarlock.client.sweeps()] == [
        ("score", {"succeeded": 6})
    ]
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)


def test_exceptions_come_back_with_their_traceback_or_are_explained(oarlock):
    class Diverged(ArithmeticError):
        def __init__(self, step, loss=None):
            super().__init__(f"diverged at step {step}")
            self.loss = loss

    class Unloadable(Exception):
        def __reduce__(self):
            return int, ("not a number",)

    def diverge():
        try:
            {}["inner"]
        except KeyError as error:
            raise Diverged(7, loss=1e9) from error

    def throw(make):
        raise make()

    with Executor() as executor:
        own, missing, locked, unloadable, no_pickle, no_load = executor.submit_all(
            lambda function: function(),
            [
                diverge,
                lambda: open("absent"),  # noqa: SIM115
                lambda: throw(lambda: ValueError("held", threading.Lock())),
                lambda: throw(lambda: Unloadable("odd")),
                threading.Lock,
                lambda: Unloadable(),
            ],
        )
        with pytest.raises(TypeError, match="cannot pickle"):
            executor.map(id, [1, threading.Lock()])
    with pytest.raises(Diverged, match=r"^diverged at step 7$") as raised:
        own.result()
    assert raised.value.loss == 1e9
    for part in (own.job_id, "KeyError: 'inner'", "in diverge", "raise Diverged(7, loss=1e9)"):
        assert part in str(raised.value.__cause__)
    assert "Diverged: diverged at step 7" in oarlock.until(own.job_id, "failed").reason
    assert (type(missing.exception()), missing.exception().filename) == (
        FileNotFoundError,
        "absent",
    )
    with pytest.raises(JobError, match=r"ValueError: \('held'.*cannot be pickled") as raised:
        locked.result()
    assert "in throw" in str(raised.value.__cause__)
    with pytest.raises(JobError, match=r"Unloadable: odd; that exception cannot be unpickled"):
        unloadable.result()
    assert "result cannot be pickled" in str(no_pickle.exception())
    with pytest.raises(JobError, match=r"result of job .* cannot be unpickled.*not a number"):
        no_load.result()
    assert len(oarlock.client.list()) == 6


def test_a_traceback_has_the_lines_of_a_notebook(oarlock, monkeypatch):
    source, cell = "def ratio(total):\n    return total / 0\n", {}
    monkeypatch.setitem(linecache.cache, "<cell 3>", (0, None, source.splitlines(True), ""))
    exec(compile(source, "<cell 3>", "exec"), cell)
    with Executor() as executor:
        cause = executor.submit(cell["ratio"], 1).exception().__cause__
    assert '"<cell 3>", line 2, in ratio\n    return total / 0\nZeroDivisionError' in str(cause)


def test_a_job_that_ends_without_an_outcome_fails_its_future_with_the_verdict(oarlock):
    def raise_when_stopped():
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        Path(os.environ["OARLOCK_JOB_ID"]).touch()
        time.sleep(600)

    with Executor() as executor, Executor(timeout=1) as hurried:
        late, stopped = hurried.submit(raise_when_stopped), executor.submit(raise_when_stopped)
        deleted = executor.submit(time.sleep, 600)
        expected = {
            executor.submit(sys.exit, 3): "failed: worker-0 exited with code 3",
            executor.submit(sys.exit): "succeeded, but left no result",
            executor.submit(os._exit, 1): "failed: worker-0 exited with code 1",
            executor.submit(lambda: os.kill(os.getpid(), 9)): "killed by SIGKILL",
            late: "timeout|timed out",
            stopped: "terminated",
            deleted: "was deleted|terminated",
        }
        eventually(Path(stopped.job_id).exists)
        oarlock("stop", stopped.job_id)
        oarlock.client.delete(deleted.job_id)
    for future, verdict in expected.items():
        with pytest.raises(JobError, match=f"job {future.job_id} .*({verdict})"):
            future.result()
    assert stopped.exception().job.status == "terminated"


def test_only_the_last_attempt_counts(oarlock):
    def attempt(first, second):
        return (first if os.environ["OARLOCK_ATTEMPT"] == "1" else second)()

    def return_and_crash():
        __import__("atexit").register(os._exit, 1)
        return "stale"

    with Executor(max_restarts=1, restart_backoff=0) as executor:
        retried, stale_result, stale_error = executor.submit_all(
            attempt,
            [lambda: 1 / 0, return_and_crash, lambda: 1 / 0],
            [lambda: "fresh", sys.exit, lambda: os._exit(1)],
        )
    assert retried.result() == "fresh"
    assert "left no result" in str(stale_result.exception())
    assert type(stale_error.exception()) is JobError


def test_cancelling_and_max_workers_across_threads(oarlock):
    with Executor(max_workers=2) as executor:
        with cf.ThreadPoolExecutor(5) as threads:
            futures = [*threads.map(lambda _: executor.submit(held(), "go"), range(5))]
        futures.sort(key=lambda future: oarlock.client.status(future.job_id).point.index)
        eventually(lambda: sum(future.running() for future in futures) == 2)
        assert oarlock.client.sweeps()[0].counts == {"running": 2, "queued": 3}
        first, second, third, fourth, fifth = futures
        with pytest.raises(TimeoutError):
            next(executor.map(abs, [1, 2], timeout=0.01))
        oarlock.client.delete(fifth.job_id)
        assert isinstance(fifth.exception(), JobError)

        assert first.running()
        assert first.cancel()
        assert first.cancel()
        assert (first.cancelled(), first.running()) == (True, False)
        assert cf.wait(futures[:4], return_when=cf.FIRST_COMPLETED).done == {first}
        oarlock.until(first.job_id, "terminated")

        eventually(third.running)
        executor.shutdown(wait=False, cancel_futures=True)
        assert [future.cancelled() for future in (second, third, fourth)] == [False, False, True]
        Path("go").touch()
        assert [future.result() for future in cf.as_completed([second, third])] == ["go", "go"]
    assert oarlock.client.sweeps()[0].counts == {"succeeded": 2, "terminated": 4}


def test_calls_go_on_after_the_earlier_ones_were_deleted(oarlock):
    with Executor() as executor:
        first = executor.submit(abs, -1)
        assert first.result() == 1
        oarlock.client.delete(first.job_id)
        assert [*executor.map(abs, [-2, -3])] == [2, 3]


def test_keywords_are_checked_at_once(oarlock):
    for keywords, kind, message in [
        ({"gpus": 1}, TypeError, "no keyword 'gpus'; did you mean 'gpu'"),
        ({"max_workers": 1, "max_parallel": 1}, TypeError, "mean the same"),
        ({"max_workers": 0}, InputError, "max_parallel"),
        ({"memory": "lots"}, InputError, "memory"),
        ({"runtime": "absent"}, InputError, "absent"),
    ]:
        with pytest.raises(kind, match=message):
            Executor(**keywords)
    flags = {flag.name: None for flag in JobFlags("submit").params if flag.name != "grid"}
    Executor(**flags).shutdown()
    with Executor(queue="absent") as executor, pytest.raises(InputError, match="absent"):
        executor.submit(abs, 1)
    assert oarlock.client.list() == []


def test_a_gang_gives_the_result_of_rank_0_or_the_exception_that_ended_it(oarlock, monkeypatch):
    def step(failing):
        rank = int(os.environ["OARLOCK_INDEX"])
        if rank == failing:
            raise ExceptionGroup("shards", [LookupError(rank)])  # no verdict can quote one
        return rank

    monkeypatch.setenv("RANK", "1")
    with Executor(replicas=2) as executor:
        good, bad = executor.submit_all(step, [None, 1])
    assert good.result() == 0
    assert repr(bad.exception()) == "ExceptionGroup('shards', [LookupError(1)])"


SCRIPT = """
import os, shutil, sys
sys.path.append(os.path.abspath("../library"))
sys.path.insert(0, "src")
import beside, inside, package
from oarlock_experiments import Executor

def where(data):
    import package.late
    names = beside.name(), inside.name(), package.late.NAME
    return *names, len(data), os.path.exists("data.txt"), sys.prefix

with Executor(python=sys.argv[1], after="gate", **eval(sys.argv[2])) as executor:
    futures = executor.submit_all(where, [os.urandom(2 << 20), b""])
    failing, mapped = executor.submit(beside.fail), executor.map(abs, [-7])
    if not executor.in_place:  # as if they were on another machine
        shutil.rmtree("../scripts"), shutil.rmtree("../library"), shutil.rmtree("src")
    executor.client.resume("gate")
print(*futures[0].result(), futures[1].result()[3], type(failing.exception()) is beside.Own)
assert [*mapped] == [7]
"""


@pytest.mark.parametrize("how", ["in place", "server", "server without a snapshot"])
def test_a_scripts_modules_import_on_a_python_without_cloudpickle(
    oarlock, server, bare_python, how
):
    beside = "class Own(Exception): ...\ndef name(): return 'beside'\ndef fail(): raise Own()"
    oarlock.write("../scripts/beside.py", beside)
    oarlock.write("../library/package/__init__.py", "")
    oarlock.write("../library/package/late.py", "NAME = 'late'")
    oarlock.write("src/inside.py", "def name(): return 'inside'")
    oarlock.write("data.txt", "")
    env, keywords = dict(os.environ), {"snapshot": False} if "without" in how else {}
    if how != "in place":
        env |= server.start().env | {"OARLOCK_HOME": str(oarlock.folder.parent / "laptop")}
    client = oarlock.client if how == "in place" else server.client
    client.submit({"name": "gate", "suspend": True, "roles": {"worker": {"command": "true"}}})
    script = oarlock.write("../scripts/main.py", SCRIPT)
    printed = python(script, bare_python, repr(keywords), env=env).split()
    has_data, prefix = str(not keywords), str(bare_python.parents[1])
    assert printed == ["beside", "inside", "late", str(2 << 20), has_data, prefix, "0", "True"]


def test_futures_outlast_a_server_that_restarts(oarlock, server, monkeypatch, caplog):
    for name, value in {**server.start().env, "OARLOCK_RETRY_SECONDS": "0"}.items():
        monkeypatch.setenv(name, value)
    gate = str(oarlock.folder / "go")
    with Executor() as executor:
        future, unwanted = executor.submit_all(held(), [gate, "never"])
        eventually(future.running)
        server.stop()
        eventually(lambda: "their futures wait" in caplog.text)
        assert not unwanted.cancel()
        Path(gate).touch()
        server.start()
        assert unwanted.cancel()
    assert future.result() == gate


LEAVING = """
import os, sys, time
from oarlock_experiments import Executor

def wait(name):
    while not os.path.exists(name):
        time.sleep(0.02)

executor = Executor(1)
futures = executor.submit_all(wait, [sys.argv[1]] * 2)
futures[1].add_done_callback(lambda future: print("done", flush=True))
print(*[future.job_id for future in futures], flush=True)
if sys.argv[1] == "interrupted":
    with executor:
        print("waiting", flush=True)
"""


def test_a_program_that_exits_is_interrupted_or_is_killed(oarlock, temporary):
    def start(how):
        command = [sys.executable, "-c", LEAVING, how]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        jobs = process.stdout.readline().split()
        oarlock.until(jobs[0], "running")
        return process, jobs

    def verdicts(jobs):
        return {oarlock.client.wait(job, timeout=60).status for job in jobs}

    killed, orphans = start("killed")
    killed.kill()
    killed.communicate()

    process, jobs = start("interrupted")
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert verdicts(jobs) == {"terminated"}

    Path("killed").touch()
    assert verdicts(orphans) == {"succeeded"}
    assert len([*temporary.glob(".oarlock-call-*")]) == 1  # until the next program removes it

    process, jobs = start("exits")
    Path("exits").touch()
    assert (process.communicate()[0], process.returncode) == ("done\n", 0)


def test_importing_the_plugin_leaves_the_executor_unloaded():
    code = "import sys, oarlock_experiments; print(*sys.modules)"
    assert not {"cloudpickle", "oarlock_experiments._functions"} & {*python("-c", code).split()}


@pytest.mark.old_python
def test_another_python_version_is_named(oarlock):
    with Executor(python=python36()) as executor:
        error = executor.submit(lambda: 1).exception()
    ours = f"{sys.version_info.major}.{sys.version_info.minor}"
    assert f"the job has Python 3.6, but its function is from Python {ours}; choose" in str(error)
    assert str(error).endswith("image=...")


@pytest.mark.frameworks
@pytest.mark.parametrize("shape", [{"processes": 2}, {"nnodes": 2}], ids=str)
def test_a_torch_gang(oarlock, shape):
    def train(fault):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        if fault and dist.get_rank() == 1:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("bad batch\non two lines")
        dist.barrier()
        return dist.get_rank(), int(total)

    with Executor(1, **shape) as executor:
        good, raised, killed = executor.submit_all(train, [None, "raise", "kill"])
    assert good.result() == (0, 3)
    assert repr(raised.exception()) == repr(RuntimeError("bad batch\non two lines"))
    assert "rank 1" in str(raised.exception().__cause__)
    with pytest.raises(JobError, match="SIGKILL"):
        killed.result()
