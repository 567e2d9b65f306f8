"""What the host remembers of an attempt's files, so that a later process can go on."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from oarlock import Job
from oarlock_kubernetes._output_pods import Plan


@dataclass(frozen=True, kw_only=True)
class Collected:
    """How the copying of a replica's outputs ended.

    Attributes:
        lost: Why they are not on the host.
        early: They were copied while its command ran.
        denied: The cluster refused to run any command in its pod.
        held_until: When the pod that still has them ends.
    """

    lost: str = ""
    early: bool = False
    denied: bool = False
    held_until: float | None = None


def attempt_folder(job: Job) -> Path:
    return job.folder / f"attempt-{job.attempt}"


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):  # the last after a power cut
        return None


def write(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(json.dumps(value))
    partial.rename(path)


def plan(job: Job) -> Plan | None:
    found = read(attempt_folder(job) / "plan")
    return None if found is None else Plan(**found)


def save_plan(job: Job, made: Plan) -> None:
    write(attempt_folder(job) / "plan", asdict(made))


def collected(job: Job, replica: str) -> Collected | None:
    found = read(job.replica_folder(replica) / "collected")
    return None if found is None else Collected(**found)


def save_collected(job: Job, replica: str, result: Collected) -> None:
    write(job.replica_folder(replica) / "collected", asdict(result))


def staged(job: Job, replica: str) -> Path:
    """Where a replica's files wait for the others': `output`, and each named one by its number."""
    return job.replica_folder(replica) / "outputs"


def set_aside(job: Job) -> Path:
    """Where the replicas' changes go if they cannot join the output folder."""
    return attempt_folder(job) / "set-aside"


def files_seen(job: Job, replica: str) -> Path:
    """A marker: the host has seen outputs in its pod."""
    return job.replica_folder(replica) / "files-seen"


def never_ran(job: Job, replica: str) -> Path:
    """A marker: its pod was seen to end, or was deleted by the host, before it had started."""
    return job.replica_folder(replica) / "never-ran"


def reached(job: Job) -> Path:
    """Whether the cluster has answered about this attempt. While not, nothing is created."""
    return attempt_folder(job) / "reached"


def created(job: Job) -> set[str]:
    """The replicas whose pods have been created."""
    record = attempt_folder(job) / "created"
    return set(record.read_text().split()) if record.exists() else set()


def notes(job: Job, replica: str) -> dict[str, list[str]]:
    """What its supervisor said at its end, by each line's first word."""
    found: dict[str, list[str]] = {}
    for line in read(job.replica_folder(replica) / "output-notes") or ():
        word, _, rest = line.partition(" ")
        found.setdefault(word, []).append(rest)
    return found


def save_notes(folder: Path, lines: list[str]) -> None:
    if lines:
        write(folder / "output-notes", lines)


def save_usage(folder: Path, usage: tuple[float, int] | None) -> None:
    if usage:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "usage.partial").write_text("{:.3f} {}\n".format(*usage))
        (folder / "usage.partial").rename(folder / "usage")
