"""Replicas among a workstation's shells, limits, terminals and accidents."""

import json
import os
import shutil
import subprocess

import pexpect
import pytest

from savers import SAVED, SAVER, WRAPPERS
from scratch import BIN, alive, eventually

pytestmark = pytest.mark.slow

PRINT_ENV = "import json, os; print(json.dumps(dict(os.environ)))"


def submit(oarlock, command, replicas=1, **keys):
    role = {"command": command, "replicas": replicas}
    return oarlock.client.submit({"roles": {"worker": role}, "restart_backoff": 0, **keys}).id


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_rank_gets_term_once_and_its_helpers_only_after_it(oarlock, shell):
    keys = {"env": {"SAVER": SAVER}, "grace_period": "1h"}
    jobs = {how: submit(oarlock, [shell, "-c", text], **keys) for how, text in WRAPPERS.items()}
    eventually(lambda: all(map(oarlock.log, jobs.values())))
    oarlock("stop", "--all")
    assert {how: oarlock.log(job) for how, job in jobs.items()} == dict.fromkeys(jobs, SAVED)


def test_a_helper_that_detached_itself_outlasts_the_rank(oarlock):
    wait = "while [ -z $stop ]; do sleep 0.01 & wait; done; sleep 0.5"
    command = (
        f"p=$(sleep 600 >&2 & echo $!); trap stop=1 TERM; echo up; {wait}; kill -0 $p && echo ok"
    )
    job = submit(oarlock, command, grace_period="1h")
    eventually(lambda: oarlock.log(job))
    oarlock("stop", job)
    assert oarlock.log(job) == "up\nok\n"


def unprivileged(command):
    """Root could raise a hard limit, which would hide the fault."""
    drop = ["setpriv", "--bounding-set=-sys_resource,-sys_nice"] if os.geteuid() == 0 else []
    return subprocess.check_output([*drop, "bash", "-c", command], text=True, timeout=200)


def test_a_job_has_its_submitters_limits_soft_and_hard(oarlock):
    show = "oarlock run bash -c 'ulimit -Sn; ulimit -Hn; ulimit -Ss; nice'"
    nice = os.nice(0)
    sleeper = unprivileged("ulimit -n 200; nice -n 2 oarlock submit sleep 600").strip()
    oarlock.until(sleeper, "running")
    higher = unprivileged(f"ulimit -n 900; ulimit -Sn 500; ulimit -Ss 4000; {show}")
    assert higher.split() == ["500", "900", "4000", str(nice)]
    lower = unprivileged(f"ulimit -n 150; ulimit -Ss 5000; {show}")
    assert lower.split() == ["150", "150", "5000", str(nice)]
    info = oarlock.client.status(sleeper)
    assert (info.status, info.attempt) == ("running", 1)


def test_a_nicer_shell_does_not_take_the_controller_from_earlier_jobs(oarlock):
    oarlock.configure("[queues.default]\nmax = { jobs = 1 }")
    wait = "sh -c 'until [ -e go ]; do sleep 0.01; done'"
    unprivileged(f"ulimit -n 200; oarlock submit {wait}; oarlock submit nice")
    unprivileged("ulimit -n 900; nice -n 5 oarlock submit true")
    oarlock.write("go", "")
    oarlock("wait", "--all")
    assert oarlock.log("nice") == f"{os.nice(0)}\n"
    assert "the limit NOFILE is 200" in oarlock.log("true")


def test_a_job_that_a_replica_submits_has_none_of_its_identity(oarlock):
    child = oarlock.write("child.toml", f'[roles.child]\ncommand = ["python", "-c", "{PRINT_ENV}"]')
    shell = {"FROM_THE_SHELL": "1", "PYTHONPATH": "/own"}
    oarlock("submit", child, "--name", "plain", env=shell)
    command = f"[ $RANK = 0 ] || oarlock submit {child} --name nested"
    oarlock("run", "-f", "pytorch", "-n", 2, "sh", "-c", command, env=shell)
    oarlock("wait", "plain", "nested")
    plain, nested = (json.loads(oarlock.log(name)) for name in ("plain", "nested"))
    assert nested.keys() - plain.keys() <= {"OLDPWD", "SHLVL", "_"}
    assert {name: nested[name] for name in shell} == {name: plain[name] for name in shell}
    assert nested["PYTHONPATH"] == f"{nested['OARLOCK_STARTUP_DIR']}:/own"
    assert nested["OARLOCK_ROLE"] == "child"


def test_piped_input_reaches_the_first_replica_alone(oarlock):
    text = "line\n" * 100_000
    printed = oarlock("run", "-i", "-n", 2, "wc", "-l", input=text).stdout
    assert sorted(printed.splitlines()) == ["[worker-0] 100000", "[worker-1] 0"]
    assert oarlock("run", "-i", "true", input=text).stdout == ""


