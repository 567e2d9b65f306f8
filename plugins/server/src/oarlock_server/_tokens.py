"""Bearer tokens. Only their hashes are kept; they are random, so a fast hash is enough."""

import contextlib
import fcntl
import hashlib
import hmac
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pydantic import TypeAdapter, ValidationError

from oarlock import InputError, NotFoundError, UnavailableError

RoleName: TypeAlias = Literal["admin", "user", "viewer"]
# These can be given whichever plugins are installed.
GRANTS = ("local", "pod-patch", "pod-template", "host-paths", "secrets", "service-accounts")


@dataclass(frozen=True, kw_only=True)
class Token:
    """Who holds a token, and what they may do. `queues` and `grants` are for the role `user`."""

    id: str
    user: str
    role: RoleName
    queues: tuple[str, ...] = ()
    grants: tuple[str, ...] = ()
    created_at: float = 0.0


_FILE = TypeAdapter(dict[str, Token])
_FROM_ENVIRONMENT = Token(id="environment", user="admin", role="admin")


class Tokens:
    """A home's tokens, by hash. An edit by any process applies to the next request.

    `administrator` is one more token, which is never written down. `plugins` may add grants.
    """

    def __init__(
        self, home: Path, administrator: str = "", plugins: Callable[[], Sequence[Any]] = tuple
    ) -> None:
        self._plugins = plugins
        self.path = home / "server" / "tokens.json"
        self._fixed = (
            {_hash(os.fsencode(administrator)): _FROM_ENVIRONMENT} if administrator else {}
        )
        self._cached: tuple[object, dict[str, Token]] = (None, {})

    def find(self, secret: bytes) -> Token | None:
        given, found = _hash(secret), None
        for table in (self._fixed, self._read()):
            for digest, token in table.items():
                if hmac.compare_digest(digest, given):
                    found = token
        return found

    def all(self) -> list[Token]:
        return [*self._read().values()]

    def create(
        self, user: str, role: RoleName, queues: Sequence[str] = (), grants: Sequence[str] = ()
    ) -> tuple[Token, str]:
        """The token, and its secret."""
        known = dict.fromkeys(GRANTS)
        for plugin in self._plugins() if {*grants} - {*GRANTS} else ():
            named = [*plugin.grants, *plugin.option_grants.values(), getattr(plugin, "grant", "")]
            known |= dict.fromkeys(filter(None, named))
        _check(user, role, queues, grants, [*known])
        token = Token(
            id=secrets.token_hex(4),
            user=user,
            role=role,
            queues=tuple(dict.fromkeys(queues or ["default"])) if role == "user" else (),
            grants=tuple(dict.fromkeys(grants)),
            created_at=time.time(),
        )
        secret = f"oarlock_{secrets.token_urlsafe(32)}"
        with self._editing() as table:
            table[_hash(secret.encode())] = token
        return token, secret

    def revoke(self, name: str) -> list[Token]:
        """The token with that id, else all of the user with that name."""
        with self._editing() as table:
            gone = [key for key, token in table.items() if token.id == name]
            gone = gone or [key for key, token in table.items() if token.user == name]
            if not gone:
                message = f"no token has the id or user {name[:80]!r}; see `oarlock token list`"
                raise NotFoundError(message)
            return [table.pop(key) for key in gone]

    def _read(self) -> dict[str, Token]:
        try:
            status = os.stat(self.path)
            stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
            if self._cached[0] != stamp:
                self._cached = stamp, _FILE.validate_json(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValidationError):
            message = "the home's server/tokens.json is unreadable; restore it, or remove it"
            raise UnavailableError(message) from None
        return self._cached[1]

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, Token]]:
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            self._cached = (None, {})
            table = dict(self._read())
            yield table
            partial = self.path.with_suffix(".partial")
            with open(partial, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                json.dump({key: asdict(token) for key, token in table.items()}, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self.path)
            os.fsync(folder)
        finally:
            os.close(folder)


def _hash(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def _check(
    user: str, role: RoleName, queues: Sequence[str], grants: Sequence[str], known: Sequence[str]
) -> None:
    if not re.fullmatch(r"\w[\w.@+-]{0,62}", user):
        message = f"{user[:80]!r} is not a name; use up to 63 letters, digits and . @ + - _"
        raise InputError(message, field="user")
    if role != "user" and (queues or grants):
        field = "queues" if queues else "grants"
        raise InputError(f"are only for the role user, not for {role}", field=field)
    for queue in queues:
        if not re.fullmatch(r"\*|[A-Za-z0-9][A-Za-z0-9._-]{0,62}", queue):
            raise InputError(f"{queue[:80]!r} is neither a queue's name nor *", field="queues")
    for grant in grants:
        if grant not in known and not re.fullmatch(r"(runtime|options)\.[\w.-]{1,63}", grant):
            listed = ", ".join([*known, "runtime.TYPE", "options.NAME"])
            raise InputError(f"{grant[:80]!r} is not a grant (grants: {listed})", field="grants")
