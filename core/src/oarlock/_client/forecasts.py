"""Finds the gang scheduler that can say where jobs would go, and describes jobs to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.runtime import Manifest
from oarlock._host.host import Host
from oarlock._model.errors import InputError
from oarlock._model.job import Job
from oarlock._model.spec import JobSpec


def forecast(
    host: Host,
    specs: Sequence[JobSpec],
    listing: Sequence[Manifest] | None,
    strategy: str | None,
    warn: Callable[[str], None],
) -> list[Mapping[str, Any]]:
    runtimes = sorted({runtime_of(host, spec) for spec in specs})
    if len(runtimes) > 1 and listing is None:
        message = f"the jobs are for runtimes {' and '.join(runtimes)}; choose one"
        raise InputError(message, field="runtime")
    if listing is None and specs:
        specs = [host.runtime(runtimes[0]).adapt(spec, warn) for spec in specs]
    attempts = [first_attempt(host, spec, n) for n, spec in enumerate(specs)]
    scheduler = forecaster(host, runtimes[0] if len(runtimes) == 1 else None)
    return [*scheduler.forecast(attempts, listing, strategy)]


def forecaster(host: Host, runtime_name: str | None) -> GangScheduler:
    """The runtime's own gang scheduler if it forecasts; else any that does."""
    runtime = host.runtime(runtime_name or host.config.default_runtime)
    installed = host.registry.gang_schedulers
    for name in [*host.gang_choices(runtime), *installed]:
        if name in installed and installed[name].forecast is not GangScheduler.forecast:
            return host.gang(runtime, name)
    raise InputError("no installed plugin places jobs; install plugins/placement")


def runtime_of(host: Host, spec: JobSpec) -> str:
    default = host.config.default_runtime
    if spec.runtime or not spec.queue:
        return spec.runtime or default
    homes = {queue.runtime for queue in host.queues.settings() if queue.name == spec.queue}
    return default if default in homes else min(homes, default=default)


def first_attempt(host: Host, spec: JobSpec, number: int) -> Job:
    job_id = f"forecast-{number}"
    return Job(
        id=job_id,
        spec=spec,
        attempt=1,
        sizes={name: role.replicas for name, role in spec.roles.items()},
        folder=host.home.job_folder(job_id),
        user=host.actor,
    )
