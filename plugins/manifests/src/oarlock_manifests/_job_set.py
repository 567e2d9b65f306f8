"""JobSet. Its Jobs are one gang, but those that others wait for are earlier jobs of a pipeline."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock import InputError
from oarlock_manifests._batch import MAX_RETRIES, BatchJob, job_labels, set_retries
from oarlock_manifests._draft import MAX_REPLICAS, Draft
from oarlock_manifests._fields import Fields, wrong
from oarlock_manifests._host_names import Hosts, replace_hosts
from oarlock_manifests._references import variable
from oarlock_manifests._template import INDEX_KEY, Template

_PREFIX = "jobset.sigs.k8s.io/"
_COUNTS_ON = re.compile(r"job-(global|group)-index")
_MAX_REPLICATED_JOBS = 64


@dataclass
class ReplicatedJob:
    """`copies` of a Job, which are the `roles` of `draft`. `stage` is that draft's place."""

    name: str
    path: str
    copies: int
    batch: BatchJob
    group: str
    needs: dict[str, str]
    draft: Draft
    stage: int = 0
    roles: list[str] = field(default_factory=list)

    @property
    def templates(self) -> list[Template]:
        return [self.draft.roles[role] for role in self.roles]

    def place_of(self, copy: int) -> tuple[str, int]:
        """The role of that Job's pods, and the index of the first."""
        return (self.roles[copy], 0) if len(self.roles) > 1 else (self.roles[0], copy)


def job_set(draft: Draft, spec: Fields) -> None:
    read_job_set(draft, spec, {}, "")


def read_job_set(
    draft: Draft, spec: Fields, roles: Mapping[str, str], container: str
) -> dict[str, ReplicatedJob]:
    """`roles` has other names for some replicated jobs, and `container` is the main one's name."""
    draft.keys["framework"] = "command"
    draft.read_lifetime(spec)
    if spec.rest.get("managedBy") == f"{_PREFIX}jobset-controller":
        spec.discard("managedBy")
    jobs = _replicated_jobs(draft, spec)
    stages = _stages(draft, spec, jobs)
    for job in jobs.values():
        job.draft = stages[job.stage]
        _name_roles(job, roles.get(job.name))
    network = spec.table("network")
    network.discard("enableDNSHostnames", "publishNotReadyAddresses")  # Oarlock's always resolve
    subdomain = network.text("subdomain") or draft.name
    hosts = [
        Hosts(
            f"{draft.name}-{job.name}-{n}", job.draft, *job.place_of(n), job.batch.size, subdomain
        )
        for job in jobs.values()
        for n in range(job.copies)
    ]
    coordinator = _coordinator(spec.table("coordinator"), jobs)
    policy = spec.table("failurePolicy")
    restarts, ends_it = _failure_policy(draft, policy)
    for job in jobs.values():
        _add(job, [*jobs.values()], coordinator, container)
        alone = sum(other.draft is job.draft for other in jobs.values()) == 1
        _deadline(job, alone=alone, restarts=restarts)
    claims = spec.tables("volumeClaimPolicies")
    for stage in stages:
        own = [job.batch for job in jobs.values() if job.draft is stage]
        _restarts(stage, own, restarts, ends_it, policy)
        replace_hosts(stage, hosts)
    _claims(draft, claims, jobs)
    _success_policy(draft, spec.table("successPolicy"), jobs)
    for key in [key for key in draft.keys["annotations"] if key.startswith(f"alpha.{_PREFIX}")]:
        draft.warn(f"annotations.{key}", "has no effect: pods are placed by the runtime")
    return jobs


def _replicated_jobs(draft: Draft, spec: Fields) -> dict[str, ReplicatedJob]:
    jobs: dict[str, ReplicatedJob] = {}
    listed = spec.tables("replicatedJobs")
    if len(listed) > _MAX_REPLICATED_JOBS:
        message = f"has {len(listed)} entries; the limit is {_MAX_REPLICATED_JOBS}"
        raise InputError(message, field=spec.at("replicatedJobs"))
    for each in listed:
        name, copies = each.text("name"), each.number("replicas", 0, MAX_REPLICAS)
        if not re.fullmatch(r"[\w.-]{1,63}", name) or name in jobs:
            raise wrong(name, "a name of its own", each.at("name"))
        template = each.table("template")
        batch = BatchJob.read(template.table("spec"), "Indexed")
        if copies == 0 or not batch.size:
            for fields in (each, template, batch.spec):
                fields.hand_over()
            draft.warn(each.path, "has no pods, so it is left out")
            continue
        metadata = template.table("metadata")
        metadata.discard("name", "namespace", "creationTimestamp")
        draft.read_labels(metadata)
        needs = {
            need.text("name"): need.choice("status", ("Ready", "Complete"))
            for need in each.tables("dependsOn")
        }
        for unknown in needs.keys() - jobs.keys():
            raise wrong(unknown, "an earlier replicated job that has pods", each.at("dependsOn"))
        group = each.text("groupName") or "default"
        jobs[name] = ReplicatedJob(name, each.path, copies or 1, batch, group, needs, draft)
    if not jobs:
        raise InputError("is required; add one that has pods", field=spec.at("replicatedJobs"))
    if (total := sum(job.copies for job in jobs.values())) > MAX_REPLICAS:
        raise InputError(f"has {total} Jobs; the limit is {MAX_REPLICAS}", field=spec.path)
    return jobs


