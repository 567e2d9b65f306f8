"""From a file, a mapping or a `JobSpec`, with overrides, to the jobs that they ask for."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from oarlock._contracts.reader import JobReader, ReaderContext
from oarlock._files import misplaced
from oarlock._files.batch_scripts import has_directives
from oarlock._files.documents import Source
from oarlock._host.host import Host
from oarlock._host.submission.checks import absolute_folder
from oarlock._host.submission.further_files import JobFile
from oarlock._host.submission.lint import lint
from oarlock._host.submission.overrides import override
from oarlock._host.submission.requests import Request
from oarlock._model.errors import InputError, OarlockError, describe, quote
from oarlock._model.job import FrameworkVersion
from oarlock._model.options import Options, parse_options
from oarlock._model.spec import JobSpec, RoleSpec
from oarlock._plugins.names import how_to_install
from oarlock._plugins.registry import Registry

JobLike: TypeAlias = JobSpec | Mapping[str, Any] | str | os.PathLike[str]
"""A job, its keys, or the path of a job file."""

_T = TypeVar("_T")
_Part = TypeVar("_Part", JobSpec, RoleSpec)


def read_requests(
    host: Host,
    job: JobLike,
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
    *,
    offline: bool = True,
) -> list[Request]:
    def request(spec: JobSpec, warn_here: Callable[[str], None], name: str) -> Request:
        return Request(spec=spec, warn=warn_here, source=name)

    return read_jobs(host, job, overrides, warn, request, offline=offline)


def read_jobs(
    host: Host | Registry,
    job: JobLike,
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
    build: Callable[[JobSpec, Callable[[str], None], str], _T],
    count: Callable[[JobSpec], int] | None = None,
    *,
    offline: bool = True,
) -> list[_T]:
    """Read each job, apply the overrides, and return `build(spec, warn, file name)` for it.

    A remote client has no host, so it passes a registry, and its own way to `count` GPUs.
    """
    source, further = None, tuple[Source, ...]()
    if isinstance(job, JobFile):
        source, further = job.source, job.further
    elif isinstance(job, str | os.PathLike):
        source = Source.read(os.fspath(job))
    name = source.name if source else ""
    known = host if isinstance(host, Host) else None
    with about_file(name, warn) as warn_here:
        if source:
            lookup = partial(_lookup, known, overrides) if known else None
            context = ReaderContext(further=further, lookup=lookup, offline=offline)
            found = _read(host, source, warn_here, context)
            specs = [_parse(source, keys, warn_here) for keys in found]
        else:
            keys = job.model_dump(exclude_unset=True) if isinstance(job, JobSpec) else job
            specs = [parse_options(JobSpec, dict(keys) if isinstance(keys, Mapping) else keys)]
        names = {spec.name for spec in specs}
        if "name" in overrides and any(names & {*s.after, *s.after_any} - {s.name} for s in specs):
            raise InputError("its jobs name each other; rename them in the file", field="--name")
        count = partial(count_gpus, known) if known else count
        specs = [override(known, spec, overrides, warn_here, count) for spec in specs]
        if known:  # a server may have runtimes that this machine lacks
            specs = [_without_absent_runtimes(known.registry, spec, warn_here) for spec in specs]
        for spec in specs:
            lint(spec, warn_here)
        return [build(spec, warn_here, name) for spec in specs]


def _lookup(
    host: Host, overrides: Mapping[str, Any], kind: FrameworkVersion, name: str, queue: str | None
) -> Mapping[str, Any] | None:
    place = {"runtime": overrides.get("runtime"), "queue": overrides.get("queue", queue)}
    spec = parse_options(JobSpec, {**place, "roles": {"worker": {}}})
    return host.plugins.runtime(runtime_of(host, spec)).get(kind, name)


def _without_absent_runtimes(
    registry: Registry, spec: JobSpec, warn: Callable[[str], None]
) -> JobSpec:
    """A job that has options for a cluster still runs where that runtime is not installed."""
    named = set(spec.options).union(*(role.options for role in spec.roles.values()))
    for name in sorted(named - registry.runtimes.keys()):
        if how_to_install("runtime type", name) and name.islower():
            warn(f"options.{name}: is left out, as no {name} runtime is installed")
            roles = {key: _without(role, name) for key, role in spec.roles.items()}
            spec = _without(spec, name).model_copy(update={"roles": roles})
    return spec


def _without(part: _Part, name: str) -> _Part:
    options = {key: table for key, table in part.options.items() if key != name}
    return part.model_copy(update={"options": options})


def require_one(specs: Sequence[JobSpec], file: JobLike, *, or_related: bool) -> None:
    """With `or_related`, a sweep or a file of jobs with dependencies will do too."""
    source = os.fspath(file) if isinstance(file, str | os.PathLike) else ""
    if len(specs) != 1 and not (or_related and any(s.after or s.after_any for s in specs)):
        raise InputError(f"holds {len(specs)} jobs; submit them instead", source=source)
    if specs[0].sweep is not None and not or_related:
        raise InputError("is a sweep of several jobs; use submit_all", source=source)


def is_job_file(script: str, load_plugins: Callable[[], Registry]) -> bool:
    """Whether a file that looks like a script is, or asks to be read as, a job."""
    try:
        source = Source.read(script)
    except InputError:
        return False
    if has_directives(source.text) or script.endswith(".py"):
        return has_directives(source.text)
    try:
        jobs = _read(load_plugins(), source, lambda _: None, ReaderContext())
    except OarlockError:  # a job file with a mistake must not be handed to a shell
        return not (source.text.startswith("#!") or script.endswith(".sh")) and _has_roles(source)
    return all(isinstance(job, Mapping) and job.keys() & {"roles", "kind"} for job in jobs)


def _has_roles(source: Source) -> bool:
    return bool(re.search(r"(?m)^\W*(roles|kind|jobs)\b", source.text))


def runtime_of(host: Host, spec: JobSpec) -> str:
    default = host.config.default_runtime
    if spec.runtime or not spec.queue:
        return spec.runtime or default
    runtimes = {queue.runtime for queue in host.queues.settings() if queue.name == spec.queue}
    return default if default in runtimes else min(runtimes, default=default)


def count_gpus(host: Host, spec: JobSpec) -> int:
    return host.plugins.runtime(runtime_of(host, spec)).max_gpus()


@contextlib.contextmanager
def about_file(name: str, warn: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
    """Errors inside name the file, and so does the `warn` that this yields."""
    try:
        yield lambda message: warn(f"{name}: {message}" if name else message)
    except InputError as error:
        error.source = error.source or name
        raise


def _read(
    host: Host | Registry, source: Source, warn: Callable[[str], None], context: ReaderContext
) -> Sequence[object]:
    registry = host.registry if isinstance(host, Host) else host

    def make(reader: type[JobReader]) -> JobReader:
        if isinstance(host, Host) and reader.options_model is not Options:
            return reader(host.plugins.options_of(reader))
        return reader()

    for name, reader in registry.readers.items():
        try:
            jobs = make(reader).read_with(source, warn, context)
        except OarlockError:
            raise
        except Exception as error:
            warn(f"the {name} reader failed, and was skipped: {describe(error)}")
            continue
        if jobs is not None:
            return jobs
    if has_directives(source.text) and not _has_roles(source):
        plainly = shlex.join(["python" if source.name.endswith(".py") else "bash", source.name])
        raise InputError(
            "is a Slurm script, which no installed plugin reads; to run it and ignore its #SBATCH "
            f"lines, write: -- {plainly}"
        )
    documents = source.documents()
    if not documents:
        raise InputError('is empty; a job needs a role, as in [roles.worker] command = "..."')
    return [job for document in documents for job in _listed(document)]


def _listed(document: Any) -> list[object]:
    """TOML has one document, so it lists several jobs as `[[jobs]]`. They share its other keys."""
    if not (isinstance(document, Mapping) and "jobs" in document and "kind" not in document):
        return [document]
    jobs, shared = document["jobs"], {k: v for k, v in document.items() if k != "jobs"}
    if not (isinstance(jobs, list) and jobs and all(isinstance(job, dict) for job in jobs)):
        raise InputError("expected a list of jobs; in TOML, begin each with [[jobs]]", field="jobs")
    return [_merged(shared, job) for job in jobs]


def _merged(shared: Any, own: Any, key: str = "") -> Any:
    if not (isinstance(shared, dict) and isinstance(own, dict)) or key == "sweep":
        return own
    return shared | {name: _merged(shared.get(name), value, name) for name, value in own.items()}


def _parse(source: Source, document: object, warn: Callable[[str], None]) -> JobSpec:
    if not isinstance(document, Mapping):
        raise InputError(f"expected a table of keys such as roles, found {quote(document)}")
    if "kind" in document and "roles" not in document:
        hint = (
            f"for Kubeflow's, Volcano's and Paddle's kinds, {how_to_install('reader', 'manifests')}"
        )
        raise InputError(
            f"no installed plugin reads {quote(document['kind'])}; {hint}", field="kind"
        )
    if "roles" not in document and document.keys() & {"runtimes", "queues", "default_runtime"}:
        raise InputError(
            "is a configuration, not a job; check it with `oarlock validate JOB --config FILE`"
        )
    # Keys that start with x- are for YAML anchors, and $schema is for editors.
    keys = {k: v for k, v in document.items() if not k.startswith("x-") and k != "$schema"}
    if source.path and keys.get("name") is None:
        keys["name"] = source.path.stem
    misplaced.check_job(keys, warn)
    spec = parse_options(JobSpec, keys)
    folder = source.path.parent if source.path else Path()
    working_dir = absolute_folder(folder / os.path.expanduser(spec.working_dir or ""))
    return spec.model_copy(update={"working_dir": working_dir})
