"""Keeps messages until each address has had them, and retries each address by itself.

Apprise runs in a child process whose output is thrown away. It and its libraries log addresses,
it is slow to import, and only a process can be ended when an endpoint hangs.
"""

import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import SecretStr

from oarlock import PluginStore
from oarlock_notify._options import NotifyOptions
from oarlock_notify._text import Message

_log = logging.getLogger("oarlock.notify")
_POLL_SECONDS = 0.2
_MAX_BACKOFF = 60.0
_TRIES_BEFORE_PASSING = 3


def check_addresses(urls: Sequence[SecretStr]) -> str:
    """What is wrong with the first that Apprise refuses, or nothing."""
    return _ask_apprise({"check": [url.get_secret_value() for url in urls]})


def _ask_apprise(request: dict[str, object]) -> str:
    """The fault, in words of ours, or nothing. Other users could read arguments, but not a pipe."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "oarlock_notify._sender"],
            input=json.dumps(request).encode(),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # A controller may have borrowed this plugin from another installation.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            cwd="/",
            start_new_session=True,
            check=False,
        )
    except OSError as error:
        return f"Apprise could not be started: {error.strerror}"
    if done.returncode == -signal.SIGALRM:
        return "it did not answer in time"
    if done.returncode:
        return f"the process that runs Apprise ended with status {done.returncode}"
    return done.stdout.decode()


@dataclass
class _Address:
    """`number` is its position in `urls`, by which people know it."""

    number: int
    url: SecretStr
    digest: str
    sender: threading.Thread | None = None
    fault: str = ""
    failures: int = 0
    tried_at: float = 0.0
    last_id: int = 0
    not_before: float = 0.0


class Outbox:
    def __init__(
        self, store: PluginStore, options: NotifyOptions, clock: Callable[[], float]
    ) -> None:
        self._store, self._retry_for, self._clock = store, options.retry_for, clock
        self._addresses: dict[str, _Address] = {}
        for number, url in enumerate(options.urls, 1):
            digest = hashlib.sha256(url.get_secret_value().encode()).hexdigest()[:16]
            self._addresses.setdefault(digest, _Address(number, url, digest))
        self._sent_at = clock()
        gone = {address for (address,) in store.select("outbox", ["address"])} - {*self._addresses}
        if gone and (count := store.delete("outbox", {"address": tuple(gone)})):
            _log.warning("notify: gave up on %d message(s) to an address that was removed", count)

    def has_posted(self, key: str) -> bool:
        return bool(self._store.select("posted", ["key"], {"key": key}))

    def post(self, key: str, message: Message) -> None:
        """Only the first with that key counts."""
        now = self._clock()
        with self._store.transaction():
            if self._store.insert("posted", {"key": key, "time": now}):
                for digest in self._addresses:
                    row = {"address": digest, "time": now, **message._asdict()}
                    self._store.insert("outbox", row)

    def send_if_idle(self) -> None:
        """So that messages also leave while a long run of events is handled."""
        if self._clock() - self._sent_at > 1:
            self.send()

    def send(self) -> float | None:
        """Start what is due, without waiting. Returns the seconds until the next look, if any."""
        now = self._sent_at = self._clock()
        pauses = [self._tend(address, now) for address in self._addresses.values()]
        return min((pause for pause in pauses if pause is not None), default=None)

    def _tend(self, address: _Address, now: float) -> float | None:
        if address.sender and address.sender.is_alive():
            return _POLL_SECONDS
        if address.sender:
            address.sender = None
            self._judge(address, now)
        own = {"address": address.digest}
        newest = self._store.select("outbox", ["id"], own, order=["-id"], limit=1)
        if not newest:
            address.failures, address.not_before = 0, 0.0
            return None
        if 0 < (left := address.not_before - now) <= _MAX_BACKOFF:  # or the clock was set back
            return left
        request: dict[str, object] = {
            "url": address.url.get_secret_value(),
            "address": address.digest,
            "folder": str(self._store.path.parent),
            # The fault may lie in the first message, which must not keep the others back.
            "max_failures": 1 if address.failures < _TRIES_BEFORE_PASSING else 2,
        }
        address.tried_at, address.last_id = now, newest[0][0]
        address.sender = threading.Thread(
            target=lambda: setattr(address, "fault", _ask_apprise(request)), daemon=True
        )
        address.sender.start()
        return _POLL_SECONDS

    def _judge(self, address: _Address, now: float) -> None:
        """A message is given up only after a try, however long the machine was asleep."""
        if not address.fault:
            address.failures = 0
            return
        pause = min(2.0 ** min(address.failures, 10), _MAX_BACKOFF)
        address.failures, address.not_before = address.failures + 1, now + pause
        what = f"notify: address {address.number}: {address.fault}"
        old = {
            "address": address.digest,
            "id <=": address.last_id,
            "time <=": address.tried_at - self._retry_for,
        }
        if titles := self._store.select("outbox", ["title"], old, order=["id"]):
            self._store.delete("outbox", old)
            _log.warning("%s; gave up on %d message(s), first %r", what, len(titles), titles[0][0])
        else:
            _log.warning("%s; trying again in %g s", what, pause)
