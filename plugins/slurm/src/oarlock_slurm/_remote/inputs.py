"""The input of a job that comes after a sweep: each point's output, and `results.json`."""

import json
import math
import os
import re
import shutil
from typing import Any

from . import records, verdicts
from .outputs import copy_into

_MAX_METRICS_BYTES = 1 << 20
_DECIMAL = r"-?[0-9]+\.[0-9]+([eE][-+]?[0-9]+)?|-?[0-9]+[eE][-+][0-9]+"


def prepare(root: str, path: str, points: "list[dict[str, Any]] | None") -> None:
    """Several jobs may be at it. The folder appears whole, or not at all."""
    if os.path.basename(path) in records.names(os.path.dirname(path)):
        return
    if points is None and path.startswith(f"{root}/inputs/"):
        raise FileNotFoundError(f"its input, {path}, has been removed")
    if points is None:  # the output folder of a job that never ran
        os.makedirs(path, exist_ok=True)
        return
    partial = f"{path}.{os.urandom(4).hex()}"
    os.makedirs(partial)
    try:
        rows = [_add(root, partial, point) for point in points]
        with open(f"{partial}/results.json", "w") as file:
            json.dump(rows, file, indent=2)
        put_in_place(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def put_in_place(partial: str, path: str) -> None:
    try:
        os.rename(partial, path)
    except OSError:
        if not os.path.isdir(path):  # or another was first
            raise


def _add(root: str, folder: str, point: "dict[str, Any]") -> "dict[str, Any]":
    own = f"{folder}/{point['name'].replace('/', '_')}"
    os.makedirs(own, exist_ok=True)
    if os.path.isdir(point["output"]):
        copy_into(point["output"], own, link=True)
    end = point if point["status"] else verdicts.read(root, point["id"])
    row = {"id": point["id"], "name": point["name"], "status": end["status"]}
    row.update(duration=end["duration"], parameters=point["parameters"])
    # Python 3.6 with no locale has held text as bytes so far.
    row = json.loads(records.encode(row).decode("utf-8", "surrogateescape"))
    return {**row, "metrics": _metrics(f"{own}/metrics.json", folder)}


def _metrics(path: str, folder: str) -> "dict[str, float | None]":
    """As `oarlock results` reads them. The job that reads this finds any fault in the folder."""
    if not os.path.realpath(path).startswith(f"{os.path.realpath(folder)}/"):
        return {}
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_METRICS_BYTES + 1)
        table = json.loads(data) if len(data) <= _MAX_METRICS_BYTES else None
        return _numbers(table, "") if isinstance(table, dict) else {}
    except (OSError, ValueError, RecursionError, OverflowError):
        return {}


def _numbers(table: "dict[str, Any]", prefix: str) -> "dict[str, float | None]":
    found = {}
    for key, value in table.items():
        if isinstance(value, str) and re.fullmatch(_DECIMAL, value):
            value = float(value)
        if isinstance(value, dict):
            found.update(_numbers(value, f"{prefix}{key}."))
        elif isinstance(value, (int, float)) and not isinstance(value, bool):
            found[f"{prefix}{key}"] = value if math.isfinite(value) else None
    return found
