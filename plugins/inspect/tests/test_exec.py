"""`exec`, `attach` and `run -i`, in a home and through a server."""

import hashlib
import os
import random
import shutil
import subprocess
import sys

import pytest

from scratch import BIN, alive, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(params=["home", "server"])
def either(request, oarlock, server, monkeypatch):
    """The commands that follow go to the home itself, or to its server."""
    if request.param == "server":
        for name, value in server.start().env.items():
            monkeypatch.setenv(name, value)
    return request.param


def sleeping(oarlock, *flags):
    job = oarlock.submit(*flags, "--", "sleep", 600)
    oarlock.until(job, "running")
    return job


def test_a_command_has_its_replicas_folder_variables_and_gpus(oarlock, either):
    oarlock.configure("[runtimes.local]\ncapacity = { gpu = 2 }")
    oarlock.write("data.txt", "from the folder\n")
    job = sleeping(oarlock, "-n", 2, "--gpu", 1, "-e", "WORD=it's $x é")
    script = 'cat data.txt; echo "$WORD" $OARLOCK_INDEX $CUDA_VISIBLE_DEVICES "$0" $LEAK'
    script += "; echo problem >&2; exit 7"
    words = ("exec", job, "--replica", "worker-1", "--", "sh", "-c", script, "a  b")
    done = oarlock(*words, status=7, env={"LEAK": "leak"})
    assert (done.stdout, done.stderr) == ("from the folder\nit's $x é 1 1 a  b\n", "problem\n")
    assert oarlock("exec", job, input="echo $OARLOCK_INDEX").stdout == "0\n"
    assert "cannot run absent" in oarlock("exec", job, "--", "absent", status=127).stderr
    oarlock("exec", job, "--", "sh", "-c", "kill -9 $$", status=137)
    unknown = oarlock("exec", job, "--replica", "worker-2", "--", "true", status=None)
    assert unknown.returncode
    assert "it has worker-0, worker-1" in unknown.stderr

    data = random.Random(0).randbytes(6 << 20)
    copied = subprocess.run([BIN / "oarlock", "exec", job, "cat"], input=data, capture_output=True)
    assert hashlib.sha256(copied.stdout).digest() == hashlib.sha256(data).digest()

    oarlock("stop", job)
    assert "none of its replicas is running" in oarlock("exec", job, "true", status=1).stderr
    assert not [*oarlock.home.glob("jobs/*/attempt-*/*/environ")]


def test_nothing_that_it_starts_outlives_it_or_the_replica(oarlock, either):
    job = sleeping(oarlock)
    left = oarlock("exec", job, "--", "sh", "-c", "setsid nohup sleep 600 >/dev/null & echo $!")
    eventually(lambda: not alive(int(left.stdout)))
    stubborn = ("exec", job, "--", "sh", "-c", "trap '' HUP TERM; echo $$; exec sleep 600")

    hung_up = oarlock.start(*stubborn)
    pid = int(hung_up.stdout.readline())
    hung_up.terminate()
    eventually(lambda: not alive(pid))

    overtaken = oarlock.start(*stubborn)
    pid = int(overtaken.stdout.readline())
    oarlock("stop", job)
    assert "the replica has ended" in overtaken.communicate(timeout=60)[1]
    assert overtaken.returncode == 1
    eventually(lambda: not alive(pid))


@pytest.mark.parametrize("how", ["exec", "run -i"])
def test_a_shell_gets_a_terminal_with_its_size_and_keys(oarlock, either, terminal, how):
    words = f"exec {sleeping(oarlock, '-e', 'PS1=ready:')} --" if how == "exec" else ""
    words = words or "run -i -e PS1=ready:"
    child = terminal(f"stty -g; oarlock {words} sh -i; echo status $?; stty -g")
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
    child.expect_exact(f"status {3 if how == 'exec' else 1}")
    child.expect_exact(modes)


def test_piped_input_reaches_each_attempt_through_a_server(oarlock, server):
    text = "".join(f"{number}\n" for number in range(200_000))
    script = "wc -l; [ $OARLOCK_ATTEMPT = 2 ]"
    words = ("run", "-i", "--max-restarts", 1, "--", "sh", "-c", script)
    done = oarlock(*words, input=text, env=server.start().env)
    assert done.stdout.split() == ["200000"] * 2
    assert "warning" not in done.stderr


def test_input_that_a_restart_of_the_server_cuts_short_is_no_success(oarlock, server):
    env = {**os.environ, **server.start().env}
    with subprocess.Popen([BIN / "oarlock", "run", "-i", "cat"], stdin=-1, env=env) as run:
        os.write(run.stdin.fileno(), b"half\n")
        eventually(lambda: oarlock.client.list() and oarlock.log("cat"))
        server.stop()
        server.start()
        assert run.wait(100) == 1
    assert "only a part" in oarlock.client.status("cat").warnings[0]