def _stages(draft: Draft, spec: Fields, jobs: Mapping[str, ReplicatedJob]) -> list[Draft]:
    """A Job comes after those that must complete first, and runs with those that must be ready."""
    together = "they start together, so a pod must wait for its peers by itself"
    order = spec.table("startupPolicy").choice("startupPolicyOrder", ("InOrder", "AnyOrder"))
    if order == "InOrder" and len(jobs) > 1:
        draft.warn(spec.at("startupPolicy"), f"is left out: {together}")
    edges = [(job, jobs[name], how) for job in jobs.values() for name, how in job.needs.items()]
    for _ in range(2 * len(jobs)):
        for job, needed, status in edges:
            job.stage = max(job.stage, needed.stage + (status == "Complete"))
            if status != "Complete":
                needed.stage = job.stage
    for job, needed, status in edges:
        if status != "Complete":
            draft.warn(f"{job.path}.dependsOn", f"does not wait for {needed.name}: {together}")
        elif job.stage <= needed.stage or job.stage >= len(jobs):
            message = f"needs {needed.name} to complete, but both must run with the same pods"
            raise InputError(f"{message}; split the JobSet", field=f"{job.path}.dependsOn")
    last = max(job.stage for job in jobs.values())
    awaited = {needed.name for _, needed, status in edges if status == "Complete"}
    for job in jobs.values():
        if job.stage < last and job.name not in awaited:
            draft.warn(job.path, "must also complete before the next Jobs start")
    firsts = [next(job.name for job in jobs.values() if job.stage == n) for n in range(last)]
    return [*map(draft.add_earlier, firsts), draft]


def _name_roles(job: ReplicatedJob, name: str | None) -> None:
    """A replica has one index, so Jobs of several pods each need a role of their own."""
    # Nothing adds to an index either, as those that count on from an earlier Job would need.
    text = json.dumps(job.batch.spec.rest, default=str)
    if job.copies == 1 or (job.batch.size == 1 and not _COUNTS_ON.search(text)):
        job.roles = [name or job.draft.role_name(job.name, f"{job.path}.name")]
        return
    job.draft.neighbours.count_copies(job.batch.spec.rest, job.copies, job.path)
    name = name or job.draft.role_name(job.name, f"{job.path}.name", longest=26)
    job.roles = [f"{name}-{copy}" for copy in range(job.copies)]


def _coordinator(fields: Fields, jobs: Mapping[str, ReplicatedJob]) -> tuple[Draft, str] | None:
    if not fields.rest:
        return None
    if (name := fields.text("replicatedJob")) not in jobs:
        raise wrong(name, f"one of {', '.join(jobs)}", fields.at("replicatedJob"))
    job = jobs[name]
    role, first = job.place_of(fields.number("jobIndex", 0, job.copies - 1) or 0)
    index = first + (fields.number("podIndex", 0, job.batch.parallel - 1) or 0)
    return job.draft, f"$(OARLOCK_HOST_{variable(role)}_{index})"


def _add(
    job: ReplicatedJob,
    jobs: list[ReplicatedJob],
    coordinator: tuple[Draft, str] | None,
    container: str,
) -> None:
    batch, draft = job.batch, job.draft
    if batch.is_sweep and sum(other.copies for other in jobs if other.draft is draft) > 1:
        message = "is below completions, which only a Job that runs alone can be; raise it"
        raise InputError(message, field=batch.spec.at("parallelism"))
    earlier = jobs[: [other.name for other in jobs].index(job.name)]
    offsets = {
        "job-index": 0,
        "job-global-index": sum(other.copies for other in earlier),
        "job-group-index": sum(other.copies for other in earlier if other.group == job.group),
    }
    facts = {
        "jobset-name": draft.name,
        "replicatedjob-name": job.name,
        "replicatedjob-replicas": job.copies,
        "global-replicas": sum(other.copies for other in jobs),
        "group-name": job.group,
        "group-replicas": sum(other.copies for other in jobs if other.group == job.group),
        "restart-attempt": "$(OARLOCK_EARLIER_ATTEMPTS)",
        **({"coordinator": coordinator[1]} if coordinator and coordinator[0] is draft else {}),
    }
    template = batch.spec.rest.get("template")
    one_pod_each = len(job.roles) < job.copies
    for copy, role in enumerate(job.roles):
        number = "$(OARLOCK_INDEX)" if one_pod_each else str(copy)
        own = {key: str(copy + offset) if offset else number for key, offset in offsets.items()}
        stamped = {_PREFIX + key: str(value) for key, value in (facts | own).items()}
        stamped |= job_labels(f"{draft.name}-{job.name}-{number}")
        stamped |= {INDEX_KEY: "0"} if one_pod_each else {}
        batch.spec.rest["template"] = template
        batch.add_to(draft, role, job.copies if one_pod_each else batch.size, stamped, container)
    batch.read_retries(draft, job.templates[0])