def test_each_attempt_gets_all_of_the_input(oarlock):
    command = ["sh", "-c", "wc -l; [ $OARLOCK_ATTEMPT = 2 ]"]
    result = oarlock("run", "-i", "--max-restarts", 1, *command, input="line\n" * 50_000)
    assert (result.stdout, "warning" in result.stderr) == ("50000\n50000\n", False)


def test_input_that_was_cut_short_is_not_a_plain_success(oarlock):
    with subprocess.Popen(["oarlock", "run", "-i", "cat"], stdin=subprocess.PIPE) as run:
        os.write(run.stdin.fileno(), b"half\n")
        eventually(lambda: oarlock.client.list() and oarlock.log("cat"))
        run.kill()
    [warning] = oarlock.client.wait("cat").warnings
    assert "only a part" in warning


def test_a_debugger_can_be_driven_through_a_pipe(oarlock):
    oarlock.write("t.py", "x = 41\nbreakpoint()\nprint('went on')")
    assert "(Pdb) 42\n(Pdb) went on" in oarlock("run", "-i", "t.py", input="p x + 1\nc\n").stdout


def test_verdicts_mention_the_flag_where_input_was_wanted(oarlock):
    for code in ("breakpoint(); print(1)", "input()"):
        assert "run -i" in oarlock("run", "python", "-c", code, status=1).stderr
    assert "run -i" in oarlock("run", "bash").stderr
    assert "run -i" not in oarlock("run", "-i", "bash", input="true\n").stderr


@pytest.fixture
def terminal(oarlock):
    """A real terminal, in which `sh` runs a command."""
    opened = []

    def start(command):
        env = {**os.environ, "TERM": "xterm", "PATH": f"{BIN}:{os.environ['PATH']}"}
        options = {"env": env, "dimensions": (31, 99), "encoding": "utf-8", "timeout": 60}
        opened.append(pexpect.spawn("sh", ["-c", command], **options))
        return opened[-1]

    yield start
    for child in opened:
        child.close(force=True)


def test_a_shell_gets_a_terminal_with_its_size_and_keys(oarlock, terminal):
    child = terminal("stty -g; oarlock run -it -e PS1=ready: bash --norc; echo status $?; stty -g")
    child.expect(r"(\w+:)+\w+")
    modes = child.after
    child.expect_exact("ready:")
    child.sendline("stty size; sh -c 'echo sleep$((1+1)); exec sleep 600'")
    child.expect_exact("31 99")
    child.expect_exact("sleep2")
    child.sendintr()
    child.expect_exact("ready:")
    child.setwinsize(20, 70)
    child.sendline("until [ \"$(stty size)\" = '20 70' ]; do sleep 0.01; done; exit 3")
    child.expect_exact("exited with code 3")
    child.expect_exact("status 1")
    child.expect_exact(modes)


def test_a_shell_does_not_outlive_its_closed_terminal(oarlock, terminal):
    child = terminal("exec oarlock run -i -e PS1=ready: bash --norc")
    child.expect_exact("ready:")
    child.close(force=True)
    assert oarlock.client.wait("bash", timeout=60).status == "succeeded"


TICKER = "echo $$; while [ ! -e go ]; do echo tick; sleep 0.02; done; echo end"


@pytest.mark.parametrize("what", ["", "attempt-1/worker-0/log.0", "attempt-1/worker-0/lock"])
def test_deleting_a_running_jobs_files_loses_neither_the_job_nor_its_log(oarlock, what):
    job = submit(oarlock, TICKER, stall_timeout="1h")
    pid = eventually(lambda: oarlock.log(job)).split()[0]
    path = oarlock.home / "jobs" / job / what
    subprocess.run(["rm", "-rf", path], check=False, capture_output=True)
    oarlock.client.update(job, labels={"look": "now"})
    eventually(lambda: path.exists() and oarlock.log(job))
    oarlock.write("go", "")
    info = oarlock.client.wait(job)
    assert (info.status, info.attempt) == ("succeeded", 1)
    assert oarlock.log(job).startswith(f"{pid}\ntick\n")
    assert oarlock.log(job).endswith("tick\nend\n")


@pytest.mark.parametrize("supervisor", ["alive", "killed"])
def test_a_job_whose_folder_was_deleted_never_runs_twice_and_can_be_stopped(oarlock, supervisor):
    job = submit(oarlock, "exec 9> held; flock -n 9 || touch twice; echo $$ $PPID; exec sleep 600")
    eventually(lambda: oarlock.log(job))
    pid, parent = map(int, oarlock.log(job).split())
    shutil.rmtree(oarlock.home / "jobs" / job)
    if supervisor == "killed":
        os.kill(parent, 9)
        oarlock.until(job, "running", attempt=2)
        eventually(lambda: oarlock.log(job))
    oarlock("stop", job)
    assert not alive(pid)
    assert not (oarlock.folder / "twice").exists()


