"""A replica's program: it keeps a Ray node running, and on the head it becomes the command.

There the node is left to a detached process, so that signals, input and the exit status are the
command's own, and Ray is still there while the command saves a checkpoint.
"""

import contextlib
import importlib.util
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import Any, NoReturn

HERE = os.path.dirname(os.path.abspath(__file__))
POLL_SECONDS = 0.1
CONNECT_SECONDS = 5
LOG_LINES = 20
MAX_TMPDIR_LENGTH = 60
RAY_LOGS = "ray/session_latest/logs"
NOISE = re.compile(r"\[state-dump\]|/\S+\(\S*\+0x")  # statistics, and the frames of a C++ stack


class Port:
    """Tells at once when a server has gone, by keeping a connection to it."""

    def __init__(self, host: str, port: "str | int") -> None:
        self._address = (host, int(port))
        self._link: socket.socket | None = None
        self.was_open = False

    def is_open(self) -> bool:
        if self._link:
            with contextlib.suppress(OSError):
                if not select.select([self._link], [], [], 0)[0] or self._link.recv(1 << 16):
                    return True
            self._link.close()  # servers also drop a connection that stays silent
            self._link = None
        with contextlib.suppress(OSError):
            self._link = socket.create_connection(self._address, CONNECT_SECONDS)
            self.was_open = True
        return self._link is not None


class Node:
    """Ray's processes in this replica."""

    def __init__(self, settings: "dict[str, Any]", folder: str) -> None:
        self.stopping = False
        self._settings, self._folder = settings, folder
        self._raylet = Port("127.0.0.1", os.environ["OARLOCK_PORT_RAYLET"])
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_stop)
        scripts = ["ray_start", "ray_watch"] if settings["is_head"] else ["ray_start"]
        self._processes = {script: self._spawn(script) for script in scripts}

    def failure(self) -> str:
        """Why the node no longer works, after printing Ray's last words. Empty while it does."""
        ended = [name for name, process in self._processes.items() if process.poll() is not None]
        if not ended and (self._raylet.is_open() or not self._raylet.was_open):
            return ""
        if ended == ["ray_watch"]:
            time.sleep(1)  # a driver fails with its raylet, and may be the quicker of the two
            if self._raylet.is_open():
                return self._cause(self._show("ray_watch.log"), "a driver lost the cluster")
        self._show(f"{RAY_LOGS}/raylet.out")
        checks = re.findall("Check failed: .*", "\n".join(self._show(f"{RAY_LOGS}/raylet.err")))
        lines = self._show("ray_start.log")
        if checks:
            return self._cause([], f"its raylet has died: {checks[-1]}")
        return self._cause(lines, "its raylet has died")

    def close(self) -> None:
        """Ray has nothing to save, and its orderly shutdown takes many seconds."""
        for process in self._processes.values():
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _note_stop(self, *_: object) -> None:
        self.stopping = True

    def _spawn(self, script: str) -> "subprocess.Popen[bytes]":
        env = dict(os.environ)
        if not self._settings["keep_threads"]:
            env.pop("OMP_NUM_THREADS", None)  # Ray then sets it for each task, by its CPUs
        if env.get("TMPDIR", "/tmp") == "/tmp" or len(env["TMPDIR"]) > MAX_TMPDIR_LENGTH:
            env["TMPDIR"] = self._folder  # the dashboard makes a socket there, and leaves it
        with open(f"{self._folder}/{script}.log", "wb") as log:
            return subprocess.Popen(
                [sys.executable, f"{HERE}/{script}.py"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )

    def _show(self, log: str) -> "list[str]":
        """Ray's logs go with the replica, so the end of this one is copied into its own."""
        path, text = f"{self._folder}/{log}", ""
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - (1 << 16)))
            text = re.sub(r"\x1b\[[0-9;]*m", "", file.read().decode("utf-8", "replace"))
        lines = [line.rstrip() for line in text.splitlines() if line.strip()]
        lines = [line for line in lines if not NOISE.match(line)]
        shown = [line for line in lines[-LOG_LINES:] if not line.startswith("oarlock: ray: ")]
        say("".join(f"{os.path.basename(log)}: {line}\n" for line in shown))
        return lines

    def _cause(self, lines: "list[str]", otherwise: str) -> str:
        text = "\n".join(lines).rpartition("Ray runtime started.")[2]  # it outlived earlier errors
        own = re.findall(r"^oarlock: ray: (.*)", text, re.MULTILINE)
        died = re.findall(r"(\w+) \[exit code=-?\d+\]", text)
        raised = re.findall(r"^[\w.]*(?:Error|Exception): .*", text, re.MULTILINE)
        if own:
            return str(own[-1])
        why = f"its {died[0]} has died" if died else raised[-1] if raised else otherwise
        if not (died or raised or self._raylet.was_open) and lines:
            why = lines[-1]
        return f"Ray failed on {self._settings['name']}: {why}"


