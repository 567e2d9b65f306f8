"""Kubernetes' own Job: a gang if all of its pods run at once, and else a sweep."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from oarlock import InputError
from oarlock_manifests._downward import INDEX_VARIABLE, SWEEP_LABEL, rewire
from oarlock_manifests._draft import MAX_REPLICAS, Draft
from oarlock_manifests._fields import Fields
from oarlock_manifests._host_names import Hosts, replace_hosts
from oarlock_manifests._template import INDEX_KEY, Template

BACKOFF_LIMIT = 6  # Kubernetes' default
MAX_RETRIES = 1_000_000
_MAX_POINTS = 100_000
_CONTROLLERS_LABELS = ("controller-uid", "job-name")


@dataclass
class BatchJob:
    """A Job's `spec`. It has `size` pods in all, of which `parallel` run at once."""

    spec: Fields
    size: int
    parallel: int
    indexed: bool
    retries: int = BACKOFF_LIMIT
    fatal: set[int] = field(default_factory=set)

    @classmethod
    def read(cls, spec: Fields, default_mode: str) -> "BatchJob":
        parallel = spec.number("parallelism", 0, 2**31)
        parallel = 1 if parallel is None else parallel
        size = spec.number("completions", 0, _MAX_POINTS)
        size = parallel if size is None else size
        mode = spec.choice("completionMode", ("Indexed", "NonIndexed")) or default_mode
        # Oarlock selects its own pods, and replaces none until the whole gang has ended.
        spec.discard("selector", "manualSelector", "podReplacementPolicy")
        if spec.rest.get("managedBy") == "kubernetes.io/job-controller":
            spec.discard("managedBy")
        if min(size, parallel) > MAX_REPLICAS and parallel >= size:
            message = f"{size} pods at once are above the limit of {MAX_REPLICAS}"
            raise InputError(message, field=spec.at("parallelism"))
        return cls(spec, size if parallel else 0, min(size, parallel), mode == "Indexed")

    @property
    def is_sweep(self) -> bool:
        return self.parallel < self.size

    def add_to(
        self,
        draft: Draft,
        role: str,
        replicas: int,
        stamped: Mapping[str, str],
        container: str = "",
    ) -> Template:
        """`stamped` is as a template's. It may give another index than the replica's own."""
        index = stamped.get(INDEX_KEY, "$(OARLOCK_INDEX)")
        if self.is_sweep:
            index, replicas = self._sweep(draft), 1
        template = Template(self.spec.path, replicas, stamped={**stamped, INDEX_KEY: index})
        if not self.indexed:
            template.stamped[INDEX_KEY] = ""
        draft.add_template(role, template, self.spec, container)
        for key in _CONTROLLERS_LABELS:  # of a Job that was saved from a cluster
            for table in (template.labels, draft.keys["labels"]):
                table.pop(key, None)
                table.pop(f"batch.kubernetes.io/{key}", None)
        if self.indexed and INDEX_VARIABLE not in template.env | template.cluster_env:
            template.env = {INDEX_VARIABLE: index} | template.env
        rewire(template, draft.warn)
        return template

    def read_retries(self, draft: Draft, template: Template) -> None:
        spec = self.spec
        limit = spec.number("backoffLimit", 0, 2**31)
        each = spec.number("backoffLimitPerIndex", 0, 2**31)
        limits = [n for n in (limit, each) if n is not None]
        self.retries = min(MAX_RETRIES, *(limits or [BACKOFF_LIMIT]))
        if self.is_sweep:
            if each is None or (limit is not None and limit < each * self.size):
                message = "holds for each point alone, and one that fails does not stop the others"
                draft.warn(spec.at("backoffLimit"), message)
        elif each is not None and self.size > 1:
            message = "holds for the whole gang, which stops when any of its pods fails"
            draft.warn(spec.at("backoffLimitPerIndex"), message)
        elif limit and self.size > 1:
            message = "counts restarts of the whole gang, in which finished pods run again"
            draft.warn(spec.at("backoffLimit"), message)
        self._read_failure_rules(draft, template)
        if spec.take("successPolicy"):
            draft.warn(spec.at("successPolicy"), "is left out: every pod must succeed")

    def _read_failure_rules(self, draft: Draft, template: Template) -> None:
        undecided = set(range(1, 256))  # the first rule that matches holds
        for rule in self.spec.table("podFailurePolicy").tables("rules"):
            rule.discard("name")
            action, on = rule.text("action"), rule.table("onExitCodes")
            conditions = {Fields(c, rule.path).text("type") for c in rule.items("onPodConditions")}
            values = Fields({str(n): v for n, v in enumerate(on.items("values"))}, on.at("values"))
            listed = {values.number(key, -(2**31), 2**31) or 0 for key in [*values.rest]}
            operator = on.choice("operator", ("In", "NotIn"))
            codes = undecided - listed if operator == "NotIn" else undecided & listed
            if on.text("containerName") not in ("", template.container):
                codes = set()
            undecided -= codes
            if codes and action in ("FailJob", "FailIndex"):
                self.fatal |= codes
                if action == "FailJob" and self.is_sweep:
                    draft.warn(rule.path, "fails only its own point of the sweep")
            elif conditions == {"DisruptionTarget"} and action in ("Ignore", "FailJob"):
                draft.keys["max_disruptions"] = MAX_RETRIES if action == "Ignore" else 0
            elif not (codes and action == "Count"):
                draft.warn(rule.path, f"this use of {action} has no equivalent, and is left out")

    def _sweep(self, draft: Draft) -> str:
        """Returns the placeholder, which must not be one of the pod's own braces."""
        name, text = "index", json.dumps([self.spec.rest, draft.keys], default=str)
        if name in text.lower():
            name = "completion"
        while f"{{{name}" in text:
            name += "_index"
        grid = {name: f"0..{self.size - 1}"}
        draft.keys["sweep"] = {"grid": grid, "max_parallel": self.parallel}
        draft.keys["labels"][SWEEP_LABEL] = f"{{{name}}}"
        if "activeDeadlineSeconds" in self.spec:
            draft.warn(self.spec.at("activeDeadlineSeconds"), "holds for each point of the sweep")
        return f"{{{name}}}"


def job(draft: Draft, spec: Fields) -> None:
    draft.keys["framework"] = "command"
    batch = BatchJob.read(spec, "NonIndexed")
    if not batch.size:
        raise InputError("runs no pod; raise its parallelism and completions above 0", field="spec")
    template = batch.add_to(draft, "worker", batch.size, job_labels(draft.name))
    batch.read_retries(draft, template)
    set_retries(draft, batch.retries, batch.fatal)
    draft.read_lifetime(spec)
    hosts = Hosts(draft.name, draft, "worker", 0, batch.size, template.subdomain, batch.indexed)
    replace_hosts(draft, [hosts])


def job_labels(name: str) -> dict[str, str]:
    return dict.fromkeys(("job-name", "batch.kubernetes.io/job-name"), name)


def set_retries(draft: Draft, retries: int, fatal: set[int]) -> None:
    if retries:
        draft.keys["max_restarts"] = retries
    for template in draft.roles.values():
        pod = Fields(template.pod, f"{template.path}.template.spec")
        if seconds := pod.number("activeDeadlineSeconds", 1, 2**63):
            draft.limit_time(seconds)
            if retries or len(draft.roles) > 1:
                draft.warn(pod.at("activeDeadlineSeconds"), "holds for the whole job, with retries")
    starts = [code for code in sorted(fatal) if code - 1 not in fatal]
    ends = [code for code in sorted(fatal) if code + 1 not in fatal]
    draft.keys["fatal_exit_codes"] = [
        start if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)
    ]
