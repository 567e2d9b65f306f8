"""The hooks. All but the last only register classes; the configuration chooses among them.

A registering hook is called once in each process that needs plugins. If it raises, its whole
plugin is disabled and `oarlock plugins` shows why.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import click

    from oarlock._contracts.gang import GangScheduler
    from oarlock._contracts.inspector import Inspector
    from oarlock._contracts.job import JobInterface
    from oarlock._contracts.observer import JobEvent, Observer
    from oarlock._contracts.policy import Policy
    from oarlock._contracts.queue import QueueInterface
    from oarlock._contracts.reader import JobReader
    from oarlock._contracts.remote import Remote
    from oarlock._contracts.runtime import RuntimeClient
    from oarlock._contracts.sweeper import Sweeper
    from oarlock._contracts.verb import Verb

# The plugin API versions that this release can load. Additions keep the number.
SUPPORTED_APIS = (1,)

hookspec = pluggy.HookspecMarker("oarlock")
hookimpl = pluggy.HookimplMarker("oarlock")
"""The decorator that marks a plugin's function as a hook, such as `oarlock_jobs`."""


@hookspec
def oarlock_jobs() -> Sequence[type[JobInterface]]:
    """Frameworks, each under its `runtime_type` and `framework_version`."""
    raise NotImplementedError


@hookspec
def oarlock_queues() -> Sequence[type[QueueInterface]]:
    """Queue plugins, each under its `runtime_type` and `framework_version`."""
    raise NotImplementedError


@hookspec
def oarlock_gang_schedulers() -> Sequence[type[GangScheduler]]:
    """Gang schedulers, for a runtime's `gang_scheduler`."""
    raise NotImplementedError


@hookspec
def oarlock_runtimes() -> Sequence[type[RuntimeClient]]:
    """Runtimes, for a runtime's `type`."""
    raise NotImplementedError


@hookspec
def oarlock_policies() -> Sequence[type[Policy]]:
    """Policies, for `[policies.NAME]`."""
    raise NotImplementedError


@hookspec
def oarlock_readers() -> Sequence[type[JobReader]]:
    """Readers of other job-file formats."""
    raise NotImplementedError


@hookspec
def oarlock_sweepers() -> Sequence[type[Sweeper]]:
    """Readers of a job's `sweep`. The first that is loaded is used."""
    raise NotImplementedError


@hookspec
def oarlock_inspectors() -> Sequence[type[Inspector]]:
    """Watchers of running attempts. The first that is loaded is used."""
    raise NotImplementedError


@hookspec
def oarlock_remotes() -> Sequence[type[Remote]]:
    """Server protocols. The first that is loaded is spoken to `$OARLOCK_SERVER`."""
    raise NotImplementedError


@hookspec
def oarlock_commands() -> Sequence[click.Command]:
    """Subcommands of `oarlock`. `click.pass_obj` gives them the `Client`."""
    raise NotImplementedError


@hookspec
def oarlock_verbs() -> Sequence[type[Verb]]:
    """Operations for `Client.call`, which also work through a server."""
    raise NotImplementedError


@hookspec
def oarlock_observers() -> Sequence[type[Observer]]:
    """Observers of jobs' events."""
    raise NotImplementedError


@hookspec
def oarlock_job_event(event: JobEvent, options: Mapping[str, Any]) -> None:
    """The short form of an `Observer` that is named after its entry point and never retried.

    `options` is the configuration's `[options.NAME]`, unchecked. Leave out what you do not need.
    """
