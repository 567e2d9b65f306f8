"""The child process that runs Apprise. It reads one request, and prints its fault if it has one.

It prints only words of our own, since Apprise's errors may quote the address. It takes each message
out of the outbox itself, so that none is sent twice if the controller is killed meanwhile.
"""

import fcntl
import json
import logging
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from oarlock_notify._store import open_store
from oarlock_notify._text import Message

_MAX_SECONDS = 50
_READ_SECONDS = 15.0  # with Apprise's 4, a slow endpoint would get each message again and again
_MAX_CHARACTERS = 6000
_TYPES = {"failed": "failure", "succeeded": "success", "started": "info"}
# Apprise passes plain text to these as it is, and they read it as Markdown with mentions.
_ALWAYS_MARKDOWN = ("Discord", "Guilded", "Mattermost")
_ZERO_WIDTH = "\u200b"


class _Cause(logging.Handler):
    """Finds why a message failed in what Apprise logs."""

    text = ""

    def emit(self, record: logging.LogRecord) -> None:
        said = record.getMessage()
        if status := re.search(r"error=([1-5]\d\d)\b", said):
            self.text = f"it answered with status {status[1]}"
        elif "connection error" in said.lower():
            self.text = "it could not be reached, or did not answer"


def _check(urls: list[str]) -> str:
    import apprise
    from apprise.plugins import N_MGR

    for number, url in enumerate(urls, 1):
        try:
            if apprise.Apprise.instantiate(url) is not None:
                continue
        except Exception:  # its text may quote the address
            pass
        scheme = url.partition(":")[0].lower()
        if scheme in ("http", "https"):
            cause = "is no webhook that Apprise knows; for your own, write json:// or jsons://"
        elif scheme not in N_MGR:
            cause = "begins with a service that Apprise does not know; see `apprise --details`"
        elif not N_MGR[scheme].enabled:
            cause = f"is for {N_MGR[scheme].service_name}, which needs a package that is missing"
        else:
            cause = f"is not valid for {N_MGR[scheme].service_name}; see `apprise --details`"
        return f"address {number} {cause}"
    return ""


def fit(message: Message, service: Any) -> tuple[str, str]:
    """The title and body for that service. The oldest lines of the log go first."""
    fenced = str(service.service_name) in _ALWAYS_MARKDOWN
    title, (heading, *lines) = message.title, message.log.split("\n")
    room = min(service.body_maxlen, _MAX_CHARACTERS)
    if fenced or service.title_maxlen <= 0 or service.overflow_amalgamate_title:
        room = max(room // 2, room - len(title) - 20)
    while True:
        body = "\n".join([message.body, "", heading, *lines]).strip()
        if fenced:
            body = _without_mentions(body).replace("``", f"`{_ZERO_WIDTH}`{_ZERO_WIDTH}")
        if len(body) <= room or not lines:
            break
        del lines[0]
        heading = heading if lines else ""
    if fenced:
        return _without_mentions(title).replace("`", "'"), f"```\n{body[:room]}\n```"
    return title, body[:room]


def _without_mentions(text: str) -> str:
    return text.replace("@", f"@{_ZERO_WIDTH}")


def _send(url: str, address: str, folder: str, max_failures: int) -> str:
    import apprise

    service = apprise.Apprise.instantiate(url)
    if service is None:
        return "Apprise no longer accepts it"
    if "rto=" not in url:
        service.socket_read_timeout = _READ_SECONDS
    services, cause = apprise.Apprise(service), _Cause(logging.WARNING)
    logging.getLogger("apprise").addHandler(cause)
    store, last, faults = open_store(Path(folder)), 0, list[str]()
    with Path(folder, f"notify-{address}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the child of a killed controller may still be sending
        while len(faults) < max_failures:
            waiting = {"address": address, "id >": last}
            rows = store.select("outbox", ["id", *Message._fields], waiting, order=["id"], limit=1)
            if not rows:
                break
            last, message = rows[0][0], Message(*rows[0][1:])
            title, body = fit(message, service)
            cause.text = "it did not accept the message"
            signal.alarm(_MAX_SECONDS)
            kind = _TYPES.get(message.kind, "warning")
            if services.notify(body, title, kind, body_format=apprise.NotifyFormat.TEXT):
                store.delete("outbox", {"id": last})
            else:
                faults.append(cause.text)
    return faults[0] if faults else ""


def main() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_MAX_SECONDS)
    answer = os.dup(1)
    os.dup2(2, 1)  # a service may print
    request = json.load(sys.stdin)
    try:
        fault = _check(request["check"]) if "check" in request else _send(**request)
    except ImportError as error:
        fault = f"the package {error.name} is not installed"
    except Exception as error:
        fault = f"sending raised {type(error).__name__}"
    os.write(answer, fault.encode())
    os._exit(0)  # without waiting for a thread of Apprise's


if __name__ == "__main__":
    main()
