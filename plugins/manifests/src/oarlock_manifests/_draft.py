"""A job file in the making, with what all kinds of manifest have in common."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

from oarlock import InputError
from oarlock_manifests._fields import Fields
from oarlock_manifests._kueue import PRIORITY_LABEL, QUEUE_LABEL, SET_ASIDE
from oarlock_manifests._neighbours import Neighbours
from oarlock_manifests._references import PodNames, check_other_containers
from oarlock_manifests._template import RESTART_POLICIES, Template, given

MAX_REPLICAS = 2048
DEFAULT_RESTARTS = 3
_LONGEST = 3650 * 86400
_PRIORITIES = ("very-low", "low", "normal", "high", "very-high")
_QUEUE_KEYS = (QUEUE_LABEL, "scheduling.volcano.sh/queue-name", "volcano.sh/queue-name")
_KUEUE_TIME = "kueue.x-k8s.io/max-exec-time-seconds"
_BOOKKEEPING = (
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
    *("finalizers", "ownerReferences", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_ORDER = (
    *("name", "framework", "queue", "priority", "max_restarts", "max_disruptions"),
    *("fatal_exit_codes", "timeout", "pending_timeout", "grace_period", "ttl", "suspend"),
    *("after", "sweep"),
    *("image", "snapshot", "expand", "env", "labels", "annotations", "options"),
)


class Draft:
    """`earlier` are the jobs of the same manifest that come before it. `version` is its API's."""

    def __init__(self, metadata: Fields, neighbours: Neighbours) -> None:
        self.neighbours = neighbours
        self.earlier: list[Draft] = []
        self.version = ""
        self._seconds = _LONGEST
        self.warnings: list[str] = []
        self.roles: dict[str, Template] = {}
        self.options: dict[str, dict[str, Any]] = {}
        self.env: dict[str, str] = {}
        self.cluster_only: list[str] = []
        self._classes: set[str] = set()
        self._reserved: set[str] = set()
        self._pod_prefixes: dict[str, str] = {}
        self._set_aside: dict[str, str] = {}
        prefix = metadata.text("generateName").rstrip("-")
        self.name = metadata.text("name") or prefix
        # The code is in the image, and commands count on its working directory.
        self.keys: dict[str, Any] = {"name": self.name, "snapshot": False}
        metadata.discard(*_BOOKKEEPING)
        if namespace := metadata.text("namespace"):
            self.warn("metadata.namespace", f"the runtime's namespace is used, not {namespace}")
        self.read_labels(metadata)

    def read_labels(self, metadata: Fields) -> None:
        """And annotations. Those that the job already has stay."""
        for key in ("labels", "annotations"):
            table = metadata.text_table(key)
            table.pop("kubectl.kubernetes.io/last-applied-configuration", None)
            self._read_scheduling(table, metadata.at(key))
            self.keys[key] = table | self.keys.get(key, {})

    def add_earlier(self, suffix: str) -> "Draft":
        """A job like this one, which has no roles yet. They share their warnings."""
        other = copy.copy(self)
        other.earlier, other.roles, other.options, other.env = [], {}, {}, {}
        other.cluster_only, other._reserved, other._pod_prefixes = [], set(), {}
        other._classes, other._set_aside = set(self._classes), dict(self._set_aside)
        other.keys = copy.deepcopy(self.keys) | {"name": f"{self.name or 'job'}-{suffix}"}
        self.keys["after"] = [other.keys["name"]]
        self.earlier.append(other)
        return other

    def warn_of_unread(self, fields: Fields) -> None:
        for field in fields.unread():
            self.warn(field, "has no equivalent, and is left out")

    def warn(self, field: str, message: str) -> None:
        self.warnings.append(f"{field}: {message}")

    # Roles

    def add_role(
        self, role: str, fields: Fields, container: str, *, known_as: str, default: int = 1
    ) -> Template | None:
        """From `replicas` and `template`. `known_as` is the role in the operator's pod names."""
        replicas = fields.number("replicas", 0, MAX_REPLICAS)
        if replicas == 0:
            fields.hand_over()
            self.warn(fields.at("replicas"), "is 0, so the role is left out")
            return None
        template = self.add_template(
            role, Template(fields.path, replicas or default), fields, container
        )
        if known_as:
            self._pod_prefixes[f"{self.name}-{known_as}"] = role
        return template

    def role_name(self, name: str, field: str, longest: int = 31) -> str:
        role = re.sub(r"[^a-z0-9_-]", "-", name.lower())
        role = (role if role[0].isalpha() else f"task-{role}")[:longest]
        if role != name:
            self.warn(field, f"is not a valid name for a role, which is called {role}")
        return role

    def add_template(
        self, role: str, template: Template, fields: Fields, container: str
    ) -> Template:
        """Fills it from the `template` in `fields`."""
        if role in self.roles:
            raise InputError(f"is a second {role} role; keep one", field=fields.path)
        self.roles[role] = template
        template.read(fields.table("template"), container, self.name)
        for field in template.unknown:
            self.warn(field, "is not a known field, so a cluster may ignore it")
        template.restart = fields.choice("restartPolicy", RESTART_POLICIES) or template.restart
        self._read_scheduling(template.labels, fields.at("template.metadata.labels"))
        self._read_scheduling(template.annotations, fields.at("template.metadata.annotations"))
        if isinstance(name := template.pod.get("priorityClassName"), str):
            self.keys["priority"] = self.keys.get("priority") or self._priority(name)
        return template

    def reserve(self, names: Collection[str]) -> None:
        """Drop the manifest's own values for these, which the operator would also override."""
        self._reserved.update(names)
        for template in self.roles.values():
            for name in [name for name in template.env | template.cluster_env if name in names]:
                template.env.pop(name, None)
                template.cluster_env.pop(name, None)
                self.warn(f"env[{name}]", "is replaced by the value that joins the replicas")

    def provide(self, env: Mapping[str, str]) -> None:
        """The operator's variables, for every replica."""
        self.reserve(env)
        self.env |= env

    # Policies

    def set_restarts(self, limit: int | None, field: str, default_policy: str) -> None:
        """From the roles' restart policies. Oarlock has one policy, and restarts the whole gang."""
        policies = {template.restart or default_policy for template in self.roles.values()}
        if policies <= {"Never"}:
            if limit:
                self.warn(field, "has no effect, as no role's restartPolicy allows a restart")
            return
        if limit is None:
            self.warn(field, f"sets no limit, so restarts are limited to {DEFAULT_RESTARTS}")
        self.keys["max_restarts"] = DEFAULT_RESTARTS if limit is None else limit
        if "Always" in policies:
            self.warn("restartPolicy", "Always acts as OnFailure: a replica that succeeds is done")
        if len({policy.replace("Always", "OnFailure") for policy in policies}) > 1:
            self.warn("restartPolicy", "differs between roles; the most lenient holds for all")
        if policies <= {"ExitCode", "Never"}:
            self.keys["fatal_exit_codes"] = ["1-127"]

    def set_priority(self, name: str, field: str) -> None:
        if not name or name in self._classes:
            return
        self._classes.add(name)
        if (priority := self._priority(name)) is None:
            self.warn(field, f"the value of the class {name} is unknown here; pass --priority")
        else:
            self.keys["priority"] = priority

    def set_minimum(self, minimum: int | None, field: str, *, can_shrink: bool = True) -> None:
        """One role gives up the replicas that the gang can start without."""
        total = sum(template.replicas for template in self.roles.values())
        if minimum is None or minimum == total or not self.roles:
            return
        if minimum > total:
            raise InputError(
                f"{minimum} is above the job's {total} replicas; lower it", field=field
            )
        role, template = max(self.roles.items(), key=lambda item: item[1].replicas)
        least = template.replicas - (total - max(1, minimum))
        if elastic := [t for t in self.roles.values() if t.bounds]:
            if total - elastic[0].replicas + (elastic[0].bounds or (0,))[0] != minimum:
                self.warn(field, "is left out, as the job has elastic bounds of its own")
        elif can_shrink and least >= 1:
            template.bounds = (least, template.replicas)
            self.warn(field, f"makes {role} elastic: it may run with as few as {least} replicas")
        else:
            self.warn(field, f"is left out: all {total} replicas start together")

    def read_scheduling_policy(self, policy: Fields, *, can_shrink: bool = True) -> None:
        self.keys |= given({"queue": policy.text("queue")})
        for key in ("priorityClass", "priorityClassName"):
            self.set_priority(policy.text(key), policy.at(key))
        self.keys |= given({"priority": policy.number("priority", -(2**31), 2**31)})
        minimum = policy.number("minAvailable")
        self.set_minimum(minimum, policy.at("minAvailable"), can_shrink=can_shrink)

    def set_duration(self, key: str, fields: Fields, field: str, minimum: int = 1) -> None:
        if (seconds := fields.number(field, minimum, 2**63)) is not None:
            self.keys[key] = _duration(min(seconds, _LONGEST))

    def limit_time(self, seconds: int | None) -> None:
        """The shortest limit holds."""
        if seconds is not None:
            self._seconds = min(seconds, self._seconds)
            self.keys["timeout"] = _duration(self._seconds)

    def read_lifetime(self, fields: Fields) -> None:
        self.limit_time(fields.number("activeDeadlineSeconds", 1, 2**63))
        self.set_duration("ttl", fields, "ttlSecondsAfterFinished", minimum=0)
        if fields.flag("suspend"):
            self.keys["suspend"] = True

    def read_clean_policy(self, fields: Fields) -> None:
        if fields.text("cleanPodPolicy") not in ("", "All", "Always", "Running"):
            message = "pods are always removed at the end; `oarlock logs` keeps their output"
            self.warn(fields.at("cleanPodPolicy"), message)

    def _priority(self, name: str) -> int | str | None:
        word = re.sub(r"^priority-|-priority$", "", name.lower().replace("_", "-"))
        return self.neighbours.priorities.get(name, word if word in _PRIORITIES else None)

    def _read_scheduling(self, table: dict[str, str], path: str) -> None:
        """These are taken out: on a pod, they would queue it a second time."""
        for label, annotation in SET_ASIDE.items():
            if table.get(label):
                self._set_aside.setdefault(annotation, table[label])
        for key in _QUEUE_KEYS:
            if (queue := table.pop(key, "")) and self.keys.setdefault("queue", queue) != queue:
                self.warn(f"{path}.{key}", f"is left out, as the queue is {self.keys['queue']}")
        self.set_priority(table.pop(PRIORITY_LABEL, ""), f"{path}.{PRIORITY_LABEL}")

    # The result

    def finish(self) -> dict[str, Any]:
        if not self.roles:
            raise InputError("has no replicas; add a role with at least one", field="spec")
        templates = [*self.roles.values()]
        if (total := sum(template.replicas for template in templates)) > MAX_REPLICAS:
            raise InputError(f"has {total} pods at once; the limit is {MAX_REPLICAS}", field="spec")
        names = PodNames(self.name, self._pod_prefixes, self.roles)
        folder = self.options.get("kubernetes", {}).get("host_files")
        for template in templates:
            names.replace(template, self.warn)
            check_other_containers(template, names, self._reserved, folder, self.warn)
        if graces := [t.grace for t in templates if t.grace is not None]:
            self.keys["grace_period"] = _duration(max(graces))
        ignored = dict.fromkeys(field for t in templates for field in t.cluster_only())
        ignored |= dict.fromkeys(self.cluster_only)
        asked = {name for t in templates for name in t.requests}
        local: dict[str, Any] = {"optional_resources": sorted(asked - {"cpu", "memory", "gpu"})}
        if isinstance(folder := _common([t.main.get("workingDir") for t in templates]), str):
            local["working_dir"] = folder
            del ignored["workingDir"]
        local["ignores"] = [*ignored]
        self.keys["image"] = _common([t.image for t in templates])
        # A variable with a reference keeps its place, as it sees only those before it.
        shared = {
            name: value
            for name, value in templates[0].env.items()
            if all(t.env.get(name) == value for t in templates) and "$(" not in value
        }
        shared = _common([t.env for t in templates]) or shared
        self.keys["env"] = self.env | shared
        self.keys["annotations"] |= self._set_aside
        self.limit_time(
            Fields(self.keys["labels"], "metadata.labels").number(_KUEUE_TIME, 1, 2**63)
        )
        pods = {
            role: given({"limits": t.limits, "pod_patch": t.patch()})
            for role, t in self.roles.items()
        }
        for key in ("limits", "pod_patch"):
            if value := _common([pod.get(key) for pod in pods.values()]):
                self.options.setdefault("kubernetes", {})[key] = value
                pods = {role: given(pod | {key: None}) for role, pod in pods.items()}
        self.keys["options"] = given(self.options | {"local": given(local)})
        texts = [*self.env.values(), *(x for t in templates for x in (t.words, *t.env.values()))]
        self.keys["expand"] = any("$(" in text or "$$" in text for text in texts) or None
        roles = {role: self._role(t, shared, pods[role]) for role, t in self.roles.items()}
        return given({key: self.keys.get(key) for key in _ORDER}) | {"roles": roles}

    def _role(self, t: Template, shared: Mapping[str, str], pod: dict[str, Any]) -> dict[str, Any]:
        low, high = t.bounds or (t.replicas, t.replicas)
        return given(
            {
                "replicas": t.replicas,
                **({"min_replicas": low, "max_replicas": high} if t.bounds else {}),
                **t.keys,
                "image": None if self.keys["image"] else t.image,
                "command": t.command,
                "resources": t.requests,
                "env": {name: value for name, value in t.env.items() if name not in shared},
                "options": given({**t.options, "kubernetes": pod}),
            }
        )


def _common(values: list[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else None


def _duration(seconds: int) -> str:
    size, unit = next(u for u in ((3600, "h"), (60, "m"), (1, "s")) if seconds % u[0] == 0)
    return f"{seconds // size}{unit}" if seconds else "0s"
