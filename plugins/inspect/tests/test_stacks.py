"""`stack`, and the verdict on a stall."""

import os
import shutil
import subprocess
import sys
import time

import pytest

import hanging_ranks
from oarlock_inspect import _scripts, _stacks, _startup
from old_python import python36
from scratch import eventually

pytestmark = pytest.mark.slow

GANG = """\
    import os, sys, time
    from hanging_ranks import *

    def all_reduce():
        time.sleep(600)

    print("ready")
    if os.environ.get("RANK", os.environ["OARLOCK_INDEX"]) == "2":
        {}
    all_reduce()
"""


def gang(oarlock, statement, *flags, command=("python", "train.py")):
    shutil.copy(hanging_ranks.__file__, oarlock.folder)
    oarlock.write("train.py", GANG.format(statement))
    job = oarlock.submit(*flags, "--", *command)
    eventually(lambda: oarlock.log(job).count("ready") >= 4)
    return job


def test_the_odd_stack_comes_first_and_the_job_runs_on(oarlock):
    job = gang(oarlock, "hold_the_gil()", "-n", 4)
    verdict, odd, rest = oarlock("stack", job).stdout.split("\n\n")
    assert verdict.startswith("worker-2 is at hanging_ranks.py:")
    assert verdict.endswith(" in hold_the_gil; the other 3 wait in all_reduce")
    assert odd.startswith("worker-2 (pid ")
    assert f"{oarlock.folder}/train.py:9 in <module>" in odd
    assert [rest.count(f"worker-{n} ") for n in range(4)] == [1, 1, 0, 1]
    assert rest.endswith("train.py:5 in all_reduce\n")
    assert oarlock.client.status(job).status == "running"
    assert oarlock.log(job) == "ready\n" * 4
    oarlock("stop", job, "--force")
    assert "kept only when stall_timeout" in oarlock("stack", job, status=1).stderr


@pytest.mark.parametrize(
    ("statement", "flag", "expected"),
    [
        ("spin()", "-n", "worker-2 is at hanging_ranks.py:"),
        ("deadlock()", "--processes", "rank 2 of worker-0 is at hanging_ranks.py:"),
        ("sys.exit()", "-n", "worker-2 exited early; the other 3 wait in all_reduce"),
        ("sys.exit()", "--processes", "rank 2 of worker-0 exited early; the other 3 wait in"),
        ("be_stopped()", "-n", "worker-2 is stopped; the other 3 wait in all_reduce"),
        ("debug()", "-n", "worker-2 waits in breakpoint() at hanging_ranks.py:"),
        ("pass", "-n", "all 4 wait in all_reduce at train.py:5 in all_reduce; no rank stands out"),
    ],
)
def test_a_stall_names_the_rank_and_keeps_the_stacks(oarlock, statement, flag, expected):
    job = gang(oarlock, statement, flag, 4, "--stall-timeout", "3s")
    reason = oarlock.client.wait(job, 100).reason
    assert reason.startswith(f"stalled: no replica printed anything for 3s; {expected}")
    report = oarlock.json("stack", job)
    assert (report["kept"], report["attempt"]) == (True, 1)
    assert reason.endswith(report["verdict"])
    assert len(report["blamed"]) == (statement != "pass")


