"""A pod template as a role: what Oarlock has keys for, and a patch with all the rest."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from oarlock import InputError, Resources
from oarlock_manifests._fields import BOOLEANS, Fields, as_text, wrong

MAIN = "main"
INDEX_KEY = "batch.kubernetes.io/job-completion-index"
FIXED_NODES = re.compile(r"--nnodes[= ]([0-9]{1,9}+)(?![0-9:])")
RESTART_POLICIES = ("Always", "OnFailure", "Never", "ExitCode")
PROBES = ("livenessProbe", "readinessProbe", "startupProbe")
_GPUS = ("nvidia.com/gpu", "alpha.kubernetes.io/nvidia-gpu")
_FLEXIBLE = ("cpu", "memory", "ephemeral-storage")
# The operators put these on their pods; Oarlock's pods have the same facts in variables.
_OPERATOR_FIELDS = {
    "replica-index": "$(OARLOCK_INDEX)",
    "task-index": "$(OARLOCK_INDEX)",
    "replica-type": "$(OARLOCK_ROLE)",
    "task-spec": "$(OARLOCK_ROLE)",
    "job-name": "{name}",
}
_OPERATOR_FIELD = re.compile(
    r"metadata\.\w+\[.(?:training\.kubeflow\.org/|volcano\.sh/)?([a-z-]+).\]"
)
_METADATA_FIELD = re.compile(r"""metadata\.(labels|annotations)\[['"](.+)['"]\]""")
# What the downward API's variables are off a cluster.
_STAND_INS = {
    "status.podIP": "$(OARLOCK_HOST)",
    "status.hostIP": "$(OARLOCK_HOST)",
    "metadata.name": "{name}-$(OARLOCK_ROLE)-$(OARLOCK_INDEX)",
    "metadata.namespace": "default",
    "spec.nodeName": "localhost",
}
_SWITCHES = re.compile(
    r"host(Network|IPC|PID|Users)|readOnly\w*|privileged|allowPrivilegeEscalation|runAsNonRoot"
    r"|optional|stdin(Once)?|tty|automountServiceAccountToken|enableServiceLinks"
    r"|shareProcessNamespace"
)
_NUMBERS = re.compile(
    r"(Port|Seconds|runAsUser|runAsGroup|fsGroup|sizeLimit)$|\.resources\.(requests|limits)\."
)
# An API server drops the keys that it does not know, and still makes the pod.
_POD_KEYS = re.compile(
    r"activeDeadlineSeconds|affinity|automountServiceAccountToken|dns(Config|Policy)|os|overhead"
    r"|enableServiceLinks|(ephemeral|init)Containers|host(Aliases|IPC|Network|PID|Users)|volumes"
    r"|hostnameOverride|imagePullSecrets|node(Name|Selector)|preemptionPolicy|priority(ClassName)?"
    r"|readinessGates|resource(s|Claims)|runtimeClassName|schedulerName|schedulingGates|tolerations"
    r"|securityContext|serviceAccount(Name)?|setHostnameAsFQDN|shareProcessNamespace"
    r"|topologySpreadConstraints"
)
_CONTAINER_KEYS = re.compile(
    r"args|envFrom|resources|imagePullPolicy|lifecycle|(liveness|readiness|startup)Probe|ports|resizePolicy"
    r"|restartPolicy(Rules)?|securityContext|stdin(Once)?|terminationMessage(Path|Policy)|tty"
    r"|volume(Devices|Mounts)|workingDir"
)
_TEXTS = (
    "command",
    "args",
    "value",
    "values",
    "labels",
    "annotations",
    "nodeSelector",
    "matchLabels",
)


@dataclass
class Template:
    """`pod` and `main` are what remains of the pod's spec and of the replica's container.

    `stamped` has the labels that a controller would put on the pod, written as `env` values.
    """

    path: str
    replicas: int = 1
    bounds: tuple[int, int] | None = None
    keys: dict[str, Any] = field(default_factory=dict)
    command: list[str] | str = field(default_factory=list)
    image: str = ""
    env: dict[str, str] = field(default_factory=dict)
    cluster_env: dict[str, dict[str, Any]] = field(default_factory=dict)
    requests: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, Any] = field(default_factory=dict)
    restart: str = ""
    grace: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    pod: dict[str, Any] = field(default_factory=dict)
    main: dict[str, Any] = field(default_factory=dict)
    sidecars: list[dict[str, Any]] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    stamped: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    container: str = ""
    subdomain: str = ""

    @property
    def words(self) -> str:
        """The command, or else the arguments of the image's own, as one line."""
        command = self.command or self.main.get("args", ())
        return command if isinstance(command, str) else " ".join(command)

    def rewrite(self, change: Callable[[str], str]) -> None:
        """Change each word of the command or of the arguments."""
        if isinstance(self.command, list):
            self.command = [*map(change, self.command)]
        if "args" in self.main:
            self.main["args"] = [*map(change, self.main["args"])]
            # A host becomes a variable only where the job's command or `env` names it.
            for host in re.findall(r"\$\(OARLOCK_(HOSTS?_\w+)\)", self.words):
                self.env.setdefault(host, f"$(OARLOCK_{host})")

    def other_containers(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Sidecars and init containers, each with its field."""
        groups = {"containers": self.sidecars, "initContainers": self.pod.get("initContainers")}
        for key, containers in groups.items():
            for container in containers if isinstance(containers, list) else ():
                if isinstance(container, dict):
                    yield f"{self.path}.template.spec.{key}[{container.get('name')}]", container

    def read(self, template: Fields, container: str, job_name: str) -> None:
        """`container` names the replica's own; failing that, it is the first."""
        metadata, spec = template.table("metadata"), template.table("spec")
        metadata.discard("name", "namespace", "creationTimestamp")  # as the operators do
        self.labels = metadata.text_table("labels")
        self.annotations = metadata.text_table("annotations")
        containers = spec.tables("containers")
        if not containers:
            raise InputError("is required; add one container", field=spec.at("containers"))
        main = next((c for c in containers if c.rest.get("name") == container), containers[0])
        for sidecar in containers:
            if sidecar is not main:
                if sidecar.rest.get("name") in (None, "", MAIN):
                    message = f"a sidecar needs a name other than {MAIN}; rename it"
                    raise InputError(message, field=sidecar.at("name"))
                self.sidecars.append(sidecar.hand_over())
        name = self.container = main.text("name")
        self._read_container(main, job_name)
        self.restart = spec.choice("restartPolicy", RESTART_POLICIES)
        self.grace = spec.number("terminationGracePeriodSeconds")
        if INDEX_KEY in self.stamped:  # its host names are replaced
            self.subdomain = spec.text("subdomain")
        fixed = {key: spec.take(key) for key in ("hostname", "subdomain")}
        self.pod, spec.rest = spec.hand_over(), fixed  # Oarlock names its pods; these are warned of
        self.pod = plain(self.pod, spec.path, main=name)
        self.main = plain(self.main, main.path, main=name)
        self.unknown = [spec.at(key) for key in self.pod if not _POD_KEYS.fullmatch(key)]
        self.unknown += [main.at(key) for key in self.main if not _CONTAINER_KEYS.fullmatch(key)]
        self.sidecars = plain(self.sidecars, spec.at("containers"), main=name)
        for variable, source in self.cluster_env.items():
            self.cluster_env[variable] = plain(source, main.at("env"), main=name)

    def _read_container(self, main: Fields, job_name: str) -> None:
        self.image = main.text("image")
        command, arguments = main.texts("command"), main.texts("args")
        if command and not command[0]:
            raise wrong("", "a program", main.at("command[0]"))
        self.command = [*command, *arguments] if command else []
        for variable in main.tables("env"):
            self._read_variable(variable, job_name)
        resources = main.table("resources")
        self.read_resources(resources)
        claims = given({"resources": given({"claims": resources.items("claims")})})
        self.main = main.hand_over() | claims | given({"args": [] if command else arguments})

    def add_downward(self, name: str, path: str, job_name: str) -> None:
        """A variable from a field of the pod."""
        self.cluster_env[name] = {"valueFrom": {"fieldRef": {"fieldPath": path}}}
        self.env[name] = _STAND_INS[path].format(name=job_name)

    def _read_variable(self, variable: Fields, job_name: str) -> None:
        name, value = variable.text("name"), variable.text("value")
        if not re.fullmatch(r"[^=\s]+", name):
            raise wrong(name, "a variable's name", variable.at("name"))
        source = variable.table("valueFrom").hand_over()
        self.cluster_env.pop(name, None)
        if not source:
            # A repeated variable may build on its earlier value.
            self.env[name] = value.replace(f"$({name})", self.env.pop(name, f"$({name})"))
            return
        self.env.pop(name, None)
        path = Fields(source, variable.at("valueFrom")).table("fieldRef").text("fieldPath")
        if (key := metadata_key(path)) in self.stamped:
            self.env[name] = self.stamped[key]
            return
        table = self.labels if path.startswith("metadata.labels") else self.annotations
        if key in table:
            self.env[name] = literal(table[key])
        own = _OPERATOR_FIELD.fullmatch(path)
        if own and own[1] in _OPERATOR_FIELDS:
            self.env[name] = _OPERATOR_FIELDS[own[1]].format(name=job_name)
            return
        self.cluster_env[name] = {"valueFrom": source}
        if path in _STAND_INS:
            self.env[name] = _STAND_INS[path].format(name=job_name)

    def read_resources(self, resources: Fields) -> None:
        asked, limits = (_amounts(resources.table(key)) for key in ("requests", "limits"))
        for name, limit in limits.items():
            request = asked.get(name, limit)
            if request > limit or (request < limit and name not in _FLEXIBLE):
                rule = "be above" if name in _FLEXIBLE else "differ from"
                key = _GPUS[0] if name == "gpu" else name
                raise InputError(f"may not {rule} its limit", field=resources.at(f"requests.{key}"))
        # As in Kubernetes, a limit is also the request unless there is one.
        requests = Resources({name: n for name, n in {**limits, **asked}.items() if n})
        self.requests = requests.quantities()
        # Oarlock's own default is a limit equal to the request, except for CPU.
        for name in _FLEXIBLE:
            if limits.get(name, 0) != (0 if name == "cpu" else requests.get(name, 0)):
                self.limits[name] = limits.quantities().get(name, 0)

    def patch(self) -> dict[str, Any]:
        env = [{"name": name, **source} for name, source in self.cluster_env.items()]
        main = self.main | ({"env": env} if env else {})
        containers = [*([{"name": MAIN, **main}] if main else []), *self.sidecars]
        metadata = given({"labels": self.labels, "annotations": self.annotations})
        return given({"metadata": metadata, "spec": self.pod | given({"containers": containers})})

    def cluster_only(self) -> list[str]:
        """The fields that a local runtime cannot honour."""
        keys = [
            key for key in sorted(self.main) if key != "imagePullPolicy"
        ]  # it goes with the image
        keys += [f"env[{name}].valueFrom" for name in self.cluster_env if name not in self.env]
        keys += ["resources.limits"] if any(self.limits.values()) else []
        sidecars = [f"containers[{sidecar['name']}] (a sidecar)" for sidecar in self.sidecars]
        return [*(["image"] if self.image else []), *keys, *sorted(self.pod), *sidecars]


def metadata_key(path: str) -> str:
    """The label or annotation that a `fieldPath` names, if any."""
    return found[2] if (found := _METADATA_FIELD.fullmatch(path)) else ""


def literal(text: str) -> str:
    """Safe from the expansion of $(NAME)."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def given(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value not in (None, "", [], {})}


def _amounts(table: Fields) -> Resources:
    total = Resources()
    for key, value in table.hand_over().items():
        try:
            if value is not None:
                total += Resources({"gpu" if key in _GPUS else key: value})
        except InputError as error:
            if isinstance(value, str) and "$" in value:
                raise wrong(value, "a quantity", table.at(key)) from None
            raise InputError(error.message, field=table.at(key)) from None
    return total


def plain(value: Any, path: str, *, main: str = "", key: str = "", text: bool = False) -> Any:
    """As kubectl would read it, and without nulls, which a patch would take for deletions."""
    text = text or key in _TEXTS
    if isinstance(value, dict):
        return {
            name: plain(
                {} if item is None else item, f"{path}.{name}", main=main, key=name, text=text
            )
            for name, item in value.items()
            if item is not None or name == "emptyDir"
        }
    if isinstance(value, list):
        return [plain(item, path, main=main, text=text) for item in value if item is not None]
    if text or (isinstance(value, float) and not math.isfinite(value)):
        return as_text(value, path)
    if not isinstance(value, str | int):
        return float(value) if isinstance(value, float) else str(value)
    if isinstance(value, str):
        if key in ("mode", "defaultMode") and re.fullmatch(r"0o?[0-7]{1,4}", value):
            return int(value, 8)
        if _SWITCHES.fullmatch(key):
            return BOOLEANS.get(value.lower(), value)
        if key == "containerName" and value == main:
            return MAIN
        if "$" in value and _NUMBERS.search(path):
            raise wrong(value, "a number", path)
    return value