def test_a_deleted_log_is_not_taken_for_silence(oarlock):
    job = submit(oarlock, "echo up; exec sleep 600")
    eventually(lambda: oarlock.log(job))
    host = oarlock.client._connection.host
    attempt, runtime = host.attempt(host.store.get(job)), host.plugins.runtime("local")
    before = runtime.last_output_at(attempt)
    (oarlock.home / "jobs" / job / "attempt-1/worker-0/log.0").unlink()
    assert runtime.last_output_at(attempt) >= before


STARTUP = """
import oarlock

class Toy(oarlock.ReplicatedJob):
    framework = "toy"
    def python_startup(self, replica):
        return f"report('started {replica.job.attempt}')"
    def attempt_warnings(self, job, replicas, reports):
        return [str(reports)]

oarlock_jobs = oarlock.hookimpl(lambda: [Toy])
"""


def test_a_frameworks_start_up_code_reports_and_hides_nothing_of_the_users(oarlock):
    env = oarlock.install("toy", STARTUP)
    oarlock.write("site/sitecustomize.py", "MINE = 1")
    code = "import os, sitecustomize as s; exit(int(os.environ['OARLOCK_ATTEMPT']) - 1 - s.MINE)"
    info = oarlock("run", "--json", "-f", "toy", "--max-restarts", 1, "python", "-c", code, env=env)
    assert json.loads(info.stdout)["warnings"] == ["{'worker-0': ['started 1', 'started 2']}"]


FRAMEWORK = """
import oarlock

class Toy(oarlock.ReplicatedJob):
    framework = "{name}"
    def environment(self, replica, peers):
        return {{"FROM": "{name}"}}

oarlock_jobs = oarlock.hookimpl(lambda: [Toy])
"""


def environment_with(oarlock, name):
    site = oarlock.install(name, FRAMEWORK.format(name=name))["PYTHONPATH"]
    return {"PYTHONPATH": str(shutil.move(site, f"{site}-{name}"))}


@pytest.mark.parametrize("second", ["has another plugin", "only starts the controller"])
def test_jobs_go_on_when_two_environments_share_a_home(oarlock, second):
    oarlock.configure("[queues.default]\nmax = { jobs = 1 }")
    red, blue = environment_with(oarlock, "red"), environment_with(oarlock, "blue")
    first = oarlock.submit("sh", "-c", "until [ -e go ]; do sleep 0.01; done", env=red)
    jobs = {"red": oarlock.submit("-f", "red", "printenv", "FROM", env=red)}
    oarlock.until(first, "running")
    if second == "has another plugin":
        jobs["blue"] = oarlock.submit("-f", "blue", "printenv", "FROM", env=blue)
    else:
        controller = oarlock.controller()
        os.kill(controller, 9)
        eventually(lambda: oarlock.client.list() and oarlock.controller() != controller)
    oarlock.write("go", "")
    oarlock("wait", "--all", "--timeout", 100)
    assert {name: oarlock.log(job) for name, job in jobs.items()} == {n: f"{n}\n" for n in jobs}


OBSERVER = """
import oarlock, os, time

@oarlock.hookimpl
def oarlock_job_event(event):
    while event.type == "delete-requested" and os.path.exists({jobs!r} + event.job):
        open({seen!r} + "-delete", "w").close()
        time.sleep(0.01)
    with open({seen!r}, "a") as seen:
        print(event.type, file=seen)
"""


def test_observers_hear_the_end_of_a_job_that_is_deleted(oarlock):
    seen = oarlock.folder / "seen"
    env = oarlock.install("ear", OBSERVER.format(jobs=f"{oarlock.home}/jobs/", seen=str(seen)))
    # `delete` stops the job first. It must end after TERM, and not between the two requests.
    ends = "until [ -e seen-delete ]; do sleep 0.05; done; exit"
    script = f"trap '{ends}' TERM; echo ready; while :; do sleep 0.05; done"
    job = oarlock.submit("--grace-period", 600, "--", "sh", "-c", script, env=env)
    eventually(lambda: "ready" in oarlock.log(job))
    oarlock("delete", job, env=env)
    assert [event for event in oarlock.client.events() if event.job] == []
    eventually(lambda: not oarlock.processes())
    assert seen.read_text().split()[-1] == "terminated"
    assert oarlock.client._connection.host.store.events.read(job=job) == []


def test_the_next_controller_tells_observers_of_a_deletion_that_none_saw(oarlock):
    seen = oarlock.folder / "seen"
    env = oarlock.install("ear", OBSERVER.format(jobs=f"{oarlock.home}/jobs/", seen=str(seen)))
    job = oarlock.submit("true", env=env)
    oarlock("wait", job, env=env)
    eventually(lambda: not oarlock.processes())
    oarlock("delete", job, env=env)
    oarlock("run", "true", env=env)
    eventually(lambda: not oarlock.processes())
    assert "succeeded delete-requested queued" in " ".join(seen.read_text().split())
    assert oarlock.client._connection.host.store.events.read(job=job) == []