START_METHODS = ("fork", "forkserver")  # the defaults before Python 3.14, and since
WRAPPERS = {
    "subprocess": "import subprocess; subprocess.run(['python', 'train.py'])",
    "sidecar": "",
    **{
        method: f"""if True:
            import multiprocessing, os, runpy
            def rank(number):
                os.environ["RANK"] = str(number)
                runpy.run_path("train.py")
            if __name__ == "__main__":
                multiprocessing.set_start_method("{method}")
                ranks = [multiprocessing.Process(target=rank, args=[n]) for n in range(4)]
                for one in ranks: one.start()
                for one in ranks: one.join()
        """
        for method in START_METHODS
    },
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_pythons_around_and_beside_the_ranks_are_not_taken_for_them(oarlock, wrapper):
    oarlock.write("monitor.py", "import time; time.sleep(600)")
    oarlock.write("wrapper.py", WRAPPERS[wrapper])
    command = ("sh", "-c", "python monitor.py & python train.py")
    command = command if wrapper == "sidecar" else ("python", "wrapper.py")
    flags = ("-f", "pytorch", "-n", 1 if wrapper in START_METHODS else 4)
    report = oarlock.json("stack", gang(oarlock, "deadlock()", *flags, command=command))
    assert report["verdict"].endswith(" in deadlock; the other 3 wait in all_reduce")
    pid = report["groups"][0]["processes"][0]["pid"]
    assert report["blamed"] == [
        f"process {pid} of worker-0" if wrapper in START_METHODS else "worker-2"
    ]


def test_a_look_loses_no_exception_of_another_handler(oarlock):
    script = """\
        import signal, time
        raised = caught = 0
        def ring(*_):
            global raised
            raised += 1
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        print("ready")
        while True:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.015)
                time.sleep(0.5)
            except TimeoutError:
                caught += 1
            if raised != caught:
                print("lost")
    """
    job = oarlock.submit(oarlock.write("a.py", script).name)
    eventually(lambda: oarlock.log(job))
    oarlock("stack", job)
    assert "lost" not in oarlock.log(job)


def test_a_look_wakes_nothing_and_shows_threads_and_children(oarlock):
    script = """\
        import os, signal, threading
        def prefetch_é():
            threading.Event().wait()
        def load():
            print("ready")
            os.read(os.pipe()[0], 1)
        if not os.fork():
            load()
        threading.Thread(target=prefetch_é, daemon=True).start()
        print("ready")
        signal.pause()
        print("woken")
    """
    job = oarlock.submit("--", "sh", "-c", f"python {oarlock.write('é.py', script).name} | cat")
    eventually(lambda: oarlock.log(job).count("ready") == 2)
    shown = oarlock("stack", job, "--threads").stdout
    assert shown.startswith("worker-0 is at é.py:11\n")
    assert "é.py:3 in prefetch_é" in shown
    assert "é.py:6 in load" in shown.partition("a helper in worker-0")[2]
    assert "woken" not in oarlock.log(job)
    assert oarlock.client.status(job).status == "running"


def test_a_python_that_ignores_pythonpath_is_left_to_py_spy(oarlock):
    oarlock.write("a.py", "import time\nprint('ready', flush=True)\ntime.sleep(600)")
    spied, blind = (
        oarlock.submit("-e", f"PATH={path}", "--", sys.executable, "-I", "a.py")
        for path in (os.environ["PATH"], os.defpath)
    )
    eventually(lambda: oarlock.log(spied) and oarlock.log(blind))
    assert "worker-0 is at a.py:3" in oarlock("stack", spied).stdout
    assert "runs without Oarlock's PYTHONPATH" in oarlock("stack", blind).stdout
    assert oarlock.client.status(blind).status == "running"


def test_a_silence_is_pointed_out_until_it_ends(oarlock):
    oarlock.configure('[options.inspect]\nmin_silence = "1s"')
    script = "echo start; until [ -e go ]; do sleep 0.1; done; while sleep 0.1; do echo; done"
    job = oarlock.submit("--", "sh", "-c", script)
    advice = f"silent for over 1s; `oarlock stack {job}`"
    eventually(lambda: advice in oarlock.client.status(job).reason)
    assert advice in oarlock("status", job).stdout
    oarlock.write("go", "")
    eventually(lambda: not oarlock.client.status(job).reason)
    assert oarlock.client.status(job).status == "running"


@pytest.mark.old_python
def test_stacks_are_read_from_the_oldest_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys as _sys\n{_startup._STACKS}")
    code = "import time\ndef rest(): print(flush=True); time.sleep(600)\nrest()"
    env = {"PYTHONPATH": str(tmp_path), "RANK": "7"}
    with subprocess.Popen([python36(), "-c", code], env=env, stdout=subprocess.PIPE) as python:
        try:
            python.stdout.readline()
            script = f"OARLOCK_PIDS={python.pid} deep=yes\n{_scripts.STACKS}"
            (process,) = _stacks.parse("worker-0", subprocess.getoutput(script))
            assert python.poll() is None
        finally:
            python.kill()
    assert (process.rank, process.stack[0]) == (7, ("<string>", 2, "rest"))


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("kind", "launcher", "expected"),
    [
        ("load_a_batch", "torchrun", "in load_a_batch; the other waits in all_reduce"),
        ("straggle", "python", "the ranks are still running; no rank stands out"),
    ],
)
def test_real_ranks_are_told_from_launchers_and_slow_from_stuck(oarlock, kind, launcher, expected):
    job = oarlock.submit("--processes", 2, "--", launcher, hanging_ranks.__file__, kind, 1)
    eventually(lambda: oarlock.log(job).count("met") == 2, 200)
    report = oarlock.json("stack", job)
    assert report["verdict"].endswith(expected)
    assert report["blamed"] == ["rank 1 of worker-0"] * (kind != "straggle")


def test_no_moment_of_a_pythons_life_is_a_bad_one_to_look(tmp_path):
    """Deep calls on two threads, forks, and native code that runs after Python has shut down."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys as _sys\n{_startup._STACKS}")
    code = """if True:
        import ctypes, os, select, threading
        def work(depth): return depth and work(depth - 1) + len(str(depth))
        def run():
            while not select.select([0], [], [], 0)[0]: [*map(work, [50] * 100)]
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.usleep, 300_000, None)
        os.waitpid(os.fork() or os._exit(0), 0)
        threading.Thread(target=run).start()
        print(flush=True)
        run()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {"PYTHONPATH": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) as python:
        python.stdout.readline()
        script = f"OARLOCK_PIDS={python.pid} deep=yes\n{_scripts.STACKS}"
        script = script.replace("in 1 2 3;", "in $(seq 100);").replace("pause 0.2", ":")
        (process,) = _stacks.parse("", subprocess.getoutput(script.replace("0.4", "0.05")))
        python.stdin.close()
        while python.poll() is None:
            python.send_signal(_startup.IN_PYTHON)
            time.sleep(0.05)
    assert python.returncode == 0
    assert len(process.samples) > 10
    assert {stack[-1].function for stack in process.samples} == {"<module>"}
