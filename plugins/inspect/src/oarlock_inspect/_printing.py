"""Prints stacks and usage for people."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from oarlock import print_table

_MAX_NAMES = 8


def print_stacks(report: Mapping[str, Any], *, threads: bool) -> None:
    if report["kept"]:
        moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(report["time"]))
        _print(f"When attempt {report['attempt']} stalled, at {moment}:")
    _print(report["verdict"] or "no Python process is running")
    for group in report["groups"]:
        names = [f"{one['name']} (pid {one['pid']})" for one in group["processes"]]
        more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
        print()
        _print(f"{', '.join(names[:_MAX_NAMES])}{more}: {group['problem']}".rstrip())
        _print_frames(group["frames"], "  ")
        for thread in group["threads"] if threads else ():
            _print("  Another thread:")
            _print_frames(thread, "    ")
        if (count := len(group["threads"])) and not threads:
            _print(f"  --threads shows {count} more stack{'s' * (count > 1)}")
    for replica, why in report["unreached"].items():
        print()
        _print(f"{replica} could not be reached: {why}")


def _print_frames(frames: Sequence[Mapping[str, Any]], indent: str) -> None:
    for frame in frames:
        _print(f"{indent}{frame['file']}:{frame['line']} in {frame['function']}")


def _print(text: str) -> None:
    print("".join(letter if letter.isprintable() else " " for letter in text))


def print_usage(jobs: Sequence[Mapping[str, Any]]) -> None:
    rows: list[Sequence[object]] = [
        (
            job["id"],
            f"{one['role']}-{one['index']}",
            None if one["cpu"] is None else f"{one['cpu']:.2f}",
            _size(one["memory"]),
            " ".join(_percent(gpu["utilization"]) for gpu in one["gpus"]),
            " ".join(f"{_size(g['memory'])}/{_size(g['memory_total'])}" for g in one["gpus"]),
            one["problem"] or ("" if number else job["reason"]),
        )
        for job in jobs
        for number, one in enumerate(job["replicas"])
    ]
    rows += [(job["id"], *[None] * 5, job["problem"]) for job in jobs if "problem" in job]
    print_table(("JOB", "REPLICA", "CORES", "MEMORY", "GPU USE", "GPU MEMORY", "NOTE"), rows)


def _percent(value: int | None) -> str:
    return "-" if value is None else f"{value}%"


def _size(amount: int | None) -> str:
    if amount is None:
        return "-"
    return f"{amount / 2**30:.1f}Gi" if amount >> 30 else f"{amount / 2**20:.0f}Mi"
