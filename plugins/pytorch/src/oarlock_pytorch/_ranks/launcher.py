"""Runs a command once for each of a replica's ranks, and stops them all when one fails.

Its arguments are the first rank's variables as NAME=VALUE, then --, then the command.
"""

import os
import select
import sys
import time

from oarlock_pytorch._ranks.output import Log, Stream
from oarlock_pytorch._ranks.protocol import (
    CHAINED,
    NO_OUTPUT,
    QUOTE,
    REPORT,
    SECONDARY_FAILURE,
    SOURCE_VARIABLE,
    is_torchrun_setting,
)
from oarlock_pytorch._ranks.tree import SIGKILL, SIGTERM, Tree, send

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # `signal` imports enum, which takes longer than all the rest

_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
_NEVER = float("inf")
_ORIGINAL_FAILURE_SECONDS = 3.0
_REPORT_SECONDS = 1.0
_MAX_BYTES_AFTER_REPORT = 1 << 14  # a verdict reads only the end of the log


class Rank:
    """`code` is negative for a signal. `stream` is None where the output is a terminal."""

    def __init__(self, number: int, pid: int, stream: "Stream | None") -> None:
        self.number = number
        self.pid = pid
        self.stream = stream
        self.code = 0
        self.ending: list[str] = []
        self.secondary = False

    def fail(self, status: int) -> None:
        import re

        self.code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        if self.stream:
            self.stream.copy()
            self.stream.flush()
            self.ending = self.stream.ending()
        first_exception = re.split("|".join(CHAINED), "\n".join(self.ending))[0]
        lost_a_peer = re.search(SECONDARY_FAILURE, first_exception)
        self.secondary = bool(lost_a_peer) and self.code != -SIGKILL

    def describe(self) -> str:
        how = "exited with code" if self.code > 0 else "was killed by signal"
        return f"{REPORT}{self.number} {how} {abs(self.code)}"


