"""Refuses jobs that the cluster would, and diagnoses the cluster itself."""

from collections.abc import Iterator, Sequence

from oarlock import Check, FrameworkVersion, InputError, JobSpec, Resources
from oarlock_kubernetes._api import Api
from oarlock_kubernetes._names import CONFIG_MAP, EVENT, NODE, OPERATOR_KINDS, POD, SECRET, SERVICE
from oarlock_kubernetes._options import KubernetesOptions, pod_options

_ALL = ("create", "get", "list", "watch", "patch", "delete", "deletecollection")
_NEEDED = (
    (POD, "", _ALL),
    (POD, "log", ("get",)),
    (CONFIG_MAP, "", tuple(verb for verb in _ALL if verb != "delete")),
    (EVENT, "", ("list",)),
    (SERVICE, "", ("create", "get", "delete")),
)


def check_job(options: KubernetesOptions, spec: JobSpec) -> None:
    for name, role in spec.roles.items():
        if not (role.image or spec.image or options.image):
            raise InputError("is required on Kubernetes; set it, or pass --image", field="image")
        where = (
            f"roles.{name}.options.kubernetes"
            if "kubernetes" in role.options
            else "options.kubernetes"
        )
        layers, limits = pod_options(options, spec, name), Resources()
        for layer in layers:
            limits = Resources.from_milli({**limits.milli, **layer.limits.milli})
            for variable in layer.secret_env.keys() & (spec.env | role.env).keys():
                raise InputError("is also in env; keep one", field=f"{where}.secret_env.{variable}")
        for resource, limit in limits.items():
            asked = role.resources.get(resource, 0)
            flexible = resource in ("cpu", "memory", "ephemeral-storage")
            if limit != asked and not (flexible and (limit > asked or limit == 0)):
                rule = "at least" if flexible else "equal to"
                message = f"must be {rule} roles.{name}.resources.{resource}"
                raise InputError(message, field=f"{where}.limits.{resource}")


def denied(
    api: Api,
    kind: FrameworkVersion,
    verbs: Sequence[str],
    subresource: str = "",
    *,
    everywhere: bool = False,
) -> list[str]:
    """Those of `verbs` that these credentials may not use, each with its resource."""
    plural, namespaced = api.resource(kind)
    attributes = {
        "group": kind.api_version.rpartition("/")[0],
        "resource": plural,
        "subresource": subresource,
    }
    if namespaced and not everywhere:
        attributes["namespace"] = api.target.namespace
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    return [
        f"{verb} {plural}/{subresource}".rstrip("/")
        for verb in verbs
        if not api.request(
            "POST", path, {"spec": {"resourceAttributes": {**attributes, "verb": verb}}}
        )["status"]["allowed"]
    ]


def exec_denied(api: Api, subresource: str = "exec") -> list[str]:
    """A WebSocket opens with a GET, and newer clusters require `create` for it too."""
    return denied(api, POD, ("get", "create"), subresource)


def diagnose(api: Api) -> Iterator[Check]:
    version = api.request("GET", "/version")["gitVersion"]
    yield Check("cluster", True, f"Kubernetes {version} at {api.target.server}")
    lacking = [verb for kind, sub, verbs in _NEEDED for verb in denied(api, kind, verbs, sub)]
    verdict = f"may not {', '.join(lacking)}; apply the plugin's rbac.yaml" if lacking else "enough"
    yield Check("permissions", not lacking, f"in namespace {api.target.namespace}: {verdict}")
    if lacking := exec_denied(api):
        needed = "outputs cannot come home, inputs cannot be sent, and `cp` cannot read pods"
        fix = "apply the plugin's rbac.yaml"
        yield Check("files", True, f"may not {', '.join(lacking)}, so {needed}; {fix}")
    if lacking := [*lacking, *exec_denied(api, "attach")]:
        needed = "`run -i` on a terminal needs pods/attach, and the other ways into a job pods/exec"
        yield Check("inspecting", True, f"may not {', '.join(lacking)}; {needed}")
    if lacking := denied(api, SECRET, ("create", "get", "delete")):
        needed = "only frameworks whose replicas share a secret need that"
        yield Check("secrets", True, f"may not {', '.join(lacking)}; {needed}")
    if lacking := denied(api, SERVICE, ("list", "watch")):
        needed = "a deleted Service is then not made again"
        yield Check("services", True, f"may not {', '.join(lacking)}; {needed}")
    lacking = denied(api, NODE, ["list"]) + denied(api, POD, ["list"], everywhere=True)
    hidden = f"hidden from placement and `nodes`: may not {', '.join(lacking)} cluster-wide"
    yield Check("nodes", True, hidden if lacking else "visible")


def diagnose_operator(api: Api, options: KubernetesOptions) -> Iterator[Check]:
    for (operator, _), kind in OPERATOR_KINDS.items():
        if operator == options.operator:
            try:
                lacking = denied(api, kind, ("create", "get", "list", "watch", "patch", "delete"))
                problem = f"may not {', '.join(lacking)}" if lacking else ""
            except InputError as error:
                problem = str(error)
            yield Check(kind.framework, not problem, problem or "can be handed to the operator")
