"""Reads an attempt's state, and the parts of its logs that the host lacks."""

import base64
import contextlib
import os
import time
from typing import Any

from . import records, verdicts

_MAX_BYTES = 2 << 20
_OUTPUT_BYTES = 4096
# How long a network file system may take to show what another node has written.
_LAG_SECONDS = 120


def read(attempts: "list[dict[str, Any]]") -> "dict[str, Any]":
    share = max(1 << 16, _MAX_BYTES // max(1, len(attempts)))
    return {"now": time.time(), "attempts": [_attempt(share, **one) for one in attempts]}


def _attempt(
    budget: int, folder: str, number: int, sizes: "dict[str, int]", left_queue: bool
) -> "dict[str, Any]":
    """Records are read before logs, so nothing that was printed before an exit is missed."""
    present, own = records.names(folder), f"{folder}/attempt-{number}"
    end = records.read(f"{folder}/end.json") if "end.json" in present else None
    replicas = records.names(own) if f"attempt-{number}" in present else []
    state = end["state"] if end and end["attempt"] == number else records.read(f"{own}/state.json")
    final = {
        f"{name}/{file}": size
        for name, replica in (state or {}).get("replicas", {}).items()
        for file, size in replica.get("files", {}).items()
    }
    paths = {f"{name}/{file}" for name in replicas for file in kept_files(f"{own}/{name}")}
    pieces, more, reached = [], False, {}
    for path in sorted(paths | set(final), key=lambda path: (len(path), path)):
        with contextlib.suppress(FileNotFoundError), open(f"{own}/{path}", "rb") as file:
            start = sizes.get(path, 0)
            data = os.pread(file.fileno(), budget, start) if budget else b""
            budget -= len(data)
            more, reached[path] = more or not budget, start + len(data)
            if data:
                pieces.append([path, start, base64.b64encode(data).decode()])
    lagging = any(reached.get(path, 0) < size for path, size in final.items())
    return {
        "exists": bool(present),
        "submitted": records.read(f"{folder}/submitted") if "submitted" in present else None,
        "claim": records.claimant(folder) if "claim" in present else None,
        "dropped": left_queue and "claim" not in present and verdicts.was_dropped(folder),
        "ended": bool(end),
        "end_attempt": end and end["attempt"],
        "state": state,
        "pieces": pieces,
        "files": list(reached),
        "more": more,
        "lagging": lagging and time.time() < state["time"] + _LAG_SECONDS,
        "output": _tail(f"{folder}/slurm.out") if "slurm.out" in present else "",
    }


def kept_files(folder: str) -> "list[str]":
    """Those of a replica's folder that go home: its log's parts, its report and its usage."""
    with contextlib.suppress(NotADirectoryError):
        names = records.names(folder)
        return [name for name in names if name.startswith("log.") or name in ("report", "usage")]
    return []


def _tail(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _OUTPUT_BYTES))
        return file.read().decode("ascii", "ignore")
    return ""
