"""One replica's life: wait for its peers' ports, start it, copy its output, stop it, record it."""

import fcntl
import os
import select
import sys
import time

from . import processes, temporary
from .account import become
from .cgroups import Cgroup
from .files import (
    insist_on_record,
    open_fifo,
    send,
    take_claim,
    try_record,
    write_environment,
    write_files,
)
from .log import Log
from .settings import apply_limits, apply_settings
from .usage import Meter

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from typing import Any

    from .console import Console
    from .sharing import Sharing
    from .warning import WarningSignal
else:
    import _signal as signal  # `signal` imports enum, which takes longer than all the rest

# The controller normally ends a job at its timeout; this later limit is for when there is none.
_DEADLINE_MARGIN = 2.0
_ATTACH_SECONDS = 10.0
_NEVER = float("inf")
# Of the grace period, for which a replica has only the warning. TERM follows.
_WARNED_SHARE = 0.75
# A scheduler sends its warnings to every process of a job.
_HARMLESS = {signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2}


class Supervisor:
    """`held` are the replica's lock, and its control FIFOs. An older plan lacks some keys.

    Make it before this process becomes a subreaper.
    """

    def __init__(
        self, plan: "dict[str, Any]", replica: "dict[str, Any]", held: "list[int]"
    ) -> None:
        self._plan = plan
        self._replica = replica
        self._folder: str = replica["folder"]
        self._account: list[int] = plan.get("account", [])
        self._cgroup = Cgroup(replica["cgroup"][0]) if "cgroup" in replica else None
        self._sharing: Sharing | None = None
        if plan.get("shared_marker") and sys.platform == "linux":
            from . import sharing

            self._sharing = sharing.Sharing(
                plan["shared_marker"], self._folder, self._account, self._cgroup
            )
            replica["env"][sharing.VARIABLE] = self._sharing.address
        self._temp_dir = replica["env"][temporary.VARIABLE] = temporary.new_path()
        self._lock, *self._controls = held
        self._grace_period: float = replica.get("grace_period", plan["grace_period"])
        self._log = Log(self._folder, plan["log_max_size"])
        self._signals, wakeup = os.pipe()
        self._sources = [self._signals, *self._controls]
        self._console: Console | None = None
        self._attached = False
        self._output = -1
        self._pid = 0
        self._process: tuple[object, ...] = ()
        self._status: int | None = None
        self._exited_at = 0.0
        self._cause = "self"
        self._termination: processes.Termination | None = None
        self._kill_at: float | None = None
        self._deadline: float | None = None
        self._meter: Meter | None = None
        self._warning: WarningSignal | None = None
        self._warn_at = self._terminate_at = _NEVER
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, *_HARMLESS):
            signal.signal(number, lambda *_: None)

    def run(self) -> "tuple[int | None, str]":
        """The command's wait status, if it ran, and what ended it."""
        self._await_ports()
        if self._replica.get("stdin"):
            self._await_console()
        if self._kill_at is None:
            self._spawn()
            while self._reap() or self._status is None:
                self._check_memory()
                if self._status is not None and self._kill_at is None:
                    # Its children remain, but the verdict need not wait for them.
                    try_record(*self._exit_record(gone=False))
                    self.notify()
                    self._stop("self")
                self._terminate_when_due()
                self._wait(0.2 if self._kill_at else 1.0 if self._cgroup else 3600.0)
            self._check_memory()
        temporary.remove(self._temp_dir, self._account)
        self._restore()
        if self._sharing:
            self._sharing.close()
        if self._cgroup:
            self._cgroup.remove()
        if self._meter:
            adopted = (self._sharing.seconds, self._sharing.peak) if self._sharing else (0, 0)
            self._meter.record(self._folder, *adopted)
        if self._console:
            self._console.report_if_cut_short(attached=self._attached)
        insist_on_record(*self._exit_record(gone=True))
        return self._status, self._cause

    def close(self) -> None:
        own = (f"{self._folder}/{name}" for name in ("control", "environ"))
        for path in (*own, self._replica.get("control", "")):
            try:
                os.unlink(path)
            except OSError:
                pass
        for fd in (self._lock, *self._controls):
            os.close(fd)

    def notify(self) -> bool:
        return send(self._plan["events"], f"{self._plan['job']}\n".encode())

    # Starting

    def _await_ports(self) -> None:
        for name, host, port in self._replica["wait_for"]:
            try_record(f"{self._folder}/waiting", f"waiting for port {port} of {name}")
            self.notify()
            while self._kill_at is None and not _accepts(host, port):
                self._wait(0.05)

    def _await_console(self) -> None:
        """Not for ever, since `run` may have gone while the job waited."""
        from .console import Console

        self._console = Console(self._folder, terminal=self._replica["stdin"] == "terminal")
        until = time.monotonic() + self._plan.get("attach_seconds", _ATTACH_SECONDS)
        while self._kill_at is None and not self._attached and time.monotonic() < until:
            self._wait(0.1)

    def _spawn(self) -> None:
        console = self._console
        on_terminal = console is not None and console.device >= 0
        self._output, write_end = (
            (console.output, console.device) if console and on_terminal else os.pipe()
        )
        # Until the child has reset its handlers, they would swallow a TERM.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        self._pid = os.fork()
        if not self._pid:
            self._become_command(write_end)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        self._process = (self._pid, time.time(), processes.birth(self._pid))
        os.close(write_end)
        os.set_blocking(self._output, False)
        self._sources.append(self._output)
        if console and on_terminal and console.read_keys():
            self._sources.append(console.keys)
        if self._plan["time_left"] is not None:
            self._deadline = time.monotonic() + self._plan["time_left"] + _DEADLINE_MARGIN
            if self._plan.get("warn_signal"):
                self._warn_at = self._deadline - _DEADLINE_MARGIN - self._plan["warn_before"]
        self._meter = Meter(len(self._plan.get("replicas", "1")))

    def _become_command(self, output: int) -> None:
        command, step, code = self._replica["command"], "record its start", 126
        try:
            os.dup2(output, 1)
            os.dup2(output, 2)
            signal.set_wakeup_fd(-1)
            for name in ("SIGPIPE", "SIGXFSZ", "SIGQUIT", "SIGTERM", "SIGINT", "SIGHUP"):
                signal.signal(getattr(signal, name), signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
            os.setsid()
            if self._console:
                self._console.adopt()
            pid, env = os.getpid(), {**self._plan["env"], **self._replica["env"]}
            write_environment(self._folder, env)
            insist_on_record(f"{self._folder}/process", pid, time.time(), processes.birth(pid))
            self.notify()
            if self._cgroup:
                step = "limit its memory"
                self._cgroup.create(self._replica["cgroup"][1], self._folder)
                self._cgroup.add(pid)
            if self._plan["settings"]:
                apply_settings(*self._plan["settings"])
            apply_limits(self._plan.get("limits", {}))
            step = "change to its account"
            become(self._account)
            if self._replica.get("files"):
                step, own = "write its files", self._replica.get("own_folder", self._folder)
                write_files(f"{own}/files", self._replica["files"])
            step = f"enter the working directory {self._plan['cwd']}"
            os.chdir(self._plan["cwd"])
            step, code = f"run {command[0]}", 127
            os.execvpe(command[0], command, env)
        except (OSError, ValueError) as error:
            why = getattr(error, "strerror", error)
            os.write(2, os.fsencode(f"oarlock: cannot {step}: {why}\n"))
        finally:
            os._exit(code)

    # Running

    def _wait(self, timeout: float) -> None:
        now, console = time.monotonic(), self._console
        if self._kill_at is not None:
            if now >= self._kill_at and self._pid:
                processes.signal_tree(self._pid, signal.SIGKILL)
            timeout = min(timeout, max(0.02, self._kill_at - now))
        elif self._deadline is not None:
            if now >= self._deadline:
                self._stop("deadline")
            timeout = min(timeout, max(0.0, self._deadline - now))
        if now >= self._warn_at:
            self._warn()
        if self._meter and now >= self._meter.due:
            self._meter.sample()
        due = min(self._warn_at, self._meter.due if self._meter else _NEVER)
        timeout = min(timeout, max(0.0, due - now))
        typing = [console.output] if console and console.typed else []
        shared = self._sharing.sources() if self._sharing else []
        ready, writable, _ = select.select(self._sources + shared, typing, [], timeout)
        if self._sharing:
            self._sharing.serve(ready)
        if self._output in ready:
            self._copy_output()
        if console and writable:
            console.type_keys()
        if console and console.device >= 0 and console.keys in ready and not console.read_keys():
            self._sources.remove(console.keys)
        signals = set(os.read(self._signals, 512)) if self._signals in ready else set()
        if signals - _HARMLESS:
            self._stop("lost")
        if signal.SIGQUIT in signals:
            self._kill_at = time.monotonic()
        for control in set(self._controls).intersection(ready):
            self._obey(os.read(control, 512))

    def _obey(self, requests: bytes) -> None:
        if b"R" in requests:
            self._restore()
        if self._console and (b"A" in requests or b"W" in requests):
            self._attached = True
            self._console.resize()
        if b"N" in requests and self._pid:
            self._warn()
        if b"P" in requests:
            self._stop("stopped", warn=True)
        if b"T" in requests or b"K" in requests:
            self._stop("stopped")
        if b"K" in requests:
            self._kill_at = time.monotonic()

    def _copy_output(self) -> bool:
        try:
            data = os.read(self._output, 1 << 20)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal ends
            data = b""
        if not data:
            self._sources.remove(self._output)
        self._log.write(data)
        return bool(data)

    def _restore(self) -> None:
        """Put back what someone has deleted of the replica's folder."""
        self._log.write(b"")
        folder = self._folder
        if os.fstat(self._lock).st_nlink and os.path.exists(f"{folder}/claim"):
            return
        try:
            for path in (folder, self._plan.get("output", folder)):
                os.makedirs(path, exist_ok=True)
            if not os.fstat(self._lock).st_nlink:
                os.close(self._lock)
                self._lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
            if self._process:
                try_record(f"{folder}/process", *self._process)
            control = open_fifo(f"{folder}/control")
            self._controls.append(control)
            self._sources.append(control)
            take_claim(folder)
        except OSError:
            pass  # it is still being deleted; the host will ask again

    # Ending

    def _check_memory(self) -> None:
        """A script may go on after its trainer was killed, and exit with 0. So all of it ends."""
        if self._cause == "self" and self._cgroup and self._cgroup.ran_out():
            self._cause = "memory"
            self._kill_at = self._terminate_at = time.monotonic()

    def _warn(self) -> bool:
        """Again every second, for a process that is still starting. True once one has had it."""
        if not self._plan.get("warn_signal"):
            return False
        from .warning import WarningSignal

        first, self._warn_at = not self._warning, time.monotonic() + 1
        self._warning = self._warning or WarningSignal(self._plan["warn_signal"])
        warned = self._warning.send(self._pid)
        if first and not warned:
            note = f"oarlock: no process handles the warn_signal {self._warning.name}\n"
            self._log.write(note.encode())
        return warned

    def _stop(self, cause: str, *, warn: bool = False) -> None:
        if self._kill_at is None:
            self._reap()  # an exit that came first is the replica's own
            if self._status is None:
                self._cause = cause
            self._terminate_at = time.monotonic()
            self._kill_at = self._terminate_at + self._grace_period
            if warn and self._pid and self._status is None:
                self._warning = None  # one of the timeout may be long past
                self._terminate_at += self._warn() * self._grace_period * _WARNED_SHARE
            self._terminate_when_due()

    def _terminate_when_due(self) -> None:
        ended = self._status is not None
        if self._pid and self._kill_at and (ended or time.monotonic() >= self._terminate_at):
            if not self._termination:
                left, self._warn_at = self._kill_at - time.monotonic(), _NEVER
                self._termination = processes.Termination(self._pid, left)
            self._termination.advance(command_ended=ended)

    def _reap(self) -> bool:
        """Collect the dead. True while any of the tree remains."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                # Only on Linux do orphans become our children.
                elsewhere = sys.platform != "linux" and bool(self._pid)
                in_group = elsewhere and processes.send_signal(-self._pid, 0)
                return in_group or bool(processes.adopted)
            if not pid:
                return True
            if pid == self._pid and self._status is None:
                self._status, self._exited_at = status, time.time()

    def _exit_record(self, *, gone: bool) -> "tuple[str, object, str, float, int]":
        """Its path and fields, once the log has the command's last words."""
        for _ in range(32):
            if self._output not in self._sources or not self._copy_output():
                break
        status = "-" if self._status is None else self._status
        when = self._exited_at or time.time()
        return f"{self._folder}/exit", status, self._cause, when, int(gone)


def _accepts(host: str, port: int) -> bool:
    import socket

    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True
