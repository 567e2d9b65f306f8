"""Finds the container of a running replica, and opens the ways into it."""

from collections.abc import Sequence

from oarlock import InputError, Job, OarlockError, PodProcess, RuntimeContext, UnavailableError
from oarlock_kubernetes import _names as names
from oarlock_kubernetes import _states as states
from oarlock_kubernetes._api import Api, ApiError
from oarlock_kubernetes._checks import exec_denied
from oarlock_kubernetes._exec import Container
from oarlock_kubernetes._manifests import attempt_labels
from oarlock_kubernetes._options import KubernetesOptions, pod_options
from oarlock_kubernetes._processes import Command, Pipe, Terminal
from oarlock_kubernetes._replicas import log_copy

_OPERATORS_INDEX = "training.kubeflow.org/replica-index"
_DEFAULT_SIZE = (24, 80)


class Entrance:
    def __init__(self, api: Api, options: KubernetesOptions, context: RuntimeContext) -> None:
        self._api, self._options, self._context = api, options, context

    def exec(
        self, job: Job, replica: str, command: Sequence[str], terminal: tuple[int, int] | None
    ) -> PodProcess:
        role, _, index = replica.rpartition("-")
        shell = not any(layer.init_image for layer in pod_options(self._options, job.spec, role))
        return Command(self._container(job, role, int(index)), command, terminal, shell=shell)

    def attach(self, job: Job, terminal: tuple[int, int] | None) -> PodProcess:
        if not job.stdin:
            raise InputError(f"{job.id} was not started with `run -i`")
        role = next(iter(job.sizes))
        container = self._container(job, role, 0)
        pod = self._api.request("GET", self._api.path(names.POD, container.pod), missing_ok=True)
        if not (pod and states.has_started(pod)) or states.has_exited(pod):
            raise UnavailableError(f"{role}-0 is not running")
        if job.stdin == "pipe":
            return Pipe(container)
        log = log_copy(self._context, job, f"{role}-0")
        return Terminal(container, terminal or _DEFAULT_SIZE, log)

    def check_attach(self, job: Job) -> None:
        """Before its pods are made, or they would wait for input that cannot come."""
        try:
            lacking = exec_denied(self._api, "attach" if job.stdin == "terminal" else "exec")
        except ApiError:  # they may not ask, which does not say that they may not do it
            return
        if lacking:
            needed = f"`run -i` needs permission to {' and '.join(lacking)}"
            raise OarlockError(f"{needed}; apply the plugin's rbac.yaml")

    def _container(self, job: Job, role: str, index: int) -> Container:
        if (self._options.operator, job.spec.framework) not in names.OPERATOR_KINDS:
            return Container(self._api, names.pod_name(job, role, index), names.MAIN)
        labels = attempt_labels(self._context.home_id, job)
        labels |= {"oarlock/role": names.label_value(role), _OPERATORS_INDEX: str(index)}
        pods, _ = self._api.list(names.POD, {"labelSelector": names.selector(labels)})
        if not pods:
            raise UnavailableError(f"the operator has no pod for {role}-{index}")
        return Container(self._api, pods[0]["metadata"]["name"], job.spec.framework)
