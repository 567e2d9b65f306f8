"""The `paddle` framework.

Every command that loads plugins imports this module, so each method imports its own helpers.
"""

from collections.abc import Mapping, Sequence

from oarlock import Job, JobSpec, Peers, Replica, ReplicaState, ReplicatedJob, RetryBudget
from oarlock_paddle._options import PaddleOptions
from oarlock_paddle._roles import LABELS, PSERVER, ROLES, trainer_role


class PaddleJob(ReplicatedJob):
    """Collective training, unless the job has pservers."""

    framework = "paddle"
    roles = ROLES
    job_options_model = PaddleOptions
    option_grants = dict.fromkeys(("fault_tolerant", "restart_limit", "passes", "launcher"), "")
    identity_variables = (
        *("PADDLE_TRAINER*", "PADDLE_CURRENT_ENDPOINT", "PADDLE_MASTER", "PADDLE_NNODES"),
        *("PADDLE_GLOBAL_*", "PADDLE_LOCAL_*", "PADDLE_RANK*", "PADDLE_WORLD_DEVICE_IDS"),
        *("PADDLE_JOB_ID", "PADDLE_LOG_DIR", "PADDLE_AUTO_CLUSTER", "PADDLE_DISTRI_BACKEND"),
        *("PADDLE_PSERVERS_IP_PORT_LIST", "PADDLE_PORT", "PADDLE_ROLE", "TRAINING_ROLE", "POD_IP"),
        *("PADDLE_WITH_GLOO", "PADDLE_GLOO_*", "COLLECTIVE_MASTER_IP", "FLAGS_selected_*"),
    )

    def configure(self, spec: JobSpec) -> JobSpec:
        from oarlock_paddle import _validation

        options = PaddleOptions.of(spec)
        _validation.check(spec, options)
        table = options.model_dump(exclude_none=True)
        return spec.model_copy(update={"options": {**spec.options, "paddle": table}})

    def submission_warnings(self, spec: JobSpec) -> Sequence[str]:
        from oarlock_paddle import _validation

        return _validation.doubts(spec)

    def environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        from oarlock_paddle import _variables

        return _variables.required(replica, peers)

    def default_environment(self, replica: Replica, peers: Peers) -> Mapping[str, str]:
        from oarlock_paddle import _variables

        return _variables.defaults(replica, peers)

    def command(self, replica: Replica) -> Sequence[str]:
        from oarlock_paddle import _barriers

        command = super().command(replica)
        if (replica.role, replica.index) == (PSERVER, 0) and _barriers.has_barriers(
            replica.job.spec
        ):
            return _barriers.with_store(command, replica.address("gloo"))
        return command

    def labels(self, replica: Replica) -> Mapping[str, str]:
        return {LABELS[replica.role]: replica.job.id}  # a name may not be a valid label value

    def python_startup(self, replica: Replica) -> str:
        from oarlock_paddle import _meeting

        return _meeting.startup(replica.job)

    def attempt_warnings(
        self, job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
    ) -> Sequence[str]:
        from oarlock_paddle import _meeting

        return _meeting.warnings(job, replicas, reports)

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool:
        unfinished = [replica for replica in replicas if replica.status != "succeeded"]
        return len(unfinished) < len(replicas) and _can_spare(job, unfinished)

    def tolerates(self, job: Job, failed: ReplicaState, replicas: Sequence[ReplicaState]) -> bool:
        return _can_spare(job, [failed]) and any(
            other.role == failed.role and other.status != "failed" for other in replicas
        )

    def retry_budget(self, job: Job, failed: ReplicaState) -> RetryBudget | None:
        limit = PaddleOptions.of(job.spec).restart_limit
        if failed.role != PSERVER or limit is None:
            return None
        return RetryBudget("restart_limit", limit)

    def find_error(self, lines: Sequence[str]) -> str | None:
        from oarlock_paddle import _errors

        return _errors.find_error(lines, super().find_error)

    def is_collateral(self, error: str) -> bool:
        from oarlock_paddle import _errors

        return super().is_collateral(error) or _errors.lost_a_peer(error)


def _can_spare(job: Job, replicas: Sequence[ReplicaState]) -> bool:
    """Whether these are all lost trainers that the job can do without."""
    return all(
        replica.status == "failed"  # not "terminated": a job that is stopped has not finished
        and replica.role == trainer_role(job.spec)
        and replica.exit_code not in job.spec.fatal_exit_codes
        and PaddleOptions.of(job.spec).fault_tolerant
        for replica in replicas
    )
