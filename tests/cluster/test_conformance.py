import pytest

from oarlock.testing import RuntimeConformance
from oarlock_kubernetes import KubernetesRuntime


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
