"""What a job has used over time: one line of JSON for each sample, in the job's folder."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from oarlock import Job

MEASURES = ("cpu", "memory", "gpu", "gpu_memory")
THIN_EVERY = 60
"""Samples. So the file never has more than this, `_RECENT` and `_OLD` together."""
_RECENT = 60
_OLD = 240

# `time`; `seconds`, the running time that it stands for; `gap`, if nothing was watched just before
# it; `problem`; `replicas` and `running`, which count; and for each measure, the values by name.
Sample = dict[str, Any]


def folder(job: Job) -> Path:
    return job.folder / "history"


def _file(job: Job) -> Path:
    return folder(job) / "usage.jsonl"


def measures(rows: Iterable[Mapping[str, Any]]) -> Sample:
    """Of rows as `top` has them. What was not measured is left out."""
    found: Sample = {measure: {} for measure in MEASURES}
    problems = []
    for row in rows:
        name = f"{row['role']}-{row['index']}"
        values = [("cpu", name, row["cpu"]), ("memory", name, row["memory"])]
        for gpu in row["gpus"]:
            card = name if len(row["gpus"]) == 1 else f"{name} GPU {gpu['index']}"
            values += [("gpu", card, gpu["utilization"]), ("gpu_memory", card, gpu["memory"])]
        for measure, key, value in values:
            if value is not None:
                found[measure][key] = value
        problems += [f"{name}: {row['problem'][:300]}"] if row["problem"] else []
    return {**found, "problem": next(iter(problems), "")}


def append(job: Job, sample: Sample) -> None:
    """Never makes the folder, so a sample that comes after the job's deletion leaves nothing."""
    with _file(job).open("a") as file:
        file.write(_line(sample))


def thin(job: Job) -> None:
    """It also drops a line that a crash or a full disk cut short."""
    partial = _file(job).with_suffix(".partial")
    partial.write_text("".join(map(_line, thinned(read(job)))))
    partial.replace(_file(job))


def thinned(samples: Sequence[Sample]) -> list[Sample]:
    """The newest, and older ones evenly spaced over the running time. None is made up."""
    old = samples[:-_RECENT]
    if len(old) <= _OLD:
        return [*samples]
    step = sum(sample["seconds"] for sample in old) / (_OLD - 1)
    kept: list[Sample] = []
    gap = False
    for sample in old:
        if kept and kept[-1]["seconds"] < step:
            kept[-1]["seconds"] += sample["seconds"]
            gap |= sample["gap"]
        else:
            kept.append({**sample, "gap": gap or sample["gap"]})
            gap = False
    first, *rest = samples[-_RECENT:]
    return [*kept, {**first, "gap": gap or first["gap"]}, *rest]


def read(job: Job) -> list[Sample]:
    samples = []
    with contextlib.suppress(FileNotFoundError), _file(job).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                samples.append(json.loads(line))
    return samples


def columns(samples: Sequence[Sample]) -> dict[str, Any]:
    """For graphs: `times`, and for each measure and name a value at each. None is not known."""
    rows: list[Sample] = []
    for sample in samples:
        if sample["gap"] and rows:
            rows.append({"time": (rows[-1]["time"] + sample["time"]) / 2})
        rows.append(sample)
    found: dict[str, Any] = {"times": [row["time"] for row in rows]}
    for measure in MEASURES:
        names = dict.fromkeys(name for sample in samples for name in sample[measure])
        found[measure] = {name: [row.get(measure, {}).get(name) for row in rows] for name in names}
    last = samples[-1] if samples else {}
    return found | {key: last.get(key) for key in ("problem", "replicas", "running")}


def _line(sample: Sample) -> str:
    return json.dumps(sample, separators=(",", ":")) + "\n"
