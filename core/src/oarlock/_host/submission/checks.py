"""Checks a job against the installed plugins and the queues. Nothing is stored here."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock._contracts.job import JobInterface
from oarlock._contracts.observer import Observer
from oarlock._contracts.plugin import Plugin
from oarlock._contracts.replicated import ReplicatedJob
from oarlock._contracts.runtime import Manifest, RuntimeClient
from oarlock._contracts.variables import without_identity
from oarlock._host.admission.fit import check_nodes, check_queue
from oarlock._host.host import Host
from oarlock._host.inputs import attempt_to_launch
from oarlock._host.store.record import ID_LETTERS, Binding, JobRecord, replace
from oarlock._host.store.sweeps import SweepRecord
from oarlock._host.submission.inspection import check_inspection, inspection_warnings
from oarlock._host.submission.scripts import options_left_behind
from oarlock._model.errors import (
    InputError,
    OarlockError,
    UnavailableError,
    WrongRuntimeError,
    describe,
)
from oarlock._model.job import JobStatus
from oarlock._model.options import Options, parse_options
from oarlock._model.quantity import format_size
from oarlock._model.queue import DEFAULT_QUEUE, QueueInfo
from oarlock._model.spec import JobSpec
from oarlock._model.text import as_text

_ALPHABET = "bcdfghjklmnpqrstvwxz23456789"


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What stands in for a job's folder and its shell.

    The job is from another machine, or else it is a rerun here of a snapshot of `working_dir`.
    It runs as the Unix `account`, on a runtime that can do that.
    """

    snapshot: Path | None
    git_commit: str | None
    capture: Callable[[RuntimeClient], Mapping[str, str]]
    remote: bool = True
    working_dir: str | None = None
    account: str = ""


