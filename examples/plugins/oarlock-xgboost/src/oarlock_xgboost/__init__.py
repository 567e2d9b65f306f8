"""The XGBoost framework for Oarlock: workers, and the tracker that introduces them."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from oarlock import (
    InputError,
    Job,
    JobInterface,
    JobSpec,
    Options,
    Peers,
    Replica,
    ReplicaState,
    ReplicatedJob,
    Role,
    RoleSpec,
    Text,
    hookimpl,
)

OARLOCK_API = 1

# Passed as text, because the job's image has XGBoost but not this plugin.
_TRACKER = """\
from os import environ
from xgboost.tracker import RabitTracker
host, port = environ["DMLC_TRACKER_URI"], int(environ["DMLC_TRACKER_PORT"])
tracker = RabitTracker(int(environ["DMLC_NUM_WORKER"]), host, port, sortby="task")
tracker.start()
tracker.wait_for()
"""


class XGBoostOptions(Options):
    """A job file's `[options.xgboost]`."""

    python: Text = "python"
    """The interpreter that runs the tracker. It must have XGBoost."""


class XGBoost(ReplicatedJob):
    framework = "xgboost"
    job_options_model = XGBoostOptions
    roles: ClassVar[Mapping[str, Role]] = {
        # As in Kubeflow's XGBoostJob, whose script starts the tracker itself. First, for rank 0.
        "master": Role(max_replicas=1),
        "worker": Role(),
        "tracker": Role(ports=["tracker"], service=True, max_replicas=1),
    }

    def configure(self, spec: JobSpec) -> JobSpec:
        if "master" in spec.roles:
            return spec
        if "worker" not in spec.roles:
            raise InputError("a tracker alone trains nothing; add a worker role", field="roles")
        options = XGBoostOptions.model_validate(spec.options.get("xgboost", {}))
        tracker = spec.roles.get("tracker", RoleSpec(service=True))
        defaults = {
            "command": tracker.command or (options.python, "-c", _TRACKER),
            "image": tracker.image or spec.roles["worker"].image,
        }
        roles = {**spec.roles, "tracker": tracker.model_copy(update=defaults)}
        return spec.model_copy(update={"roles": roles})

    def environment(self, replica: Replica, peers: Peers) -> dict[str, str]:
        if not peers["tracker"]:
            return {}
        [tracker] = peers["tracker"]
        env = {
            "DMLC_TRACKER_URI": tracker.host,
            "DMLC_TRACKER_PORT": str(tracker.ports["tracker"]),
            "DMLC_NUM_WORKER": str(len(peers["worker"])),
        }
        if replica.role == "worker":
            # Ranks follow the ids sorted as text, where "10" would come before "2".
            env["DMLC_TASK_ID"] = f"{replica.index:04}"
        return env

    def is_collateral(self, error: str) -> bool:
        # Every failed exchange is raised from there, in many wordings.
        return "collective/result.cc" in error or super().is_collateral(error)

    def succeeded(self, job: Job, replicas: Sequence[ReplicaState]) -> bool:
        master = [replica for replica in replicas if replica.role == "master"]
        return super().succeeded(job, master or replicas)


@hookimpl
def oarlock_jobs() -> list[type[JobInterface]]:
    return [XGBoost]
