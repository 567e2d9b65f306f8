"""Which jobs a command is about: those it names, those that flags select, or the newest."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from oarlock._cli import output
from oarlock._cli.parameters import complete_job, label_option, status_option
from oarlock._cli.verdicts import sweep_name
from oarlock._client.client import Client
from oarlock._model.errors import NotFoundError
from oarlock._model.info import JobInfo
from oarlock._model.job import JobStatus

LIVE = [status for status in JobStatus if not status.final]


def selection_options(function: Callable[..., None]) -> Callable[..., None]:
    """Gives `jobs`, `statuses`, `labels` and `everything`, for `select`."""
    for option in (
        click.option("-a", "--all", "everything", is_flag=True, help="Every job of yours."),
        label_option,
        status_option,
        click.argument("jobs", metavar="[JOB]...", nargs=-1, shell_complete=complete_job),
    ):
        function = option(function)
    return function


def select(
    client: Client,
    jobs: Sequence[str],
    *,
    among: Sequence[JobStatus] = (),
    statuses: Sequence[str] = (),
    labels: Any = None,
    everything: bool = False,
    replaced: bool = False,
) -> list[JobInfo]:
    """All are found first, so that a mistyped name changes none of them.

    Flags choose only `among` these statuses, and on a server only the caller's own jobs.
    A sweep stands for those of its points; with `replaced`, also for those that were rerun.
    """
    if bool(jobs) == bool(statuses or labels or everything):
        raise click.UsageError("name the jobs, or else select them with --label, --status or --all")
    if jobs:
        return _named(client, jobs, among, replaced)
    wanted = [s for s in among or JobStatus if s in statuses or not statuses]
    owner = client._owner()
    found = client.list(statuses=wanted, labels=labels, user=owner, limit=None) if wanted else []
    found = [job for job in found if owner in (None, job.user)]  # not a name in another case
    return [job for job in found[::-1] if replaced or not (job.point and job.point.replaced)]


def in_stopping_order(jobs: Sequence[JobInfo]) -> list[str]:
    """Queued ones lead, or they would start with the resources that the others free."""
    return [*{job.id: None for job in sorted(jobs, key=lambda job: job.status != "queued")}]


def named_or_newest(client: Client, job: str | None) -> JobInfo:
    if job is not None:
        return client.status(job)
    owner = client._owner()
    for newest in client.list(user=owner, limit=1):
        if owner in (None, newest.user):
            return newest
    raise NotFoundError("there is no job yet")


def _named(
    client: Client, words: Sequence[str], among: Sequence[JobStatus], replaced: bool
) -> list[JobInfo]:
    meant = [(word, client.jobs(word, replaced=replaced)) for word in words]
    found = [
        job
        for _, jobs in meant
        for job in jobs
        if len(jobs) == 1 or job.status in (among or [*JobStatus])
    ]
    chosen = {job.id for _, jobs in meant for job in jobs}
    for word, (job, *_) in {word: jobs for word, jobs in meant if jobs}.items():
        if job.point and word == sweep_name(job):
            sweeps = [one for one in client.sweeps(limit=0) if one.name == word]
            if others := [f"{s.id} ({s.status})" for s in sweeps if s.id != job.point.sweep]:
                newest = job.point.sweep
                output.say(f"{word} means the newest, {newest}, and not {', '.join(others)}")
        elif word == job.name != job.id:
            live = client.list(statuses=LIVE, name=word, limit=len(chosen) + 10)
            if others := [f"{one.id} ({one.status})" for one in live if one.id not in chosen]:
                output.say(f"{word} means the newest, {job.id}, and not {', '.join(others)}")
    return found
