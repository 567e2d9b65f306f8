"""What a job wrote on the shared file system: keeps its `outputs`, and reads its files."""

import base64
import os
import posixpath
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from oarlock import FileEntry, InputError, Job, NotFoundError
from oarlock_slurm._login_node import LoginNode
from oarlock_slurm._record import Record

_MAX_NAMED = 3


def keep(login: LoginNode, job: Job, record: Record, folder: str) -> dict[str, Any]:
    """The `warnings`, and the `problem` if outputs are lost. Usually the agent has kept them."""
    replicas = record.state.get("replicas", {}).values()
    started, warnings, problem = any("started" in one for one in replicas), [], ""
    if job.spec.outputs and (started or job.attempt > record.first):
        kept = record.state.get("kept")
        if not kept or kept["problem"]:
            kept = login.call("keep", folder=folder)
        problem = kept["problem"]
        if started and not any(one["status"] == "failed" for one in replicas):
            warnings += [f"outputs: the job did not write {name}" for name in kept["missing"]]
    if record.state.get("cause") == "succeeded" and "timeout" in record.state.get("warned", ()):
        # In the host's words. It goes by the time, on which it and the agent may differ a little.
        warned = f"it ended after {job.spec.warn_signal} warned of its timeout"
        warnings.append(f"{warned}, so it may have stopped before its end")
    if job.snapshot and job.verdict and (started or job.attempt > 1):
        own = posixpath.dirname(folder)
        if names := login.call("written", job=own, kept=job.spec.outputs):
            listed = ", ".join(names[:_MAX_NAMED]) + " and more" * (len(names) > _MAX_NAMED)
            warnings.append(
                f"what the job wrote beside its code ({listed}) is on the cluster in {own}/code; "
                "`outputs` would put it in the output folder"
            )
    return {"warnings": warnings, "problem": problem}


def read(
    login: LoginNode, job: Job, path: str, output: str, allocation: str | None
) -> Iterator[bytes]:
    """What is small comes with the first answer, so a sweep's metrics cost one exchange each."""
    found = _ask(login, "look_up", job, path, allocation, output=output)
    if "data" in found:
        return iter([base64.b64decode(found["data"])])
    return login.transfer("send", real=found["real"])


def entries(
    login: LoginNode, job: Job, path: str, output: str, allocation: str | None, limit: int
) -> list[FileEntry]:
    found = _ask(login, "list_folder", job, path, allocation, output=output, limit=limit)
    return [
        FileEntry.from_mode(os.fsdecode(base64.b64decode(name)), *rest)
        for name, *rest in found["entries"]
    ]


def _ask(
    login: LoginNode, method: str, job: Job, path: str, allocation: str | None, **more: object
) -> Any:
    named = any(PurePosixPath(path).is_relative_to(name) for name in job.spec.outputs)
    found = login.call(method, path=path, allocation=allocation if named else None, **more)
    if found.get("fault") == "outside":
        raise InputError(f"{path!r} leads out of the output folder")
    if found.get("fault"):
        raise NotFoundError(f"there is no file or folder {path!r}")
    return found
