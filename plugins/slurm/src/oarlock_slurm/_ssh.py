"""One shared ssh connection to the login node, made with the user's own configuration."""

import contextlib
import hashlib
import os
import re
import stat
import subprocess
import tempfile
import termios
import threading
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from oarlock import UnavailableError

_REFUSED = re.compile(r"(?i)permission denied|host key|authentication fail|no more auth")
# Sites lock out accounts whose logins fail again and again.
_AFTER_REFUSAL_SECONDS = 600
_LOGIN_SECONDS = 40
_KEEP_ALIVE = ("-oServerAliveInterval=10", "-oServerAliveCountMax=3")


class Ssh:
    def __init__(self, host: str, config: Path | None, home_id: str) -> None:
        self.host = host
        self._ssh = ("ssh", *(["-F", str(config)] if config else []))
        self._key = hashlib.sha256(repr((host, config, home_id)).encode()).hexdigest()[:20]
        self._refusal, self._refused_at = "", 0.0

    def command(self, remote: str) -> list[str]:
        """For a command on the shared connection. If that has gone, it fails without a login."""
        options = ("-oControlMaster=no", "-oProxyCommand=false", "-oRemoteCommand=none", "-T")
        return [*self._shared, *options, "--", self.host, remote]

    def connect(self, *, may_prompt: bool = False) -> None:
        """Log in, unless the shared connection is up."""
        if not self._run([*self._shared, "-O", "check", "--", self.host]):
            return
        waiting = self._refusal and time.monotonic() < self._refused_at + _AFTER_REFUSAL_SECONDS
        if may_prompt or not waiting:
            problem = self._log_in("10m", "-oBatchMode=yes")
            if problem and may_prompt and _REFUSED.search(problem) and _can_prompt():
                problem = self._log_in("12h", prompt=True)  # it cost the user something
            self._refusal = problem if _REFUSED.search(problem) else ""
            self._refused_at = time.monotonic()
            if not problem:
                return
            if not self._refusal:
                raise UnavailableError(f"cannot reach {self.host}: {problem}")
        renew = "run `oarlock doctor` in a terminal to log in again"
        raise UnavailableError(f"not logged in to {self.host} ({self._refusal}); {renew}")

    def _log_in(self, persist: str, *options: str, prompt: bool = False) -> str:
        options += ("-oControlMaster=auto", f"-oControlPersist={persist}", "-oConnectTimeout=15")
        options += ("-oRemoteCommand=none", "-oClearAllForwardings=yes", "-T", *_KEEP_ALIVE)
        words = [*self._shared, *options, "--", self.host, "true"]
        if not prompt:
            return self._run(words)
        # A jump host's ssh stays in this process group, and must outlive a later Ctrl-C.
        with _terminal_restored():
            return self._run(["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh", *words], prompt=True)

    def _run(self, words: Sequence[str], *, prompt: bool = False) -> str:
        """What went wrong, if anything."""
        env = os.environ | ({} if prompt else {"SSH_ASKPASS_REQUIRE": "never"})
        # Not a pipe, which the connection would hold open once it is in the background.
        with tempfile.TemporaryFile() as errors:
            try:
                code = subprocess.call(
                    words,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    env=env,
                    start_new_session=not prompt,  # so a jump host has no terminal to ask on
                    timeout=None if prompt else _LOGIN_SECONDS,
                )
            except subprocess.TimeoutExpired:
                return f"no answer in {_LOGIN_SECONDS} seconds"
            except FileNotFoundError:
                raise UnavailableError("ssh is not installed, or not on the PATH") from None
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines()
        cause = [line for line in lines if _REFUSED.search(line)][-1:] or lines[-2:]
        return (code and (" ".join(cause) or f"ssh exited with code {code}")) or ""

    @cached_property
    def _shared(self) -> tuple[str, ...]:
        """A connection that the user's configuration shares is used, so one login serves both."""
        try:
            words = [*self._ssh, "-G", "--", self.host]
            settings = subprocess.run(words, capture_output=True, timeout=30, check=False).stdout
        except (OSError, subprocess.TimeoutExpired):
            settings = b""  # logging in will say why
        if re.search(rb"(?m)^controlpath (?!none$)", settings):
            return self._ssh
        return (*self._ssh, f"-oControlPath={_socket_folder() / self._key}")


def _socket_folder() -> Path:
    """The same for every process of this user, short enough for a socket, and on this machine."""
    folder = Path(f"/tmp/oarlock-ssh-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if (status.st_uid, status.st_mode) != (os.getuid(), stat.S_IFDIR | 0o700):
        raise UnavailableError(f"{folder} is not private to you; remove it, or set a ControlPath")
    return folder


@contextlib.contextmanager
def _terminal_restored() -> Iterator[None]:
    """An ssh that is killed at its prompt leaves the echo off."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            terminal = stack.enter_context(open("/dev/tty", "rb", buffering=0))
            stack.callback(
                termios.tcsetattr, terminal, termios.TCSANOW, termios.tcgetattr(terminal)
            )
        yield


def _can_prompt() -> bool:
    if threading.current_thread() is not threading.main_thread():  # a server's request
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
    except OSError:
        return "SSH_ASKPASS" in os.environ
    return True
