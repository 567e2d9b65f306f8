"""The stand-in for ssh, as it is shipped, between processes on loopback."""

import os
import random
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from oarlock_mpi import rsh
from old_python import python36
from scratch import alive, eventually

SECRET = "the-secret-of-this-attempt"


class Gang:
    """One serving replica, `node-0`, and the means to call it."""

    def __init__(self, folder, python):
        self.folder, self.python = folder, python
        # Held without listening, so that no other test is given the port.
        self._held = socket.socket()
        self._held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._held.bind(("127.0.0.1", 0))
        self.port = self._held.getsockname()[1]
        self.env = self.ship("files", SECRET)
        (folder / "own").mkdir()
        env = {**self.env, "OARLOCK_ROLE": "node", "OARLOCK_INDEX": "0", "MINE": "its own"}
        self.server = subprocess.Popen([folder / "files/rshd"], env=env, cwd=folder / "own")

    def ship(self, name, secret, port=None, server="node-0"):
        node = SimpleNamespace(name=server, host="127.0.0.1", ports={"rsh": port or self.port})
        (self.folder / name).mkdir()
        for file, text in rsh.files(SimpleNamespace(secret=secret), [node]).items():
            (self.folder / name / file).write_text(text)
            (self.folder / name / file).chmod(0o700)
        files = {"OARLOCK_FILES_DIR": str(self.folder / name), "OARLOCK_RSH_PYTHON": self.python}
        return {"PATH": os.environ["PATH"], "LC_ALL": "C", **files}

    def start(self, *words, env=None):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([self.folder / "files/rsh", *words], env=env or self.env, **pipes)

    def call(self, *words, input=b"", env=None):
        process = self.start(*words, env=env)
        out, err = process.communicate(input, timeout=120)
        return process.returncode, out, err

    def close(self):
        self.server.terminate()
        self.server.wait(60)
        self._held.close()


@pytest.fixture(params=["current", pytest.param("3.6", marks=pytest.mark.old_python)])
def gang(request, tmp_path):
    gang = Gang(tmp_path, sys.executable if request.param == "current" else python36())
    yield gang
    gang.close()


def test_it_behaves_as_ssh_in_the_replicas_own_environment_and_folder(gang):
    data = random.Random(0).randbytes(3 << 20)
    text = 'cat; echo "$MINE" 訓練 ${PWD##*/} >&2; exit 7'
    result = gang.call("-x", "-o", "A=b", "me@node-0", "-p", "22", text, input=data)
    assert result == (7, data, "its own 訓練 own\n".encode())
    assert gang.call("node-0", "kill -9 $$")[0] == 137
    assert gang.call("node-9", "true") == (
        255,
        b"",
        b"oarlock: this job has no host named node-9\n",
    )
    listening = [c for c in psutil.Process(gang.server.pid).net_connections() if not c.raddr]
    assert [c.laddr.ip for c in listening] == ["127.0.0.1"]


def test_a_caller_without_this_attempts_secret_starts_nothing(gang):
    assert gang.call("node-0", "true")[0] == 0
    for name, secret in [("none", ""), ("other", "the-secret-of-another-attempt")]:
        code, _, said = gang.call("node-0", "touch started", env=gang.ship(name, secret))
        assert (code, b"node-0 did not accept this attempt's secret" in said) == (255, True)
    meant_for_another = gang.ship("moved", SECRET, server="node-1")
    assert gang.call("node-1", "touch started", env=meant_for_another)[0] == 255
    with socket.create_connection(("127.0.0.1", gang.port), 60) as plain:
        plain.sendall(b'{"argv": ["touch", "started"]}'.ljust(64))
        assert len(plain.makefile("rb").read()) == 32  # only the challenge
    assert gang.call("node-0", "ls") == (0, b"", b"")


def test_the_secret_is_not_sent_and_nothing_is_told_to_a_server_without_it(gang):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        mock.settimeout(60)
        env = gang.ship("mock", SECRET, port=mock.getsockname()[1])
        caller = gang.start("node-0", "echo private", env=env)
        with mock.accept()[0] as connection:
            connection.sendall(bytes(64))
            heard = connection.makefile("rb").read()
    caller.communicate(timeout=60)
    assert (caller.returncode, len(heard), SECRET.encode() in heard) == (255, 64, False)


def test_signals_are_passed_on_and_a_lost_caller_takes_its_tree_along(gang):
    with gang.start("node-0", "trap 'exit 9' TERM; echo up; while :; do sleep 0.1; done") as caller:
        assert caller.stdout.readline() == b"up\n"
        caller.terminate()
        assert caller.wait(60) == 9
    with gang.start("node-0", "setsid sleep 600 & a=$!; (sleep 600 & echo $a $!); wait") as caller:
        pids = [int(word) for word in caller.stdout.readline().split()]
        assert [alive(pid) for pid in pids] == [True, True]
        caller.send_signal(signal.SIGKILL)
    eventually(lambda: not any(map(alive, pids)))


def test_shipped_code_runs_many_commands_at_once_and_ends_the_server(gang):
    code = """
import oarlock_rsh as rsh
meet = 'touch $N; until [ $(ls | wc -l) = 8 ]; do sleep 0.05; done; echo $N ${MINE-gone}; exit $N'
tasks = [
    rsh.Command("node-0", ["sh", "-c", meet], env={"N": str(n), "MINE": None}, cwd="../meet")
    for n in range(8)
]
assert [task.wait() for task in tasks] == list(range(8))
assert rsh.Command("node-0", ["no-such-program"]).wait() == 127
rsh.ask("node-0", "exit", code=5)
"""
    (gang.folder / "meet").mkdir()
    run = {"cwd": gang.folder / "files", "env": gang.env, "text": True, "timeout": 120}
    result = subprocess.run([gang.python, "-c", code], capture_output=True, **run)
    assert result.stderr.startswith("oarlock: cannot run no-such-program on node-0")
    assert sorted(result.stdout.splitlines()) == [f"{n} gone" for n in range(8)]
    assert gang.server.wait(60) == 5