class Submission:
    """Checks a job as it is constructed, and raises `InputError` if it cannot be stored.

    It finds the queue and runtime, chooses the plugins, lets them add their defaults, and renders
    a first attempt. The results are `job`, `shell_env` and `rendered`. `fields` are its record's.
    For a `sweep`, `job` is only the pattern of the `points` that are stored.

    An `offline` one asks the runtime nothing and cannot be stored. What depends on this home's
    queues or capacity is then only a warning: the file itself is sound. With `any_runtime`, so is
    its need of another kind of runtime, and nothing is then rendered.
    """

    def __init__(
        self,
        host: Host,
        spec: JobSpec,
        warn: Callable[[str], None],
        source: str,
        *,
        offline: bool,
        any_runtime: bool = False,
        origin: Origin | None = None,
        **fields: Any,
    ) -> None:
        self.sweep: SweepRecord | None = None
        self.points: list[JobRecord] = []
        self.earlier: JobRecord | None = None
        self.snapshot_files = spec.snapshot_files
        self.origin = origin
        self.source = source
        self._host = host
        self.warn = warn
        self._offline = offline
        queue = self._find_queue(spec)
        runtime = self.runtime = host.plugins.runtime(queue.runtime)
        self._check_options(spec)
        check_inspection(host, runtime, spec, remote=self.remote)
        for name in host.config.policies.keys() - host.registry.policies.keys():
            host.plugins.require_known_policy(name)
            warn(f"policy {name} is not applied: its plugin did not load; see `oarlock plugins`")
        self.snapshot_limit = runtime.snapshot_limit()
        code = self._uploaded_code(spec, origin) if origin else self._own_code(spec)
        spec = spec.model_copy(update={"runtime": queue.runtime, "queue": queue.name, **code})
        framework = self._framework(spec.framework)
        spec = self.spec = spec.model_copy(update={"framework": framework, "snapshot_files": {}})
        captured = origin.capture(runtime) if origin else runtime.capture_environment()
        identity = (name for cls in host.registry.jobs.values() for name in cls.identity_variables)
        self.shell_env = without_identity(captured, identity)
        now = host.clock()
        self.job = JobRecord(
            **{"id": new_id(spec.name), "user": host.actor, **fields},
            spec=spec,
            binding=self._bind(spec, runtime),
            status=JobStatus.SUSPENDED if spec.suspend else JobStatus.QUEUED,
            submitted_at=now,
            waiting_since=now,
        )
        self._handler = host.plugins.handler(self.job)
        self.rendered: Sequence[Manifest] = ()
        try:
            self.rendered = self._prepare()
        except WrongRuntimeError as error:
            if not any_runtime:
                raise
            self._refuse_unless_offline(error)
        try:
            check_queue(self.job, queue, runtime)
            if not offline:
                check_nodes(self.job, self.job.sizes_with(), runtime.node_capacities())
        except InputError as error:
            self._refuse_unless_offline(error)

    def ask_runtime(self) -> None:
        """Once the job is approved. A runtime that is out of reach refuses nothing."""
        first = replace(self.job, attempt=1, sizes=self.job.sizes_with())
        try:
            with contextlib.suppress(UnavailableError):
                attempt = self._host.attempt(first, self.shell_env)
                for warning in self.runtime.check_submission(attempt, self.rendered):
                    self.warn(warning)
        except InputError as error:
            error.source = self.source
            raise

    @property
    def remote(self) -> bool:
        return bool(self.origin and self.origin.remote)

    @property
    def jobs(self) -> list[JobRecord]:
        return self.points or [self.job]

    def variant(self, spec: JobSpec, **fields: Any) -> JobRecord:
        """Another job, whose `spec` differs too little from this one's to need every check."""
        with self._blaming_the_plugin():
            spec = self.runtime.adapt(self._handler.prepare(spec), lambda _: None)
            return self._with_output(replace(self.job, spec=spec, **fields))

    def render(self, job: JobRecord) -> Sequence[Manifest]:
        role = job.spec.elastic_role
        sizes = job.sizes_with(job.spec.roles[role].replicas if role else None)
        first = replace(job, attempt=1, sizes=sizes)
        with self._blaming_the_plugin():
            return self._handler.render(attempt_to_launch(self._host, first, self.shell_env))

    def _framework(self, name: str) -> str:
        """As its plugin spells it."""
        installed = {cls.framework for cls in self._host.registry.jobs.values()}
        alike = [known for known in installed if known.lower() == name.strip().lower()]
        return alike[0] if len(alike) == 1 else name

    def _own_code(self, spec: JobSpec) -> dict[str, Any]:
        return {
            "working_dir": as_text(absolute_folder(spec.working_dir or ".")),
            "snapshot": self.runtime.ships_code if spec.snapshot is None else spec.snapshot,
        }

    def _uploaded_code(self, spec: JobSpec, origin: Origin) -> dict[str, Any]:
        """Without an upload, a job that would run in place gets an empty snapshot instead."""
        if origin.snapshot is None and spec.snapshot and not self._offline:
            raise InputError("is true, and none was uploaded; upload one first", field="snapshot")
        if origin.snapshot and not origin.snapshot.exists():
            raise InputError("has not been uploaded, or has expired", field="snapshot")
        if origin.snapshot and origin.snapshot.stat().st_size > self.snapshot_limit:
            limit = format_size(self.snapshot_limit)
            raise InputError(f"is larger than this runtime's limit of {limit}", field="snapshot")
        empty = self._host.home.root / "empty"  # for plugins that look into the folder
        empty.mkdir(exist_ok=True)
        wanted = bool(origin.snapshot or spec.snapshot) or not self.runtime.ships_code
        return {"working_dir": origin.working_dir or str(empty), "snapshot": wanted}

    def _refuse_unless_offline(self, error: InputError) -> None:
        if not self._offline:
            raise error
        self.warn(f"it could not be submitted here: {error}")

    def _find_queue(self, spec: JobSpec) -> QueueInfo:
        config, name = self._host.config, spec.queue or DEFAULT_QUEUE
        runtime = spec.runtime or config.default_runtime
        config.check_runtime(runtime, "runtime")
        try:
            queue = self._host.queues.find(name, runtime, "queue")
        except InputError as error:
            self._refuse_unless_offline(error)
            return QueueInfo(name=name, runtime=runtime)
        if spec.runtime and queue.runtime != runtime:
            message = f"{name} is a queue of runtime {queue.runtime}, not of {runtime}; change one"
            raise InputError(message, field="queue")
        return queue

    def _check_options(self, spec: JobSpec) -> None:
        classes = [*self._host.registry.classes()]
        tables = [("options", "job_options_model", spec.options)] + [
            (f"roles.{name}.options", "role_options_model", role.options)
            for name, role in spec.roles.items()
        ]
        for where, attribute, options in tables:
            for name, table in options.items():
                models = [getattr(cls, attribute) for cls in classes if cls.name == name]
                if not models:
                    takers = [cls.name for cls in classes if _takes(cls, attribute)]
                    raise self._host.registry.missing("plugin", name, takers, f"{where}.{name}")
                for model in [model for model in models if model is not Options] or [Options]:
                    parse_options(model, table, f"{where}.{name}")
        for name, table in spec.options.items():
            kind = self._host.registry.observers.get(name)
            if kind and kind.submission_warnings is not Observer.submission_warnings:
                for warning in kind(self._host.plugins.options_of(kind)).submission_warnings(table):
                    self.warn(warning)

    def _bind(self, spec: JobSpec, runtime: RuntimeClient) -> Binding:
        registry, entry = self._host.registry, self._host.config.runtimes[runtime.context.name]
        single = sum(role.bounds[1] for role in spec.roles.values()) == 1
        kind = runtime.job_framework_version("single" if single else "distributed", spec.framework)
        cls = registry.jobs.get(runtime.name, kind)
        if cls is None:
            installed = [plugin.framework for plugin in registry.jobs.list(runtime.name).values()]
            raise registry.missing("framework", spec.framework, installed, "framework")
        return Binding(
            runtime_type=runtime.name,
            options=entry.model_dump(mode="json", include=set(entry.model_extra or ())),
            pinned={} if self._offline else runtime.pinned_options(),
            kind=kind,
            gang_scheduler=self._choose_gang(runtime),
            replicated=issubclass(cls, ReplicatedJob),
            runtime_restarts="restarts" in runtime.capabilities,
            **self._account(runtime, cls),
        )

    def _account(self, runtime: RuntimeClient, kind: type[JobInterface]) -> dict[str, Any]:
        name = self.origin.account if self.origin else ""
        if not name or (parent := runtime.accounts_folder()) is None:
            return {}
        if not issubclass(kind, ReplicatedJob):
            message = f"{kind.framework} starts its own processes, so they cannot run as {name}"
            raise InputError(message, field="framework")
        return {"account": name, "account_folder": str(account_folder(self._host, name, parent))}

    def _choose_gang(self, runtime: RuntimeClient) -> str:
        *preferred, last = self._host.plugins.gang_choices(runtime)
        for name in preferred:
            try:
                return self._checked_gang(runtime, name)
            except InputError as error:
                self.warn(f"not using the gang scheduler {name}: {error}")
        return self._checked_gang(runtime, last)

    def _checked_gang(self, runtime: RuntimeClient, name: str) -> str:
        gang = self._host.plugins.gang(runtime, name)
        if not self._offline:
            gang.check()
        return name

    def _prepare(self) -> Sequence[Manifest]:
        """Have the plugins add their defaults, and render a first attempt to find its faults."""
        handler, runtime = self._handler, self.runtime
        with self._blaming_the_plugin():
            spec = runtime.adapt(handler.prepare(self.job.spec), self.warn)
            self.job = replace(self.job, spec=spec, log_files=_has_log_files(handler))
            for warning in (*runtime.validate(spec), *handler.submission_warnings(spec)):
                self.warn(warning)
            for warning in options_left_behind(spec, runtime.name, self._host.registry.runtimes):
                self.warn(warning)
            for warning in inspection_warnings(self._host, spec):
                self.warn(warning)
            if spec.outputs and "outputs" not in runtime.capabilities:
                message = f"a {runtime.name} runtime cannot keep them; write to $OARLOCK_OUTPUT_DIR"
                raise InputError(message, field="outputs")
            if self.job.after and type(runtime).input_dir is RuntimeClient.input_dir:
                self.warn(f"a {runtime.name} runtime does not set OARLOCK_INPUT_DIR")
            self.job = self._with_output(self.job)
        return self.render(self.job)

    def _with_output(self, job: JobRecord) -> JobRecord:
        attempt = self._host.attempt(job)
        output = self.runtime.output_dir(attempt)
        location = self.runtime.output_location(replace(attempt, output_dir=output))
        home = location != output and location == str(attempt.output_folder)
        described = None if home or location == output else location
        if output and output.startswith(f"{self._host.home.jobs}/"):
            output = os.path.relpath(output, attempt.folder)
        return replace(job, output_dir=output, outputs_come_home=home, output_location=described)

    @contextlib.contextmanager
    def _blaming_the_plugin(self) -> Iterator[None]:
        try:
            yield
        except OarlockError:
            raise
        except (Exception, SystemExit) as error:
            name = self._handler.name
            raise OarlockError(f"the {name} plugin failed: {describe(error)}") from error


