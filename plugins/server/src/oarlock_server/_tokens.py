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
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias
from urllib.parse import parse_qsl, urlencode

from pydantic import TypeAdapter, ValidationError

from oarlock import Duration, InputError, NotFoundError, UnavailableError

RoleName: TypeAlias = Literal["admin", "user", "viewer"]
# These can be given whichever plugins are installed.
GRANTS = ("local", "pod-patch", "pod-template", "host-paths", "secrets", "service-accounts")


@dataclass(frozen=True, kw_only=True)
class Token:
    """Who holds a token, and what they may do.

    A user may submit to its `queues`. A user or viewer may read the private ones among them.
    `account` is the Unix account as which its local jobs run.
    """

    id: str
    user: str
    role: RoleName
    queues: tuple[str, ...] = ()
    grants: tuple[str, ...] = ()
    created_at: float = 0.0
    account: str = ""
    expires_at: float | None = None

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and time.time() >= self.expires_at


_FILE = TypeAdapter(dict[str, Token])
# These are stored in a token's key, after its hash. The first release drops a value that it does
# not know. It keeps a key as it is, and matches no secret to this one.
_IN_KEY = ("account", "expires_at")
_FROM_ENVIRONMENT = Token(id="environment", user="admin", role="admin")


class Tokens:
    """A home's tokens, by hash. An edit by any process applies to the next request.

    `administrator` is one more token, which is never written down. `plugins` may add grants.
    """

    def __init__(
        self,
        home: Path,
        administrator: str = "",
        plugins: Callable[[], Sequence[Any]] = tuple,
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
        self,
        user: str,
        role: RoleName,
        queues: Sequence[str] = (),
        grants: Sequence[str] = (),
        account: str | None = None,
        expires: str | None = None,
        check_account: Callable[[str], object] = lambda _: None,
    ) -> tuple[Token, str]:
        """The token, and its secret. `expires` is a duration from now."""
        known = dict.fromkeys(GRANTS)
        for plugin in self._plugins() if {*grants} - {*GRANTS} else ():
            named = [*plugin.grants, *plugin.option_grants.values(), getattr(plugin, "grant", "")]
            known |= dict.fromkeys(filter(None, named))
        _check(user, role, queues, grants, [*known])
        if account is not None:
            _check_account(account, role, grants)
            check_account(account)
        now = time.time()
        token = Token(
            id=secrets.token_hex(4),
            user=user,
            role=role,
            queues=tuple(dict.fromkeys(queues or (["default"] if role == "user" else []))),
            grants=tuple(dict.fromkeys(grants)),
            created_at=now,
            account=account or "",
            expires_at=None if expires is None else now + _lifetime(expires),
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
                self._cached = stamp, _decode(self.path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError):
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
                json.dump(_encode(table), file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            partial.rename(self.path)
            os.fsync(folder)
        finally:
            os.close(folder)


def _hash(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def _encode(table: dict[str, Token]) -> dict[str, Any]:
    stored = {}
    for digest, token in table.items():
        keys = asdict(token)
        limits = urlencode({name: value for name in _IN_KEY if (value := keys.pop(name))})
        stored[f"{digest}?{limits}" if limits else digest] = keys
    return stored


def _decode(content: bytes) -> dict[str, Token]:
    table = {}
    for key, token in _FILE.validate_json(content).items():
        digest, _, query = key.partition("?")
        limits = dict(parse_qsl(query, strict_parsing=True))
        if limits.keys() - {*_IN_KEY}:  # a later release's, so no secret may match it
            table[key] = token
            continue
        expires_at = float(limits["expires_at"]) if "expires_at" in limits else token.expires_at
        account = limits.get("account", token.account)
        table[digest] = replace(token, account=account, expires_at=expires_at)
    return table


def _lifetime(duration: str) -> float:
    try:
        seconds: float = TypeAdapter(Duration).validate_python(duration)
    except ValidationError as error:
        raise InputError(error.errors()[0]["ctx"]["error"].message, field="expires") from None
    if not seconds:
        raise InputError("is no time at all; leave it out for a token that lasts", field="expires")
    if not duration.rstrip()[-1].isalpha():  # 30 is seldom seconds here, and 12-01 is a date
        message = f"{duration[:80]!r} needs a unit; give a time from now, such as 30d or 12h"
        raise InputError(message, field="expires")
    return seconds


def _check_account(account: str, role: RoleName, grants: Sequence[str]) -> None:
    if not account:
        raise InputError("is empty; give a Unix account's name", field="account")
    if role == "viewer":
        raise InputError("is not for a viewer, who runs no jobs", field="account")
    if "local" in grants:
        message = "cannot go with the grant local, whose jobs run as the server's own account"
        raise InputError(message, field="account")


def _check(
    user: str, role: RoleName, queues: Sequence[str], grants: Sequence[str], known: Sequence[str]
) -> None:
    if not re.fullmatch(r"\w[\w.@+-]{0,62}", user):
        message = f"{user[:80]!r} is not a name; use up to 63 letters, digits and . @ + - _"
        raise InputError(message, field="user")
    if role != "user" and grants:
        raise InputError(f"are only for the role user, not for {role}", field="grants")
    if role == "admin" and queues:
        raise InputError("are not for an administrator, who has all of them", field="queues")
    if role == "viewer" and "*" in queues:
        message = "* does nothing for a viewer; name each private queue that they may read"
        raise InputError(message, field="queues")
    for queue in queues:
        if not re.fullmatch(r"\*|[A-Za-z0-9][A-Za-z0-9._-]{0,62}", queue):
            raise InputError(f"{queue[:80]!r} is neither a queue's name nor *", field="queues")
    for grant in grants:
        if grant not in known and not re.fullmatch(r"(runtime|options)\.[\w.-]{1,63}", grant):
            listed = ", ".join([*known, "runtime.TYPE", "options.NAME"])
            raise InputError(f"{grant[:80]!r} is not a grant (grants: {listed})", field="grants")