def _deadline(job: ReplicatedJob, *, alone: bool, restarts: int) -> None:
    spec, draft = job.batch.spec, job.draft
    spec.discard("suspend")  # the JobSet's own replaces it
    if (seconds := spec.number("activeDeadlineSeconds", 1, 2**63)) is None:
        return
    draft.limit_time(seconds)
    if not alone:
        draft.warn(spec.at("activeDeadlineSeconds"), "the shortest limit holds for the whole gang")
    if restarts:
        draft.warn(spec.at("activeDeadlineSeconds"), "covers all restarts together, not each anew")


def _failure_policy(draft: Draft, policy: Fields) -> tuple[int, bool]:
    """The restarts, and whether a Job's own `FailJob` ends the JobSet in spite of them."""
    restarts, ends_it = policy.number("maxRestarts", 0, 2**31) or 0, None
    if policy.text("restartStrategy") == "InPlaceRestart":
        draft.warn(policy.at("restartStrategy"), "is left out: a restart makes new pods")
    for number, rule in enumerate(policy.tables("rules")):
        rule.discard("name")
        action, reasons = rule.text("action"), rule.texts("onJobFailureReasons")
        narrowed = [*rule.texts("targetReplicatedJobs"), *rule.texts("onJobFailureMessagePatterns")]
        if reasons == ["PodFailurePolicy"] and not narrowed and action == "FailJobSet":
            ends_it = True if ends_it is None else ends_it
            continue
        ends_it = ends_it or False
        if action == "FailJobSet" and not (number or reasons or narrowed):
            restarts = 0
        elif action != "RestartJobSet":
            draft.warn(rule.path, f"this use of {action} is left out: maxRestarts counts failures")
    return min(restarts, MAX_RETRIES), bool(ends_it) or not restarts


def _restarts(
    draft: Draft, jobs: list[BatchJob], restarts: int, ends_it: bool, policy: Fields
) -> None:
    retries = max(job.retries for job in jobs)
    if restarts and retries:
        draft.warn(
            policy.at("maxRestarts"), "is the only limit: the Jobs' own retries are left out"
        )
    elif any(job.retries != retries for job in jobs):
        draft.warn("backoffLimit", "differs between Jobs; the most lenient holds for all")
    fatal = set.intersection(*(job.fatal for job in jobs))
    if any(job.fatal != fatal for job in jobs):
        draft.warn("podFailurePolicy", "differs between Jobs; only what they share holds")
    set_retries(draft, restarts or retries, fatal if ends_it else set())


def _success_policy(draft: Draft, policy: Fields, jobs: Mapping[str, ReplicatedJob]) -> None:
    targets = policy.texts("targetReplicatedJobs") or [*jobs]
    for unknown in set(targets) - jobs.keys():
        raise wrong(unknown, f"one of {', '.join(jobs)}", policy.at("targetReplicatedJobs"))
    deciding = [jobs[name] for name in targets]
    if policy.choice("operator", ("All", "Any")) == "Any" and sum(j.copies for j in deciding) > 1:
        draft.warn(policy.at("operator"), "acts as All: one Job does not end the others")
    if not any(job.draft is draft for job in deciding):
        draft.warn(
            policy.path, "is left out: the Jobs that come after its targets must succeed too"
        )
        return
    for job in jobs.values():
        if job.draft is draft and job.name not in targets:
            for template in job.templates:
                template.keys["service"] = True


def _claims(draft: Draft, policies: list[Fields], jobs: Mapping[str, ReplicatedJob]) -> None:
    for policy in policies:
        for claim in policy.tables("templates"):
            name = Fields(claim.hand_over().get("metadata"), claim.at("metadata")).text("name")
            made = f"{name}-{draft.name}"
            draft.warn(claim.path, f"no claim is created; on a cluster, first create {made}")
            volume = {"name": name, "persistentVolumeClaim": {"claimName": made}}
            for template in (each for job in jobs.values() for each in job.templates):
                volumes = Fields(template.pod, template.path).items("volumes")
                template.pod["volumes"] = [*volumes, volume]
        policy.hand_over()
