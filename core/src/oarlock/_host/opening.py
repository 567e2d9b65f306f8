"""Finds a home's configuration, and opens a host on it.

The store keeps the last text that was valid, so a bad edit stops new jobs but not running ones.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock._files.documents import Source
from oarlock._host.home import Home
from oarlock._host.host import Host
from oarlock._host.store.store import Store
from oarlock._model.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from oarlock._plugins.registry import Registry


_log = logging.getLogger(__name__)


def config_path(home: Home, store: Store) -> Path:
    """The file that this home remembers."""
    stored = store.facts.config.get()
    return home.root / str(stored["path"]) if stored else home.default_config


def open_host(
    home: Home,
    store: Store,
    named: str | Path | None = None,
    *,
    actor: str = "",
    registry: "Registry | None" = None,
    clock: Callable[[], float] = time.time,
) -> tuple[Host, InputError | None]:
    """The host, and what is wrong with its file if it had to use the last good text."""
    stored = store.facts.config.get()
    remembered = config_path(home, store)
    path = Path(named).expanduser().absolute() if named else remembered
    same = os.path.realpath(path) == os.path.realpath(remembered)
    if not same and store.any_live():
        raise InputError(
            f"this home has live jobs under {remembered}; wait for them, "
            "or give the other configuration its own OARLOCK_HOME",
            source=str(path),
        )
    if not same and home.served():
        raise InputError(
            f"a server is running on this home under {remembered}; stop it, "
            "or give the other configuration its own OARLOCK_HOME",
            source=str(path),
        )

    def build(text: str) -> Host:
        host = Host(home, store, path, text, actor=actor, registry=registry, clock=clock)
        with contextlib.suppress(UnavailableError):  # a full disk must not stop anyone reading
            host.clock_steps.follow()
        return host

    try:
        optional = not named and path == home.default_config and not path.exists()
        text = "" if optional else Source.read(path).text
        # Editors empty or rename a file as they save it; that must not lift every limit.
        if stored and stored["text"].strip() and not text.strip() and store.any_live():
            message = "is missing or empty, and jobs are live; restore it, or write a # in it"
            raise InputError(message, source=str(path))
        host = build(text)
        if not (stored and same and stored["text"] == text):
            host.plugins.check_config()
            _check_privacy(host)
            inside = path.parent == home.root
            with store.transaction():
                store.facts.config.set({"path": path.name if inside else str(path), "text": text})
                host.queues.apply_config(host.config.all_queues())
                store.facts.policies.set([*host.config.policies] or None)
    except InputError as error:
        if not (stored and same):
            raise
        if not named and not path.exists() and path != home.default_config:
            error.message += "; this home remembers it, and --config names another"
        return build(stored["text"]), error
    _log.debug("home %s, configuration %s", home.root, path)
    return host, None


def _check_privacy(host: Host) -> None:
    """The file's settings replace a command's, which must not make a queue public unnoticed."""
    for queue in host.queues.settings():
        spec = host.config.queues.get(queue.name)
        by_command = queue.private and queue.source != "config" and not queue.reason
        if by_command and spec and "private" not in spec.model_fields_set:
            message = "a command made this queue private; say private = true or false"
            raise InputError(message, field=f"queues.{queue.name}", source=str(host.config_path))
