"""Runs a script beside many replicas, with no call to Slurm.

The login node leaves `ask-ID` in the allocation's folder, which the agent lists anyway. The agent
names it to its tasks, and writes what they send back to `answer-ID`. So the shared file system
gets two files however many replicas there are, and each is read only after a listing shows it.
"""

import base64
import contextlib
import os
import signal
import subprocess
import sys
import time
import zlib
from typing import TYPE_CHECKING, Any

from . import records
from .slurm import RefusedError

if TYPE_CHECKING:
    from .step import Step

NOT_RUNNING = "it is not running"
# Beyond the script's own limit, for a node to start it and to answer.
MARGIN_SECONDS = 3.0
# srun mixes the lines of different tasks if they are longer than 1,024 bytes.
_PIECE = 720
_MAX_BYTES = 16 << 20


def check_agent(folder: str) -> None:
    """An older agent starts attempts without having written `agent.json`."""
    present = records.names(folder)
    if "agent.json" not in present and any(name.startswith("attempt-") for name in present):
        raise RefusedError(
            "an older Oarlock submitted its allocation, which has no way in; a new one will"
        )


def ask(folder: str, token: str, request: "dict[str, Any] | None", wait: float) -> Any:
    """On the login node: by replica, its `printed` or its `problem`. None if `wait` passes first.

    Without a `request`, it goes on waiting. A replica that is left out is not running.
    """
    until, answer = time.monotonic() + wait, f"answer-{token}"
    while True:
        present = records.names(folder)
        if answer in present:
            found = records.read(f"{folder}/{answer}")
            if found is not None:
                os.unlink(f"{folder}/{answer}")
                return found
        elif "end.json" in present or "claim" not in present:
            return {}
        elif request:
            check_agent(folder)
            records.write(f"{folder}/ask-{token}", request)
            request = None
        if time.monotonic() > until:
            return None
        time.sleep(0.05)


class Collector:
    """The agent's part. It never waits for a task."""

    def __init__(self, folder: str, step: "Step") -> None:
        self._folder, self._step = folder, step
        self._seen: set[str] = set()
        self._open: dict[str, dict[str, Any]] = {}

    def accept(self, present: "list[str]", attempt: int, replicas: "dict[str, Any]") -> None:
        tokens = {name[4:] for name in present if name.startswith("ask-") and "." not in name}
        self._seen &= tokens
        for token in tokens - self._seen:
            request = records.read(f"{self._folder}/ask-{token}")
            if not request:
                continue
            self._seen.add(token)
            asked = request["replicas"] if request["attempt"] == attempt else ()
            running = [name for name in asked if replicas.get(name, {}).get("status") == "running"]
            self._open[token] = {
                "until": time.monotonic() + request["timeout"] + MARGIN_SECONDS,
                "nodes": {name: replicas[name]["node"] for name in running},
                "pieces": {name: [] for name in running},
                "answers": {},
            }
            if running:
                self._step.send(script=token)

    def collect(self) -> None:
        pieces, self._step.pieces = self._step.pieces, []
        for piece in pieces:
            one, name = self._open.get(piece["script"]), piece["of"]
            if one and name in one["pieces"]:
                one["pieces"][name].append(piece["text"])
                if piece["completes"]:
                    one["answers"][name] = {piece["completes"]: "".join(one["pieces"].pop(name))}
        for token, one in list(self._open.items()):
            if one["pieces"] and time.monotonic() < one["until"]:
                continue
            del self._open[token]
            for name in one["pieces"]:
                silent = f"its node, {one['nodes'][name]}, does not answer"
                one["answers"][name] = {"problem": _packed(os.fsencode(silent))}
            with contextlib.suppress(OSError):
                records.write(f"{self._folder}/answer-{token}", one["answers"])
            with contextlib.suppress(OSError):
                os.unlink(f"{self._folder}/ask-{token}")


def start(folder: str, token: str, replica: str) -> None:
    """A task's part. A child does all the work, and answers on the task's output."""
    with contextlib.suppress(OSError):  # the agent then says that no answer came
        if os.fork():
            return
        try:
            signal.set_wakeup_fd(-1)
            _answer(folder, token, replica)
        finally:
            os._exit(0)


def _answer(folder: str, token: str, replica: str) -> None:
    until = time.monotonic() + MARGIN_SECONDS
    while f"ask-{token}" not in records.names(folder) and time.monotonic() < until:
        time.sleep(0.1)
    request = records.read(f"{folder}/ask-{token}")
    if not request or replica not in request["replicas"]:
        return
    own = f"{folder}/attempt-{request['attempt']}/{replica}"
    program = [sys.executable, "-IS", f"{folder}/supervisor.zip"]
    done = subprocess.run(
        [*program, "--script", own, str(request["timeout"])],
        input=os.fsencode(request["script"]),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    kind, data = "printed", done.stdout[:_MAX_BYTES]
    if done.returncode:
        kind, data = "problem", done.stderr.strip().rpartition(b"\n")[2] or b"the script was killed"
    text = _packed(data)
    for at in range(0, len(text), _PIECE):
        completes = at + _PIECE >= len(text) and kind
        piece = {"script": token, "of": replica, "text": text[at : at + _PIECE]}
        os.write(1, records.message({**piece, "completes": completes}))


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def unpacked(text: str) -> str:
    return zlib.decompress(base64.b64decode(text)).decode("utf-8", "replace")
