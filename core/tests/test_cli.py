import os
import signal
import subprocess
from pathlib import Path

import pexpect
import pytest

from oarlock._cli.main import _MODULES, _built_in, cli
from scratch import BIN, eventually

STUBBORN = ["sh", "-c", "trap 'echo term' TERM; echo up; while :; do sleep 0.05; done"]


def terminal(*args):
    def reset_signals():  # the tests themselves may run under nohup, or in the background
        for number in (signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)

    env = {**os.environ, "TERM": "xterm"}
    env.pop("NO_COLOR", None)
    command = str(BIN / "oarlock")
    return pexpect.spawn(
        command, list(args), env=env, encoding="utf-8", timeout=60, preexec_fn=reset_signals
    )


def test_run_prints_both_streams_as_results_and_exits_with_the_verdict(oarlock):
    command = ("--", "sh", "-c", "echo out $OARLOCK_INDEX; echo err >&2")
    result = oarlock("run", "-n", 2, *command)
    assert sorted(result.stdout.splitlines()) == [
        f"[worker-{n}] {line}" for n in (0, 1) for line in ("err", f"out {n}")
    ]
    assert "succeeded" in result.stderr
    assert (
        "worker-0 exited with code 7" in oarlock("run", "--", "sh", "-c", "exit 7", status=1).stderr
    )


def test_run_shows_every_attempt(oarlock):
    job = "max_restarts = 3\nrestart_backoff = 0\nttl = 0\n[roles.w]\n"
    job += "command = 'echo try $OARLOCK_ATTEMPT; [ $OARLOCK_ATTEMPT = 3 ]'"
    result = oarlock("run", oarlock.write("job.toml", job))
    assert result.stdout == "try 1\ntry 2\ntry 3\n"
    assert result.stderr.count("restarting: w-0 exited with code 1") == 2
    assert oarlock.json("list") == []


def test_json_has_the_promised_keys(oarlock):
    job = oarlock.submit("--name", "<b>[red]x", "--", "sh", "-c", "echo hi; exit 3")
    oarlock("wait", "<b>[red]x", status=1)
    status = oarlock.json("status", job)
    expected = {"id": job, "name": "<b>[red]x", "status": "failed", "attempt": 1}
    assert expected.items() <= status.items()
    replica = {"role": "worker", "index": 0, "status": "failed", "exit_code": 3}
    assert replica.items() <= status["replicas"][0].items()
    assert oarlock.json("list") == [status]
    assert [e["type"] for e in oarlock.json("events", job)][:2] == ["queued", "pending"]
    assert [chunk["text"] for chunk in oarlock.json("logs", job)] == ["hi\n"]
    assert all(check["ok"] for check in oarlock.json("doctor"))


def test_dry_run_stores_nothing(oarlock):
    printed = oarlock("run", "-n", 2, "-e", "A=b c", "--dry-run", "--", "echo", "x y").stdout
    assert "worker-1: echo 'x y'\n  A='b c'\n" in printed
    assert oarlock.json("list") == []


def test_exit_statuses(oarlock):
    job = oarlock.submit("--", "sleep", 600)
    oarlock("wait", job, "--timeout", "0.1", status=124)
    assert "no job has the id or name 'nosuch'" in oarlock("stop", job, "nosuch", status=2).stderr
    assert "can never fit" in oarlock("run", "--cpu", 10**6, "--", "true", status=2).stderr
    assert "has no replica" in oarlock("logs", job, "--replica", "../x", status=2).stderr
    oarlock.until(job, "running")
    oarlock("stop", job)
    oarlock("wait", job, status=1)


def test_run_says_what_it_waits_for(oarlock):
    oarlock("queue", "create", "q", "--max", "cpu=1")
    holder = oarlock.submit("--queue", "q", "--cpu", 1, "--", "sleep", 600)
    run = oarlock.start("run", "--queue", "q", "--cpu", 1, "--", "true")
    line = next(line for line in run.stderr if "waiting" in line)
    assert "place 1 in queue q: needs cpu 1, and 0 of 1 is free" in line
    assert oarlock.json("queue", "list")[1]["used"] == {"cpu": 1}
    oarlock("suspend", holder)
    assert run.wait() == 0


def test_ctrl_c_stops_and_a_second_kills(oarlock):
    with terminal("run", "--name", "j", "--grace-period", "1h", "--", *STUBBORN) as run:
        run.expect("up\r\n")
        run.sendintr()
        run.expect("term\r\n")
        assert oarlock.client.status("j").status == "terminating"
        run.sendintr()
        run.expect(pexpect.EOF)
    assert run.exitstatus == 130
    assert oarlock.client.status("j").replicas[0].signal == "SIGKILL"


@pytest.mark.parametrize("how", ["hang up", "kill -9"])
def test_the_job_outlives_its_terminal(oarlock, how):
    with terminal("run", "--name", "j", "--", "sh", "-c", "echo up; exec sleep 600") as run:
        run.expect("up\r\n")
        if how == "kill -9":
            os.killpg(run.pid, signal.SIGKILL)
    assert oarlock.until("j", "running").attempt == 1
    oarlock("stop", "j")
    assert oarlock.client.status("j").replicas[0].signal == "SIGTERM"


