"""`ReplicaSupervisor.archive`, run as on a cluster: by Python 3.6, with no packages or locale."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from escapee import ESCAPEE
from oarlock import Endpoint, Job, JobSpec, LogFile, LogRequest, Pod, ReplicaSupervisor
from oarlock._contracts.python_startup import as_sitecustomize
from old_python import python36
from scratch import alive, eventually

pytestmark = pytest.mark.old_python

IDLE = "echo up; while :; do sleep 0.05; done"
TEXT = "naïve 訓練 🚣"


class Node:
    """A machine that has the archive, and runs one replica."""

    def __init__(self, root):
        self.root = self.cwd = root
        self.folder = root / "replica"
        self.archive = root / "supervisor.zip"
        self.archive.write_bytes(ReplicaSupervisor.archive())
        spec = JobSpec(roles={"w": {"command": "true"}}, grace_period=600)
        self.job = Job(id="job-1", spec=spec, attempt=1, sizes={"w": 2}, folder=root / "host")
        self.env = {"PATH": "/usr/bin:/bin"}
        self.log_max_size = 1 << 20
        self.started = []

    def plan(self, command, **fields):
        command = ("sh", "-c", command) if isinstance(command, str) else tuple(command)
        pod = Pod(role="w", index=0, command=command, **{"env": {}, **fields})
        runtime = SimpleNamespace(context=SimpleNamespace(log_max_size=self.log_max_size))
        folders = {"folder": str(self.folder), "cwd": str(self.cwd)}
        return ReplicaSupervisor(runtime).plan(self.job, pod, **folders)

    def write(self, *documents):
        paths = [self.root / f"{len(self.started)}-{n}.json" for n in range(len(documents))]
        for path, document in zip(paths, documents, strict=True):
            path.write_text(json.dumps(document, ensure_ascii=False), "utf-8")
        return paths

    def launch(self, *arguments, flags=("-S",)):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [python36(), *flags, self.archive, *arguments]
        self.started.append(subprocess.Popen(command, env=self.env, cwd="/", text=True, **pipes))
        return self.started[-1]

    def start(self, command, values=None, **fields):
        return self.launch(*self.write(self.plan(command, **fields), values or {}))

    def run(self, command, values=None, **fields):
        return status(self.start(command, values, **fields))

    def page(self):
        return LogFile(self.folder).read(LogRequest(replica="w-0", position="begin"))

    def log(self):
        return self.page().data.decode()

    def eventually(self, condition):
        """Fails at once if the supervisor has gone."""
        process = self.started[-1]
        eventually(lambda: condition() or process.poll() is not None)
        assert condition(), process.communicate()

    def until(self, text):
        self.eventually(lambda: text in self.log())

    def until_waiting(self, port):
        record = self.folder / "waiting"
        self.eventually(lambda: record.exists() and f"port {port} " in record.read_text())


def status(process):
    """The supervisor prints nothing of a replica that it could supervise."""
    process.wait(30)
    assert process.communicate() == ("", "")
    return process.returncode


def refusal(process):
    [line] = process.communicate(timeout=30)[1].splitlines()
    assert process.returncode == 125
    assert line.startswith("oarlock: cannot run the replica: ")
    return line


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    for process in node.started:
        if process.poll() is None:
            for member in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.kill()
            process.communicate()


@pytest.fixture
def closed_port():
    """Makes sockets that refuse connections until they `listen`."""
    with contextlib.ExitStack() as stack:

        def bind():
            server = stack.enter_context(socket.socket())
            server.bind(("127.0.0.1", 0))
            return server, server.getsockname()[1]

        yield bind


# The archive


def test_every_module_imports_with_the_standard_library_alone(node):
    with zipfile.ZipFile(node.archive) as archive:
        modules = [name[:-3].replace("/", ".") for name in archive.namelist() if "/" in name]
    assert "standalone.console" in modules  # which a replica in the foreground never imports
    code = f"import sys; sys.path.append(sys.argv[1]); import {', '.join(modules)}"
    subprocess.run([python36(), "-I", "-S", "-c", code, node.archive], check=True, timeout=60)


def test_the_archive_is_always_the_same_bytes(node, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 2e9)
    assert ReplicaSupervisor.archive() == node.archive.read_bytes()


def test_todays_python_runs_it_too(node):
    command = [sys.executable, "-I", "-S", node.archive, *node.write(node.plan("exit 3"), {})]
    assert subprocess.run(command, timeout=60).returncode == 3


# Exit statuses


@pytest.mark.parametrize(
    ("command", "expected"),
    [("true", 0), ("exit 3", 3), ("exit 255", 255), ("kill -9 $$", 137), ("kill -PIPE $$", 141)],
)
def test_the_status_is_the_commands_or_128_plus_its_signal(node, command, expected):
    assert node.run(command) == expected


def test_a_missing_program_is_127(node):
    assert node.run(["no-such-program"]) == 127
    assert node.log() == "oarlock: cannot run no-such-program: No such file or directory\n"


def test_a_missing_working_directory_is_126(node):
    node.cwd = node.root / "absent"
    assert node.run("true") == 126
    assert f"cannot enter the working directory {node.cwd}" in node.log()


def test_a_variable_that_no_program_can_take_is_explained(node):
    assert node.run(["true"], env={"A": "\0"}) == 127
    assert node.log() == "oarlock: cannot run true: embedded null byte\n"


def test_arguments_that_are_not_a_plan_and_its_values_are_125(node):
    plan = node.plan(f"echo {node.job.placeholder('w-1')}")
    assert "give two JSON files" in refusal(node.launch())
    assert "No such file" in refusal(node.launch("absent", "absent"))
    assert "is not JSON" in refusal(node.launch(os.devnull, os.devnull))
    assert "is not a plan" in refusal(node.launch(*node.write({"w-1": "node17"}, plan)))
    for values in ([], {"w-1": 17}):
        assert "a text for each" in refusal(node.launch(*node.write(plan, values)))
    assert "no command" in refusal(node.start([]))
    assert not node.folder.exists()


def test_a_fault_of_the_supervisors_is_not_taken_for_the_commands(node):
    (node.root / "ctypes.py").write_text("raise ImportError('built without libffi')")
    node.env["PYTHONPATH"] = str(node.root)
    assert "built without libffi" in refusal(node.start("true"))


# Stopping


@pytest.mark.parametrize(
    ("trap", "expected"), [("-", 143), ("'exit 0'", 125), ("'exit 7'", 7)], ids=str
)
def test_term_reaches_the_command_and_is_never_a_success(node, trap, expected):
    process = node.start(f"trap {trap} TERM; {IDLE}")
    node.until("up")
    process.terminate()
    assert status(process) == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopped_command_has_time_to_save(node, number):
    trap = "echo saving; until [ -e go ]; do sleep 0.02; done; echo saved; exit"
    process = node.start(f"trap '{trap}' TERM; {IDLE}")
    node.until("up")
    process.send_signal(number)
    node.until("saving")
    process.send_signal(number)  # a scheduler may repeat itself
    (node.cwd / "go").touch()
    assert status(process)
    assert node.log().endswith("saving\nsaved\n")


@pytest.mark.parametrize("whose", ["job", "pod"])
def test_kill_follows_after_the_grace_period(node, whose):
    if whose == "job":
        node.job = replace(node.job, spec=node.job.spec.model_copy(update={"grace_period": 0.3}))
    process = node.start(f"trap '' TERM; {IDLE}", grace_period=0.3 if whose == "pod" else None)
    node.until("up")
    asked = time.monotonic()
    process.terminate()
    assert status(process) == 137
    assert time.monotonic() - asked >= 0.3


def test_a_term_that_comes_as_the_command_starts_is_not_lost(node):
    """The child is held between its fork and its exec until the supervisor has signalled it."""
    (node.root / "sitecustomize.py").write_text(
        "import os, signal, time\n"
        "def fork(fork=os.fork, kill=os.kill):\n"
        "    sent, sending = os.pipe()\n"
        "    os.kill = lambda pid, n: (kill(pid, n), n == 15 and os.write(sending, b'x'))\n"
        "    pid = fork()\n"
        "    kill(os.getpid(), signal.SIGTERM) if pid else os.read(sent, 1)\n"
        "    return pid\n"
        "os.fork = fork\n"
    )
    node.env["PYTHONPATH"] = str(node.root)
    plan = node.plan(["sleep", "600"], grace_period=5)
    assert status(node.launch(*node.write(plan, {}), flags=())) == 143


def test_the_timeout_stops_it_gracefully(node):
    node.job = replace(node.job, time_left=0.1)
    assert node.run(f"trap 'echo saved; exit 0' TERM; {IDLE}") == 125
    assert node.log().endswith("saved\n")


@pytest.mark.parametrize("ending", ["exit", "term"])
def test_the_whole_tree_ends(node, ending):
    process = node.start([python36(), "-c", ESCAPEE], grace_period=0.2)
    node.until("\n")
    escapee = int(node.log())
    assert alive(escapee)
    (node.cwd / "go").touch() if ending == "exit" else process.terminate()
    assert status(process) == (0 if ending == "exit" else 143)
    assert not alive(escapee)


# Starting


def test_it_waits_for_every_port(node, closed_port):
    servers = [closed_port(), closed_port()]
    wait_for = [Endpoint("w-1", node.job.placeholder("w-1"), port) for _, port in servers]
    process = node.start("echo ran", {"w-1": "127.0.0.1"}, wait_for=wait_for)
    for server, port in servers:
        node.until_waiting(port)
        assert (process.poll(), node.log()) == (None, "")
        server.listen()
    assert (status(process), node.log()) == (0, "ran\n")


def test_a_replica_that_is_stopped_while_it_waits_never_runs(node, closed_port):
    _, port = closed_port()
    process = node.start("echo ran", wait_for=[Endpoint("w-1", "127.0.0.1", port)])
    node.until_waiting(port)
    process.terminate()
    assert (status(process), node.log()) == (125, "")


def test_a_replica_never_runs_twice(node):
    command = "echo up; until [ -e go ]; do sleep 0.02; done; cat replica/files/key"
    rivals = [node.start(command, files={"key": "kept"}) for _ in range(3)]
    eventually(lambda: sum(rival.poll() is None for rival in rivals) == 1)
    first, *others = sorted(rivals, key=lambda rival: rival.returncode is not None)
    (node.cwd / "go").touch()
    assert status(first) == 0
    assert all("started before" in refusal(other) for other in (*others, node.start(command)))
    assert node.log() == "up\nkept"


def test_it_inherits_variables_over_its_defaults_and_reads_no_input(node):
    node.env |= {"A": "shell", "B": "shell"}
    defaults = dict.fromkeys("ABC", "default")
    assert node.run('cat; echo $A $B $C "$PWD"', env={"A": "pod"}, default_env=defaults) == 0
    assert node.log() == f"pod shell default {node.cwd}\n"


# Placeholders and files


def test_placeholders_are_filled_everywhere(node):
    own, peer, secret, files = map(node.job.placeholder, ("w-0", "w-1", "secret", "files"))
    node.folder, node.cwd = node.root / own, node.root / peer
    plan = node.plan(
        f"echo {peer} $MASTER; printenv TOKEN; pwd; cat {files}/hosts",
        env={"TOKEN": secret},
        default_env={"MASTER": f"{own}:1"},
        files={"hosts": f"{own},{peer},{secret},other.w-0.invalid"},
    )
    node.folder = node.root / "node3"
    (node.root / "node17").mkdir()
    values = {"w-0": "node3", "w-1": "node17", "secret": r"s\1&"}
    assert status(node.launch(*node.write(plan, values))) == 0
    assert node.log().splitlines() == [
        "node17 node3:1",
        r"s\1&",
        f"{node.root}/node17",
        r"node3,node17,s\1&,other.w-0.invalid",
    ]


def test_a_missing_value_is_named_and_does_not_use_up_the_folder(node):
    env = {"TOKEN": node.job.placeholder("secret")}
    assert "placeholder 'secret'" in refusal(node.start("true", {"w-1": "node17"}, env=env))
    assert node.run("true", {"secret": "s"}, env=env) == 0


@pytest.mark.parametrize("ending", ["exit", "term"])
def test_files_are_private_and_leave_no_secret_behind(node, ending):
    script = "#!/bin/sh\necho up; until [ -e go ]; do sleep 0.02; done"
    files = {"run": script, "key": node.job.placeholder("secret")}
    command = [f"{node.job.placeholder('files')}/run"]
    process = node.start(command, {"secret": "hunter2"}, files=files)
    node.until("up")
    folder = node.folder / "files"
    modes = [(folder / name).stat().st_mode & 0o777 for name in (".", "run", "key")]
    assert (modes, (folder / "key").read_text()) == ([0o700, 0o700, 0o600], "hunter2")
    (node.cwd / "go").touch() if ending == "exit" else process.terminate()
    assert status(process) == (0 if ending == "exit" else 143)
    assert not folder.exists()
    assert not [path for path in node.folder.rglob("*") if b"hunter2" in path.read_bytes()]


# The log and the report


def test_the_log_has_both_streams_and_keeps_its_newest_part(node):
    node.log_max_size = 4000
    assert node.run("seq 5000; echo end >&2") == 0
    written = "".join(f"{line}\n" for line in (*range(1, 5001), "end")).encode()
    page = node.page()
    assert 3000 <= len(page.data) <= 4000
    assert (page.truncated, page.data) == (True, written[page.start :])


def test_start_up_code_reports_and_hides_nothing_of_the_users(node):
    (node.root / "site").mkdir()
    (node.root / "site/sitecustomize.py").write_text("MINE = 'mine'")
    node.env["PYTHONPATH"] = str(node.root / "site")
    startup = as_sitecustomize(f"report('two\\nlines {node.job.placeholder('w-1')}')")
    command = [python36(), "-c", "import sitecustomize; print(sitecustomize.MINE)"]
    assert node.run(command, {"w-1": "node17"}, sitecustomize=startup) == 0
    assert node.log() == "mine\n"
    assert (node.folder / "report").read_text() == "two lines node17\n"


def test_any_text_arrives_whole_without_a_locale(node):
    encoding = [python36(), "-c", "import sys; print(sys.getfilesystemencoding())"]
    assert subprocess.check_output(encoding, env=node.env, timeout=60) == b"ascii\n"
    node.folder, node.cwd = node.root / f"log {TEXT}", node.root / TEXT
    node.cwd.mkdir()
    node.env["SHELLS"] = TEXT
    script = f'echo {TEXT}; printenv POD DEFAULT SHELLS VALUE; basename "$PWD"; cat "$1"; "$2" -c 1'
    assert not node.run(
        ["sh", "-c", script, "sh", f"{node.job.placeholder('files')}/text", python36()],
        {"secret": TEXT},
        env={"POD": TEXT, "VALUE": node.job.placeholder("secret")},
        default_env={"DEFAULT": TEXT},
        files={"text": f"{TEXT}\n"},
        sitecustomize=as_sitecustomize(f"import os; report({TEXT!r}); report(os.environ['POD'])"),
    )
    assert node.log() == f"{TEXT}\n" * 7
    assert (node.folder / "report").read_text("utf-8") == f"{TEXT}\n" * 2


def test_an_error_can_name_any_text_without_a_locale(node):
    node.folder = node.root / TEXT
    assert node.run([TEXT]) == 127
    assert f"cannot run {TEXT}: " in node.log()
    assert str(node.folder) in refusal(node.start("true"))