def account_folder(host: Host, name: str, parent: Path) -> Path:
    """The account's, which then exists."""
    from oarlock._files import accounts

    accounts.find(name)
    if (parent := parent.resolve()).is_relative_to(host.home.root.resolve()):
        raise InputError("must lie outside the home", field="accounts_folder")
    try:
        accounts.make_folder(name, parent / name)
    except OSError as error:
        message = f"cannot make {error.filename}: {error.strerror}"
        raise InputError(message, field="accounts_folder") from None
    return parent / name


def absolute_folder(working_dir: str | Path) -> str:
    try:
        return os.path.abspath(working_dir)
    except FileNotFoundError:
        message = "the current directory has been deleted; change to one that exists"
        raise InputError(message, field="working_dir") from None


def _has_log_files(handler: JobInterface) -> bool:
    """Whether neither the framework nor the runtime has its own way to read logs."""
    own = type(handler).get_log, type(handler.runtime).read_log
    return own == (ReplicatedJob.get_log, RuntimeClient.read_log)


def _takes(cls: type[Plugin], attribute: str) -> bool:
    return getattr(cls, attribute) is not Options


def new_id(name: str) -> str:
    """A DNS label, short enough to be part of other names."""
    stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")[:16].rstrip("-")
    suffix = "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in os.urandom(ID_LETTERS))
    return f"{stem or 'job'}-{suffix}"