def say(text: str) -> None:
    os.write(2, text.encode("utf-8", "replace"))


def fail(why: str) -> NoReturn:
    say(f"oarlock: ray: {why}\n")
    sys.exit(1)


def run_worker(settings: "dict[str, Any]", folder: str) -> NoReturn:
    host, _, port = os.environ["RAY_ADDRESS"].rpartition(":")
    node, head = Node(settings, folder), Port(host, port)
    try:
        while not node.stopping:
            head_is_up = head.is_open()
            why = node.failure()
            if why:
                fail(f"lost the head; {why}" if head.was_open and not head_is_up else why)
            time.sleep(POLL_SECONDS)
        # The command may need every node to save a checkpoint.
        deadline = time.monotonic() + settings["grace_period"]
        while time.monotonic() < deadline and head.is_open():
            time.sleep(POLL_SECONDS)
    finally:
        node.close()
    sys.exit(128 + signal.SIGTERM)


def run_head(settings: "dict[str, Any]", folder: str, command: "list[str]") -> NoReturn:
    own, (link, other_end) = os.getpid(), socket.socketpair()
    if not os.fork():
        os.setsid()
        if os.fork():
            os._exit(0)
        link.close()
        serve_command(settings, folder, own, other_end)
    other_end.close()
    os.wait()
    link.set_inheritable(True)
    with link.makefile("rb") as reader:
        message = reader.readline()
    if not message:
        sys.exit(1)  # the other process has said why
    place = json.loads(message)
    os.chdir(place["cwd"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**os.environ, **place["env"]})
    except OSError as error:
        say(f"oarlock: cannot run {command[0]}: {error.strerror}\n")
        sys.exit(127)


def serve_command(
    settings: "dict[str, Any]", folder: str, command: int, link: socket.socket
) -> NoReturn:
    """Tell the process `command` when to start, and keep the head's node while it lives.

    A shell ends on TERM before its programs do. They inherit the link, and so keep the node too.
    """
    node, started = Node(settings, folder), False
    try:
        while is_alive(command) or not select.select([link], [], [], 0)[0]:
            why = "" if node.stopping else node.failure()
            if why:
                say(f"oarlock: ray: {why}\n")
                if started and is_alive(command):  # it might hang, or exit with 0 on TERM
                    os.kill(command, signal.SIGKILL)
                break
            if not started and os.path.exists(f"{folder}/ready"):
                with open(f"{folder}/ready", "rb") as file:
                    link.sendall(file.read() + b"\n")
                started = True
            time.sleep(POLL_SECONDS)
    finally:
        node.close()
    sys.exit()


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def main() -> None:
    with open(f"{HERE}/settings.json", encoding="utf-8") as file:
        settings = json.load(file)
    if not importlib.util.find_spec("ray"):
        fail(f'Ray is not installed for {sys.executable}; pip install "ray[default]"')
    folder = os.environ.get("OARLOCK_TEMP_DIR", "")
    if folder:
        os.mkdir(folder, 0o700)
    else:
        folder = tempfile.mkdtemp(prefix="oarlock-", dir="/tmp")  # short, for the sockets in it
    os.environ["RAY_TMPDIR"] = folder
    for name in settings["unset"]:
        os.environ.pop(name, None)
    if settings["is_head"]:
        run_head(settings, folder, sys.argv[1:])
    run_worker(settings, folder)


if __name__ == "__main__":
    main()