def test_a_pause_in_input_that_does_not_block_is_not_its_end(oarlock):
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    words = [BIN / "oarlock", "exec", sleeping(oarlock), "cat"]
    with subprocess.Popen(words, stdin=reading, stdout=subprocess.PIPE) as command:
        os.close(reading)
        with open(writing, "wb", buffering=0) as pipe:
            for line in (b"one\n", b"two\n"):
                pipe.write(line)
                assert command.stdout.readline() == line


def test_one_rank_is_debugged_and_continued(oarlock, either):
    script = """\
        import os
        rate = 1
        if os.environ["OARLOCK_INDEX"] == "1":
            breakpoint()
            rate += 10
            breakpoint()
        print("rate", rate)
    """
    job = oarlock.submit("-n", 2, oarlock.write("train.py", script).name)
    eventually(lambda: f"at train.py:4; `oarlock attach {job}`" in oarlock.log(job))
    line = 4 if sys.version_info >= (3, 13) else 5  # an older pdb stops at the next line
    assert f"worker-1 waits in breakpoint() at train.py:{line}" in oarlock("stack", job).stdout
    assert "no process with the rank 5" in oarlock("attach", job, "--rank", 5, status=1).stderr

    left = oarlock("attach", job, input="!rate = 100\np rate * 3\n")
    assert "attached to worker-1" in left.stderr
    assert "(Pdb) 300" in left.stdout
    assert f"train.py({line + 1})" in oarlock("attach", job, input="next\ncontinue\n").stdout
    eventually(lambda: "at train.py:6" in oarlock.log(job))
    oarlock("attach", job, input="continue\n")
    oarlock("wait", job)
    assert "rate 110" in oarlock.log(job, replica="worker-1")


def waiting_in_breakpoint(oarlock, script):
    job = oarlock.submit("--stall-timeout", "1h", oarlock.write("train.py", script).name)
    eventually(lambda: "waiting in breakpoint()" in oarlock.log(job))
    return job


def test_an_answer_is_not_lost_when_the_rank_runs_on_before_it_is_read(oarlock, monkeypatch):
    slow_cat = oarlock.write(
        "bin/cat",
        f"""\
        #!/bin/sh
        # Only the one that reads the answers: it starts once the rank has run on.
        if [ "$(readlink /proc/$$/fd/2)" != /dev/null ] && [ -e hold ]; then
          until [ -e ran-on ]; do sleep 0.01; done
        fi
        exec {shutil.which("cat")} "$@"
        """,
    )
    slow_cat.chmod(0o755)
    monkeypatch.setenv("PATH", f"{slow_cat.parent}:{os.environ['PATH']}")
    script = """\
        open("hold", "w").close()
        breakpoint()
        open("ran-on", "w").close()
        __import__("time").sleep(600)
    """
    job = waiting_in_breakpoint(oarlock, script)
    assert "(Pdb) 42" in oarlock("attach", job, input="p 6 * 7\ncontinue\n").stdout


def test_piped_commands_are_answered_however_long_they_take(oarlock, either):
    script = """\
        import multiprocessing, time
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        breakpoint()
        time.sleep(600)
    """
    job = waiting_in_breakpoint(oarlock, script)
    assert "(Pdb) 42\n" in oarlock("attach", job, input="p time.sleep(2) or 6 * 7").stdout
    # The forked worker keeps the debugger's pipes open.
    last = oarlock("attach", job, input="!worker.start()\np 7 * 8\ncontinue\n")
    assert last.stdout.replace("(Pdb)", "").split() == ["56"]


def test_a_server_lets_in_only_owners_and_administrators_and_records_it(oarlock, server):
    server.start()
    tokens = {name: server.create_token(name, grants=["local"]) for name in ("ada", "bob")}
    ada, bob = (server.env | {"OARLOCK_TOKEN": token} for token in tokens.values())
    job = oarlock.submit("python", "-c", "import time; print(1); time.sleep(600)", env=ada)
    eventually(lambda: oarlock.log(job))
    for words in (("exec", job, "--", "touch", "x"), ("stack", job), ("attach", job)):
        assert "ada" in oarlock(*words, env=bob, status=1).stderr
    assert oarlock.json("top", job, env=bob)[0]["replicas"][0]["memory"]
    oarlock("exec", job, "--", "echo", "a b", env=ada)
    oarlock("stack", job, env=server.env)
    events = [(e.type, e.actor, e.message) for e in oarlock.client.events(job)][-2:]
    assert events == [
        ("exec", "ada", "in worker-0: echo 'a b'"),
        ("stack", "admin", "its stacks were read"),
    ]

    # Nor does owning one job open a session in another.
    session = {"session": "s" * 32}
    server.client_as(tokens["ada"]).call("exec-open", job=job, command=["cat"], **session)
    own = server.submit("sleep 600", token=tokens["bob"])
    reply = server.http_as(tokens["bob"]).post(
        "/api/v1/verbs/exec-write", json={"job": own, "number": 1, "data": "eAo=", **session}
    )
    assert reply.status_code == 404
