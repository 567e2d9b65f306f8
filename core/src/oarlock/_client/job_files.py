"""From a file, a mapping or a `JobSpec`, with overrides, to checked submissions."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from oarlock._files.documents import Source
from oarlock._host.host import Host
from oarlock._host.submission import Submission, absolute_folder
from oarlock._model.errors import InputError, OarlockError, describe, quote
from oarlock._model.options import parse_options
from oarlock._model.queue import DEFAULT_QUEUE
from oarlock._model.resources import Resources
from oarlock._model.spec import JobSpec
from oarlock._plugins.registry import Registry

JobLike: TypeAlias = JobSpec | Mapping[str, Any] | str | os.PathLike[str]
"""A job, its keys, or the path of a job file."""

_T = TypeVar("_T")
_PER_ROLE = ("replicas", "processes", "resources")


def check_jobs(
    host: Host,
    job: JobLike,
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
    *,
    offline: bool,
    any_runtime: bool = False,
) -> list[Submission]:
    def check(spec: JobSpec, warn_here: Callable[[str], None], name: str) -> Submission:
        return Submission(host, spec, warn_here, name, offline=offline, any_runtime=any_runtime)

    return read_jobs(host, job, overrides, warn, check)


def read_jobs(
    host: Host | Registry,
    job: JobLike,
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
    then: Callable[[JobSpec, Callable[[str], None], str], _T],
) -> list[_T]:
    """`then` gets each job, a `warn` and the file's name. A remote client has only a registry."""
    source = None
    if isinstance(job, str | os.PathLike):
        source = Source.read(os.fspath(job))
    name = source.name if source else ""
    registry, known = (host.registry, host) if isinstance(host, Host) else (host, None)
    with about_file(name, warn) as warn_here:
        if source:
            specs = [_parse(source, keys) for keys in _read(registry, source, warn_here)]
        else:
            keys = job.model_dump(exclude_unset=True) if isinstance(job, JobSpec) else job
            specs = [parse_options(JobSpec, dict(keys) if isinstance(keys, Mapping) else keys)]
        specs = [override(known, spec, overrides, warn_here) for spec in specs]
        return [then(spec, warn_here, name) for spec in specs]


@contextlib.contextmanager
def about_file(name: str, warn: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """Errors inside name the file, and so does the `warn` that this yields."""
    try:
        yield lambda message: warn(f"{name}: {message}" if name else message)
    except InputError as error:
        error.source = error.source or name
        raise


def _read(registry: Registry, source: Source, warn: Callable[[str], None]) -> Sequence[object]:
    for name, reader in registry.readers.items():
        try:
            jobs = reader().read(source, warn)
        except OarlockError:
            raise
        except Exception as error:
            warn(f"the {name} reader failed, and was skipped: {describe(error)}")
            continue
        if jobs is not None:
            return jobs
    documents = source.documents()
    if not documents:
        raise InputError('is empty; a job needs a role, as in [roles.worker] command = "..."')
    return documents


def _parse(source: Source, document: object) -> JobSpec:
    if not isinstance(document, Mapping):
        raise InputError(f"expected a table of keys such as roles, found {quote(document)}")
    if "kind" in document and "roles" not in document:
        raise InputError(f"no installed plugin reads {quote(document['kind'])}", field="kind")
    # Keys that start with x- are for YAML anchors, and $schema is for editors.
    keys = {k: v for k, v in document.items() if not k.startswith("x-") and k != "$schema"}
    if source.path and keys.get("name") is None:
        keys["name"] = source.path.stem
    spec = parse_options(JobSpec, keys)
    folder = source.path.parent if source.path else Path()
    working_dir = absolute_folder(folder / os.path.expanduser(spec.working_dir or ""))
    return spec.model_copy(update={"working_dir": working_dir})


def override(
    host: Host | None, spec: JobSpec, overrides: Mapping[str, Any], warn: Callable[[str], None]
) -> JobSpec:
    if not overrides:
        return spec
    keys = spec.model_dump()
    for key, value in overrides.items():
        if key in ("env", "labels", "annotations"):
            keys[key] = {**keys[key], **value}
        elif key not in _PER_ROLE:
            keys[key] = value
    for name, role in keys["roles"].items():
        role["resources"] |= Resources(overrides.get("resources")).quantities()
        role["env"] = {k: v for k, v in role["env"].items() if k not in overrides.get("env", ())}
        if "image" in overrides:
            role["image"] = None
        if name == _main_role(spec, overrides):
            role |= {key: overrides[key] for key in ("replicas", "processes") if key in overrides}
    if "queue" in overrides and "runtime" not in overrides and keys["queue"] != DEFAULT_QUEUE:
        keys["runtime"] = None
    elif host and "runtime" in overrides and "queue" not in overrides:
        homes = {queue.runtime for queue in host.queues.settings() if queue.name == spec.queue}
        if homes and keys["runtime"] not in homes and keys["runtime"] in host.config.runtimes:
            warn(
                f"queue {spec.queue} belongs to runtime {min(homes)}; "
                f"using the default queue of {keys['runtime']} instead"
            )
            keys["queue"] = None
    return parse_options(JobSpec, keys)


def _main_role(spec: JobSpec, overrides: Mapping[str, Any]) -> str | None:
    """The role that an override of `replicas` or `processes` means."""
    if len(spec.roles) == 1:
        return next(iter(spec.roles))
    if "worker" not in spec.roles and overrides.keys() & {"replicas", "processes"}:
        raise InputError("has several roles and no worker; set their sizes there", field="roles")
    return "worker"