class Launcher:
    def __init__(self, grace_period: float) -> None:
        self._grace_period = grace_period
        self._log, self._tree, self._poll = Log(), Tree(), select.poll()
        self._streams: dict[int, Stream] = {}
        self._running: dict[int, Rank] = {}
        self._ended: list[int] = []
        self._failed: list[Rank] = []  # by themselves, before any was asked to stop
        self._stop_signal = 0
        self._stop_at = self._kill_at = self._report_at = self._reported_size = _NEVER
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        self._poll.register(self._signals, select.POLLIN)
        self._handled = [getattr(signal, name) for name in (*_STOP_SIGNALS, "SIGCHLD")]
        for number in self._handled:
            signal.signal(number, lambda *_: None)

    def start(self, command: "list[str]", env: "dict[str, str]") -> None:
        for name in filter(is_torchrun_setting, env if env["LOCAL_RANK"] == "0" else ()):
            self._log.say(f"oarlock: {name} is for torchrun; to use it, set it in the job's env")
        # A debugger or a progress bar must find the terminal itself.
        pipe = None if os.isatty(1) else os.pipe()
        # Until the rank has reset its handlers, they would swallow a signal.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._handled)
        pid = os.fork()
        if not pid:
            self._become(command, env, pipe[1] if pipe else None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._handled)
        stream = None
        if pipe:
            os.close(pipe[1])
            stream = self._streams[pipe[0]] = Stream(pipe[0], self._log)
            self._poll.register(pipe[0], select.POLLIN)
        self._running[pid] = Rank(int(env["RANK"]), pid, stream)

    def _become(self, command: "list[str]", env: "dict[str, str]", output: "int | None") -> None:
        try:
            os.setsid()  # or a signal to the replica's group would reach it twice
            self._tree.bind_rank()
            if output is not None:
                os.dup2(output, 1)
                os.dup2(output, 2)
            for number in (*self._handled, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._handled)
            os.execvpe(command[0], command, env)
        except OSError as error:
            os.write(2, os.fsencode(f"oarlock: cannot run {command[0]}: {error.strerror}\n"))
        finally:
            os._exit(127)

    def wait(self) -> int:
        """Returns the replica's exit code, once the ranks and all that they started have gone."""
        while self._reap():
            now = time.monotonic()
            if not self._running or now >= self._stop_at:
                self._begin_stop()
            if now >= self._report_at:
                self._report()
            if now >= self._kill_at:
                self._tree.kill([*self._running, *self._ended])
            elif self._kill_at < _NEVER and not (self._running and self._was_interrupted()):
                self._tree.terminate([*self._running], self._ended)
            self._serve(now + (0.1 if self._failed or self._kill_at < _NEVER else 3600))
        for stream in self._streams.values():
            stream.copy()
            stream.flush()
        if not self._failed:
            # Ranks that saved and left when they were asked to have not finished their work.
            return 128 + self._stop_signal if self._stop_signal else 0
        if not 0 <= self._log.size - self._reported_size <= _MAX_BYTES_AFTER_REPORT:
            self._report()
        code = self._original_failure().code
        code = code if code > 0 else 128 - code
        return 1 if code == 128 + SIGKILL else code  # that would say that the replica was killed

    def _was_interrupted(self) -> bool:
        return self._stop_signal not in (0, SIGTERM)

    def _begin_stop(self) -> None:
        now = time.monotonic()
        if self._kill_at == _NEVER:
            self._kill_at = now + self._grace_period
            # Other replicas are failing by now, and the verdict will not wait for slow ranks.
            self._report_at = now + _REPORT_SECONDS if self._failed else _NEVER

    def _serve(self, until: float) -> None:
        until = min([until, *(stream.due for stream in self._streams.values())])
        for pipe, _ in self._poll.poll(max(0.0, until - time.monotonic()) * 1000):
            if pipe == self._signals:
                for number in set(os.read(pipe, 512)) - {signal.SIGCHLD}:
                    self._obey(number)
            elif not self._streams[pipe].copy():
                self._poll.unregister(pipe)
                del self._streams[pipe]
        for stream in self._streams.values():
            if time.monotonic() >= stream.due:
                stream.flush()

    def _obey(self, number: int) -> None:
        self._reap()  # an exit that came first is the rank's own
        if self._running and self._stop_signal != SIGTERM:
            self._stop_signal = number
        self._begin_stop()
        if number != SIGTERM:  # as from a terminal, to each rank's whole group
            for pid in self._running:
                send(-pid, number)

    def _reap(self) -> bool:
        """Collect the dead. True while any of the tree remains."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                groups_remain = not self._tree.adopts and time.monotonic() < self._kill_at
                return groups_remain and any(send(-pid, 0) for pid in self._ended)
            if not pid:
                return True
            rank = self._running.pop(pid, None)
            if rank:
                self._ended.append(pid)
            if rank and status and self._kill_at == _NEVER:
                rank.fail(status)
                self._failed.append(rank)
                # The rank that broke the connection may not yet have printed why.
                wait = _ORIGINAL_FAILURE_SECONDS if rank.secondary else 0
                self._stop_at = min(self._stop_at, time.monotonic() + wait)

    def _original_failure(self) -> Rank:
        return min(self._failed, key=lambda rank: (rank.secondary, rank.code != -SIGKILL))

    def _report(self) -> None:
        """Names each rank that failed. The original failure comes last, with its own output."""
        cause = self._original_failure()
        others = [rank.describe() for rank in self._failed if rank is not cause]
        remark = "; its output ended with:" if cause.ending else NO_OUTPUT if cause.stream else ""
        self._log.say(*others, cause.describe() + remark, *(QUOTE + line for line in cause.ending))
        self._report_at, self._reported_size = _NEVER, self._log.size


def _error_folder() -> "str | None":
    """Where torch's `@record` writes a rank's exception."""
    name = f"torchelastic_{os.urandom(8).hex()}"
    folder = os.path.join(os.path.abspath(os.environ.get("TMPDIR") or "/tmp"), name)
    try:
        os.mkdir(folder, 0o700)
    except OSError:
        return None
    return folder


def _remove(folder: str) -> None:
    try:
        for name in os.listdir(folder):
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
    except OSError:
        pass


def main() -> None:
    end = sys.argv.index("--")
    env = {**os.environ, **dict(word.split("=", 1) for word in sys.argv[1:end])}
    env.pop(SOURCE_VARIABLE, None)
    env["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(_STOP_SIGNALS)
    count, first = int(env["LOCAL_WORLD_SIZE"]), int(env["RANK"])
    if count > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    launcher = Launcher(float(env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]))
    errors = _error_folder()
    for local in range(count):
        env["LOCAL_RANK"] = str(local)
        env["RANK"] = env["ROLE_RANK"] = str(first + local)
        if errors:
            env["TORCHELASTIC_ERROR_FILE"] = os.path.join(errors, f"error-{local}.json")
        launcher.start(sys.argv[end + 1 :], env)
    code = launcher.wait()
    if errors:
        _remove(errors)
    os._exit(code)