def test_only_a_terminal_gets_colour_and_names_stay_text(oarlock):
    with terminal("run", "--name", "[red]j", "-n", "2", "--", "echo", "hi") as run:
        assert "\x1b[33m[worker-" in run.read()
    with terminal("list") as listing:
        shown = listing.read()
    assert ("\x1b[" in shown, "[red]j" in shown) == (True, True)
    assert "\x1b" not in oarlock("list").stdout + oarlock("logs", "[red]j").stdout


def test_a_closed_pipe_is_no_crash(oarlock):
    job = oarlock.submit("--", "seq", 500_000)
    oarlock("wait", job)
    result = subprocess.run(f"oarlock logs {job} | head -n 1", shell=True, capture_output=True)
    assert (result.stdout, result.stderr) == (b"1\n", b"")


def test_delete_asks_before_removing_output(oarlock):
    def trained():
        info = oarlock.client.run({"roles": {"w": {"command": "touch $OARLOCK_OUTPUT_DIR/model"}}})
        return info.id, Path(info.output_dir, "model")

    job, model = trained()
    assert str(model.parent) in oarlock("status", job).stdout
    for answer in ("", "n\n"):
        assert "was not deleted" in oarlock("delete", job, input=answer, status=1).stderr
    assert str(model.parent) in oarlock("delete", job, "--keep-output").stderr
    assert (model.exists(), oarlock.json("list")) == (True, [])
    job, model = trained()
    oarlock("delete", job, input="y\n")
    assert not model.parent.parent.exists()


def test_delete_stops_a_live_job(oarlock):
    job = oarlock.submit("--", "sleep", 600)
    oarlock.until(job, "running")
    oarlock("delete", job)
    assert (oarlock.json("list"), list((oarlock.home / "jobs").iterdir())) == ([], [])
    eventually(lambda: not oarlock.processes())


@pytest.mark.parametrize("verb", ["stop", "delete", "suspend"])
def test_queued_jobs_do_not_start_while_all_are_being_ended(oarlock, verb):
    oarlock.configure("[runtimes.local]\ncapacity = { cpu = 1 }")
    role = {"command": "echo x >> started; exec sleep 600", "resources": {"cpu": 1}}
    jobs = [job.id for job in oarlock.client.submit_all([{"roles": {"w": role}}] * 3)]
    eventually((oarlock.folder / "started").exists)
    oarlock(verb, *jobs)
    assert (oarlock.folder / "started").read_text() == "x\n"


def test_list_shows_every_live_job_and_a_page_of_finished_ones(oarlock):
    job = {"roles": {"w": {"command": "true"}}}
    live = oarlock.client.submit({**job, "suspend": True}).id
    done = [oarlock.client.run(job).id for _ in range(3)]
    assert [job["id"] for job in oarlock.json("list", "--limit", 2)] == [done[2], done[1], live]
    assert len(oarlock.json("list", "--limit", 2, "--all")) == 4


def test_lifecycle_and_queue_commands(oarlock):
    oarlock("queue", "create", "q", "--max", "cpu=1,memory=1Gi", "--min", "cpu=1", "--preemption")
    oarlock("queue", "update", "q", "--max", "memory=")
    assert (
        "max.gpu: 'x' is not" in oarlock("queue", "update", "q", "--max", "gpu=x", status=2).stderr
    )
    text = "suspend = true\n[roles.w]\ncommand = 'sleep 600'\nmin_replicas = 1\nmax_replicas = 3"
    job = oarlock.submit(oarlock.write("job.toml", text))
    oarlock("update", job, "--queue", "q", "--priority", "-5", "--label", "a=b")
    oarlock("resume", job)
    oarlock.until(job, "running")
    oarlock("scale", job, 3)
    info = oarlock.until(job, "running", attempt=2)
    assert (info.queue, info.priority, info.labels, len(info.replicas)) == ("q", -5, {"a": "b"}, 3)
    assert "closing" in oarlock("queue", "close", "q").stderr
    oarlock("queue", "delete", "q", status=1)
    assert oarlock.json("queue", "list")[1]["max"] == {"cpu": 1}
    oarlock("stop", job)
    oarlock("queue", "delete", "q")


def test_every_command_has_help_with_examples():
    built_in = {name: _built_in(name) for name in _MODULES}
    commands = [cli, *built_in.values(), *built_in["queue"].commands.values()]
    assert [c.name for c in commands if not (c.help and "Examples:" in (c.epilog or ""))] == []


def test_bash_completes_commands_and_jobs(oarlock):
    oarlock.client.submit({"name": "mnist", "suspend": True, "roles": {"w": {"command": "x"}}})
    script = """eval "$(oarlock completion bash)"
        complete_() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=()
                      _oarlock_completion oarlock; echo "${COMPREPLY[@]}"; }
        complete_ oarlock stat; complete_ oarlock logs mn"""
    command, jobs = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert (command, jobs.split()[1]) == ("status", "mnist")
