"""Passes `forecast` and `history` on to a gang scheduler that chooses nodes, such as placement."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from oarlock._client.connection import Connection
from oarlock._contracts.gang import GangScheduler
from oarlock._host.host import Host
from oarlock._host.submission.further_files import with_further_files
from oarlock._host.submission.job_files import JobLike, read_jobs, runtime_of
from oarlock._model.attempt import Job
from oarlock._model.errors import InputError
from oarlock._model.spec import JobSpec


def forecast(
    connection: Connection, jobs: Iterable[JobLike], overrides: Mapping[str, Any], **how: Any
) -> list[Mapping[str, Any]]:
    host, warn = connection.current_host(), cache(connection.warn)
    jobs = with_further_files(jobs, lambda: host.registry)
    specs = [s for job in jobs for s in read_jobs(host, job, overrides, warn, lambda s, *_: s)]
    return forecast_specs(host, specs, warn, **how)


def forecast_specs(
    host: Host,
    specs: Sequence[JobSpec],
    warn: Callable[[str], None],
    listing: Any,
    strategy: str | None,
) -> list[Mapping[str, Any]]:
    runtimes, jobs = sorted({runtime_of(host, spec) for spec in specs}), list[Job]()
    if len(runtimes) > 1 and listing is None:
        message = f"the jobs are for runtimes {' and '.join(runtimes)}; choose one"
        raise InputError(message, field="runtime")
    for spec in specs:
        spec = host.plugins.runtime(runtimes[0]).adapt(spec, warn) if listing is None else spec
        sizes = {name: role.replicas for name, role in spec.roles.items()}
        folder = host.home.job_folder(f"forecast-{len(jobs)}")
        jobs.append(
            Job(id=folder.name, spec=spec, attempt=1, sizes=sizes, folder=folder, user=host.actor)
        )
    scheduler = _scheduler(host, runtimes[0] if len(runtimes) == 1 else None)
    return [*scheduler.forecast(jobs, listing, strategy)]


def history(
    connection: Connection, runtime: str | None, with_forecasts: bool, **page: Any
) -> list[Mapping[str, Any]]:
    scheduler = _scheduler(connection.host, runtime)
    if type(scheduler).history is GangScheduler.history:
        raise InputError(f"the gang scheduler {scheduler.name} keeps no history")
    return [*scheduler.history(forecasts=with_forecasts, **page)]


def _scheduler(host: Host, runtime_name: str | None) -> GangScheduler:
    """The runtime's own gang scheduler if it forecasts; else any that does."""
    runtime = host.plugins.runtime(runtime_name or host.config.default_runtime)
    installed = host.registry.gang_schedulers
    for name in [*host.plugins.gang_choices(runtime), *installed]:
        if name in installed and installed[name].forecast is not GangScheduler.forecast:
            return host.plugins.gang(runtime, name)
    raise InputError("no installed plugin places jobs; install plugins/placement")
