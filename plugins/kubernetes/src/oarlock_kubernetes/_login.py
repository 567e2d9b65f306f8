"""The credentials for one cluster: where they come from, and when they are renewed."""

import base64
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from oarlock import InputError, OarlockError, UnavailableError
from oarlock_kubernetes._credential_plugin import (
    Answer,
    PluginError,
    Runner,
    at_terminal,
    in_foreground,
)
from oarlock_kubernetes._kubeconfig import Target
from oarlock_kubernetes._kubeconfig_files import ACCOUNT, Cluster, Exec, Kubeconfig, User
from oarlock_kubernetes._shells import Shell, Shells, digest

_FIRST_PAUSE, _MAX_PAUSE = 5.0, 300.0
_REREAD_SECONDS = 60.0
# How often requests look for a changed kubeconfig. A gang's would be slower if each did.
_LOOK_SECONDS = 0.1
# A clock that is ahead makes every answer look expired.
_MIN_SECONDS = 10.0


@dataclass(repr=False)
class Credentials:
    """All that a connection needs, read into memory. `accepted` is set once they have worked."""

    cluster: Cluster
    user: User
    authority: bytes
    token: str = ""
    certificate_and_key: bytes = b""
    until: float = math.inf
    env: Mapping[str, str] = field(default_factory=lambda: os.environ)
    accepted: bool = False
    user_digest: str | None = None


