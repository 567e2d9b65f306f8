import pytest

from oarlock import FrameworkVersion, LogRequest, Pod
from oarlock.testing import RuntimeConformance
from oarlock_kubernetes import KubernetesRuntime
from scratch import eventually


class TestKubernetes(RuntimeConformance):
    plugin = KubernetesRuntime

    @pytest.fixture
    def connect(self, lab, context):
        lab.grant("oarlock-nodes")
        # Oarlock itself never replaces or deletes a single ConfigMap.
        lab.kubectl("create", "role", "more", "--verb=update,delete", "--resource=configmaps")
        account = f"--serviceaccount={lab.namespace}:oarlock"
        lab.kubectl("create", "rolebinding", "more", "--role=more", account)
        return lab.connector(context)

    @pytest.fixture
    def job_keys(self, lab):
        return {"image": lab.image}

    def test_a_forced_stop_keeps_a_log_that_nobody_follows(self, lab, runtime, job):
        command = ("sh", "-c", "echo up; exec sleep 600")
        pods = [
            Pod(role=role, index=index, command=command, env={}, image=lab.image)
            for role, index in job.members()
        ]
        runtime.allot(job, {"worker": ()})
        runtime.create_pods(job, pods)
        eventually(lambda: {state.status for state in runtime.list_pods(job)} == {"running"})
        eventually(lambda: lab.kubectl("logs", f"{job.id}-1-worker-1", "-c", "main"))
        runtime.stop_pods(job, force=True)
        eventually(lambda: not runtime.list(FrameworkVersion("Pod", "v1")))
        assert runtime.read_log(job, LogRequest(replica="worker-1")).data == b"up\n"
