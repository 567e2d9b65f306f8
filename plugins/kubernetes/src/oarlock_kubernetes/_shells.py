"""The environments of the shells that submit jobs, in which credential plugins are run later.

They hold secrets, so each is a private file in the home, and a job's record has only its name.
"""

import contextlib
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

NAME = re.compile(r"oarlock-shell-[0-9a-f]{16}-[0-9a-f]{16}")
_KEEP_SECONDS = 7 * 24 * 3600
# These say whose login it is, and stay the same when it is renewed. None is a secret.
_PROFILE = re.compile(
    r"(?!ITERM_|OARLOCK_|SLURM_|SBATCH_)\w+_PROFILE|CLOUDSDK_CORE_ACCOUNT"
    r"|AWS_(VAULT|ROLE_ARN|CONFIG_FILE|SHARED_CREDENTIALS_FILE)"
    r"|CLOUDSDK_(CONFIG|ACTIVE_CONFIG_NAME)|GOOGLE_APPLICATION_CREDENTIALS"
    r"|AZURE_(CONFIG_DIR|CLIENT_ID|TENANT_ID)"
)
# These do not make a shell another.
_INCIDENTAL = re.compile(
    r"_|PWD|OLDPWD|SHLVL|COLUMNS|LINES|WINDOW(ID)?|STY|GPG_TTY|SSH_(TTY|CLIENT|CONNECTION)"
    r"|(OARLOCK|TERM|ITERM|TMUX|WT|KITTY|WEZTERM|KONSOLE|GNOME_TERMINAL|VSCODE|XDG_SESSION)(_\w+)?"
)


@dataclass
class Shell:
    """`answers` are the last that its plugins gave, as the controller cannot answer a prompt.

    `user` is a digest of who the cluster said that this is, if it did.
    """

    name: str
    env: dict[str, str] = field(repr=False)
    logged_in_at: float = 0.0
    answers: dict[str, Any] = field(default_factory=dict, repr=False)
    user: str = ""
    submitted_at: float = 0.0

    @property
    def profile(self) -> str:
        return " ".join(f"{name}={value}" for name, value in _profile(self.env).items())


class Shells:
    """Those of one `context`. `own` names that of a job's submitter; by default this process's."""

    def __init__(self, folder: Path, context: object, own: str = "") -> None:
        self._folder = folder
        self._context = context
        self.own = own

    def current(self) -> Shell:
        env = dict(os.environ)
        lasting = _lasting(env)
        name = f"oarlock-shell-{digest([self._context, _profile(env)])}-{digest(lasting)}"
        saved = self.with_profile_of(name)
        alike = [shell for shell in saved if _lasting(shell.env) == lasting]
        alike += [shell for shell in saved if shell.name == name]
        return replace(alike[0], env=env) if alike else Shell(name, env)

    def name_for(self, shell: Shell) -> str:
        """One user's shells replace each other, as each costs the controller its own watches."""
        alike = (saved for saved in self.with_profile_of(shell.name) if saved.user == shell.user)
        return next(alike, shell).name if shell.user else shell.name

    def to_try(self, *, foreground: bool) -> list[Shell]:
        """The submitter's, and then those that may have renewed its login since."""
        current = self.current()
        if not self.own:
            return [current]
        saved = self.with_profile_of(self.own)
        own = [shell for shell in saved if shell.name == self.own]
        since = max(own[0].logged_in_at, own[0].submitted_at) if own else 0.0
        found = own + [shell for shell in saved if shell.logged_in_at > since][:1]
        # A controller's own shell is usually an old one, unless none that is saved is like it.
        is_new = all(shell.name != current.name for shell in saved)
        if _stem(current.name) == _stem(self.own) and (foreground or is_new):
            found.append(current)
        with contextlib.suppress(OSError):
            for shell in found:
                os.utime(self._folder / shell.name)  # it is in use, so it is not removed
        return [*{shell.name: shell for shell in found}.values()]

    def with_profile_of(self, name: str) -> list[Shell]:
        """The latest login first."""
        found = (self._load(path.name) for path in self._folder.glob(f"{_stem(name)}-*"))
        return sorted(filter(None, found), key=lambda shell: -shell.logged_in_at)

    def save(self, shell: Shell) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as file:
            json.dump(asdict(shell), file)
        os.replace(file.name, self._folder / shell.name)
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _KEEP_SECONDS:
                    path.unlink()

    def _load(self, name: str) -> Shell | None:
        try:
            saved = json.loads((self._folder / name).read_bytes())
            return Shell(**{key.name: saved[key.name] for key in fields(Shell)})
        except (OSError, KeyError, ValueError):
            return None


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _profile(env: Mapping[str, str]) -> dict[str, str]:
    return {name: env[name] for name in sorted(env) if env[name] and _PROFILE.fullmatch(name)}


def _lasting(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not _INCIDENTAL.fullmatch(name)}


def _stem(name: str) -> str:
    return name.rpartition("-")[0]