class Login:
    """After a plugin has failed, it is not run again until a growing pause is over.

    A changed kubeconfig, or a login in another process, ends that pause.
    """

    def __init__(self, target: Target, timeout: float, shells: Shells | None = None) -> None:
        self._target, self._shells = target, shells
        self._paths = [Path(path) for path in (target.kubeconfig or "").split(os.pathsep) if path]
        self._who = f"context {target.context}" if target.context else "the service account"
        self._runner = Runner(timeout)
        self._lock = threading.RLock()
        self._held: Credentials | None = None
        self._untried: Iterator[Credentials] | None = None
        self._refused_tokens: set[str] = set()
        self._read_versions: list[object] = []
        self._problem = ""
        self._pause = self._retry_at = self._looked_at = 0.0
        self._failed_with: object = None
        self._has_plugin = self._submitting = False
        self._profile = ""
        self._shell: Shell | None = None
        self._answer: dict[str, object] = {}

    def credentials(self) -> Credentials:
        held, now = self._held, time.time()
        if held and now < held.until and abs(now - self._looked_at) < _LOOK_SECONDS:
            return held
        with self._lock:
            if self._held and self._is_outdated(self._held):
                self._forget()
            if self._held is None:
                self._read_versions = self._versions()
                self._held = self._next()
            self._looked_at = now
            return self._held

    def refused(self, credentials: Credentials) -> None:
        """The server has answered 401. Many requests may say so of the same credentials."""
        with self._lock:
            if credentials is self._held:
                self._refused_tokens.add(_identity(credentials))
                if credentials.accepted or not self._has_plugin:
                    self._forget()
                self._held, self._problem = None, self._problem or "the cluster refuses it"

    def lapsed(self, problem: str) -> UnavailableError:
        if self._has_plugin:
            profile = f" with {self._profile}" if self._profile else ""
            fix = f"log in again, and then run `oarlock doctor` in that terminal{profile}"
        elif self._paths:
            fix = f"renew its credentials in {self._target.kubeconfig}"
        else:
            fix = "check that it still exists"
        return UnavailableError(f"the login of {self._who} does not work ({problem}); {fix}")

    def unusable(self, problem: object) -> UnavailableError:
        if held := self._held:  # a file that the kubeconfig names may be put right
            held.until = min(held.until, time.time() + _REREAD_SECONDS)
        return UnavailableError(f"cannot use {self._who}: {problem}")

    def keep_shell(self, ask_user: Callable[[], object]) -> str:
        """For a submission: saves this process's environment if a plugin needs it, and names it.

        `ask_user` asks the cluster whose these credentials are.
        """
        if not (self._shells and self._paths and self._read()[1].plugin):
            return ""
        shell = self._shells.current()
        if self._shells.own:  # only to compare an earlier job with a new one
            return shell.name
        with contextlib.suppress(UnavailableError):  # the job waits, and says why
            held = self._log_in(shell)
            shell.answers |= self._answer
            if held.user_digest is None:
                held.user_digest = digest(user) if (user := ask_user()) else ""
            shell.user, shell.logged_in_at = held.user_digest, time.time()
            shell.name = self._shells.name_for(shell)
        shell.submitted_at = time.time()
        try:
            self._shells.save(shell)
        except OSError as error:
            raise OarlockError(f"cannot save the login of {self._who}: {error.strerror}") from None
        return shell.name

    def close(self) -> None:
        self._runner.close()

    def _log_in(self, shell: Shell) -> Credentials:
        with self._lock:
            if self._shell and self._shell.env != shell.env:  # a program has changed its own
                self._forget()
            self._submitting = True
            try:
                return self.credentials()
            finally:
                self._submitting = False

    def _forget(self) -> None:
        self._held = self._untried = None
        self._pause = self._retry_at = 0.0

    def _versions(self) -> list[object]:
        """Of the kubeconfig's files."""
        found: list[object] = []
        for path in self._paths:
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime_ns, status.st_size))
        return found

    def _is_outdated(self, held: Credentials) -> bool:
        """A kubeconfig that has gone, is half written or leads elsewhere changes nothing."""
        if time.time() >= held.until:
            return True
        known, self._read_versions = self._read_versions, self._versions()
        with contextlib.suppress(InputError):
            return known != self._read_versions and self._read() != (held.cluster, held.user)
        return False

    def _next(self) -> Credentials:
        if self._untried is None:
            if time.monotonic() < self._retry_at and self._circumstances() == self._failed_with:
                raise self.lapsed(self._problem)
            self._problem, self._failed_with = "", self._circumstances()
            self._untried = self._candidates()
        untried, self._untried = self._untried, None  # it is of no more use if it raises
        try:
            found = next(untried, None)
        except InputError as error:
            raise self.unusable(error) from None
        if found:
            self._untried = untried
            return found
        self._pause = min(_MAX_PAUSE, max(_FIRST_PAUSE, 2 * self._pause))
        self._retry_at = time.monotonic() + self._pause
        raise self.lapsed(self._problem)

    def _circumstances(self) -> object:
        """What could make a failed login work at once."""
        shells = self._shells
        saved = shells.with_profile_of(shells.own) if shells and shells.own else []
        logins = [(shell.logged_in_at, shell.answers) for shell in saved]
        return logins, self._versions(), at_terminal()

    def _read(self) -> tuple[Cluster, User]:
        server = self._target.server
        if not self._paths:
            account = {"folder": ACCOUNT, "server": server, "certificate-authority": "ca.crt"}
            account["tokenFile"] = "token"
            return Cluster.model_validate(account), User.model_validate(account)
        # If all of them have gone, reading the first says so.
        paths = [path for path in self._paths if path.exists()] or self._paths
        _, cluster, user = Kubeconfig(paths).select(self._target.context)
        if cluster.server.rstrip("/") != server.rstrip("/"):
            raise InputError(f"it now leads to {cluster.server}")
        return cluster, user

    def _candidates(self) -> Iterator[Credentials]:
        """Each is made only once the one before has been refused."""
        cluster, user = self._read()
        authority = _pem(cluster, "certificate_authority")
        found, self._has_plugin = Credentials(cluster, user, authority), bool(user.plugin)
        if user.plugin:
            yield from self._from_plugin(user.plugin, found)
            return
        found.token = user.token
        if user.token_file:
            try:
                found.token = _file(user.folder / user.token_file).decode(errors="replace")
            except InputError:
                if not user.token:
                    raise
            found.until = time.time() + _REREAD_SECONDS
        if certificate := _pem(user, "client_certificate"):
            found.certificate_and_key = certificate + b"\n" + _pem(user, "client_key")
        yield found

    def _from_plugin(self, plugin: Exec, base: Credentials) -> Iterator[Credentials]:
        key = digest([base.cluster.server, base.user.folder, plugin.model_dump()])
        shells, unsaved = self._shells, [Shell("", dict(os.environ))]
        candidates = shells.to_try(foreground=in_foreground()) if shells else unsaved
        if not candidates:
            self._problem = "the shell that submitted the job is no longer on record"
        for shell in candidates:
            self._shell, self._profile = shell, candidates[0].profile
            if shells and shells.own and key in shell.answers:
                saved = _with_answer(base, Answer.model_validate(shell.answers[key]), shell)
                if time.time() < saved.until and _identity(saved) not in self._refused_tokens:
                    yield saved
                    self._problem = ""  # what the plugin says now is the better reason
            try:
                answer = self._runner.run(
                    plugin, base.user, base.cluster, base.authority, shell.env
                )
            except PluginError as error:
                self._problem = self._problem or str(error)
                continue
            self._answer = {key: answer.model_dump(mode="json", by_alias=True)}
            if shells and in_foreground() and not self._submitting:
                self._share(shells, shell)
            fresh = _with_answer(base, answer, shell)
            yield replace(fresh, until=max(fresh.until, time.time() + _MIN_SECONDS))

    def _share(self, shells: Shells, shell: Shell) -> None:
        """A command's login renews that of the jobs which were submitted with its profile."""
        if shells.with_profile_of(shell.name):
            shell.answers |= self._answer
            if shell.name == shells.current().name:
                shell.logged_in_at = time.time()
            with contextlib.suppress(OSError):  # this command can do without
                shells.save(shell)
                self._failed_with = self._circumstances()


def _with_answer(base: Credentials, answer: Answer, shell: Shell) -> Credentials:
    return replace(
        base,
        token=answer.token or "",
        certificate_and_key=f"{answer.certificate}\n{answer.key}".encode() if answer.key else b"",
        until=answer.expires.timestamp() if answer.expires else math.inf,
        env=shell.env,
    )


def _identity(credentials: Credentials) -> str:
    return digest([credentials.token, credentials.certificate_and_key])


def _pem(entry: Cluster | User, key: str) -> bytes:
    """What is embedded under that key, or else in the file that it names."""
    if data := getattr(entry, f"{key}_data"):
        try:
            return base64.b64decode(data)
        except ValueError:
            raise InputError(f"its {key.replace('_', '-')}-data is not base64") from None
    return _file(entry.folder / path) if (path := getattr(entry, key)) else b""


def _file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
