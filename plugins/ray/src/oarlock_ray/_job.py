"""The `ray` framework.

Every command that loads plugins imports this module, so methods import their larger helpers.
"""

from collections.abc import Mapping, Sequence

from oarlock import InputError, Job, JobSpec, Peers, Replica, ReplicaState, ReplicatedJob
from oarlock_ray._options import RayOptions, RayRoleOptions
from oarlock_ray._roles import completed, head_role

_FIXED = {"RAY_AUTH_MODE": "token", "RAY_USAGE_STATS_ENABLED": "0"}
# Despite its name, 0 makes Ray on any system keep to the loopback interface.
_MAY_LEAVE_MACHINE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


class RayJob(ReplicatedJob):
    """Each replica is a Ray node. The head also runs the command, whose result is the job's."""

    framework = "ray"
    job_options_model = RayOptions
    role_options_model = RayRoleOptions
    # They can do nothing that the job's command could not.
    option_grants = dict.fromkeys(("runtime_env", "join_timeout", "python", "start_params"), "")
    identity_variables = (
        *("RAY_ADDRESS", "RAY_AUTH_*", "RAY_JOB_*", "RAY_RAYLET_*", "RAY_TMPDIR"),
        _MAY_LEAVE_MACHINE,
    )

    def prepare(self, spec: JobSpec) -> JobSpec:
        for name, role in spec.roles.items():
            if role.processes > 1:
                message = "Ray starts its own processes; give the role resources.cpu instead"
                raise InputError(message, field=f"roles.{name}.processes")
        return super().prepare(spec)

    def configure(self, spec: JobSpec) -> JobSpec:
        from oarlock_ray import _settings

        if spec.preload:
            raise InputError("Ray starts its own processes; remove this", field="preload")
        roles = {
            name: role.model_copy(update={"env": _without_fixed(role.env)})
            for name, role in completed(spec).items()
        }
        spec = spec.model_copy(update={"roles": roles, "env": _without_fixed(spec.env)})
        _settings.check_python(spec)
        return spec

    def submission_warnings(self, spec: JobSpec) -> Sequence[str]:
        from oarlock_ray import _settings

        return _settings.ignored_params(spec)

    def environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        head = peers[head_role(replica.job.spec)][0]
        return {
            **_FIXED,
            "RAY_ADDRESS": head.address("gcs"),
            "RAY_AUTH_TOKEN": replica.secret,
            _MAY_LEAVE_MACHINE: "0" if head.host == "127.0.0.1" else "1",
            "AUTOSCALER_METRIC_PORT": str(head.ports["autoscaler-metrics"]),
            "DASHBOARD_METRIC_PORT": str(head.ports["dashboard-metrics"]),
        }

    def default_environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        # Many nodes that start on one machine can overrun Ray's half a minute.
        return {"RAY_agent_register_timeout_ms": "300000"}

    def command(self, replica: Replica) -> Sequence[str]:
        from oarlock_ray import _settings

        node = (_settings.python(replica.job.spec), replica.file("ray_node.py"))
        is_head = replica.name == _head_name(replica.job)
        return (*node, *super().command(replica)) if is_head else node

    def replica_files(self, replica: Replica) -> Mapping[str, str]:
        from oarlock_ray import _settings

        return _settings.files(replica)

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool:
        head = _head_name(job)
        return any(one.name == head and one.status == "succeeded" for one in replicas)

    def find_error(self, lines: Sequence[str]) -> str | None:
        from oarlock_ray import _errors

        return _errors.find_error(lines, super().find_error)

    def is_collateral(self, error: str) -> bool:
        from oarlock_ray import _errors

        return super().is_collateral(error) or _errors.lost_a_node(error)


def _head_name(job: Job) -> str:
    return f"{head_role(job.spec)}-0"


def _without_fixed(env: Mapping[str, str]) -> dict[str, str]:
    """A job may not set what the framework sets, but many already ask for the same."""
    return {name: value for name, value in env.items() if _FIXED.get(name) != value}
