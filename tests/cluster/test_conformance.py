import pytest

from oarlock.testing import RuntimeConformance
from oarlock_kubernetes import KubernetesRuntime


class TestKubernetes(RuntimeConformance):
    plugin = KubernetesRuntime

    @pytest.fixture
    def connect(self, lab, context):
        lab.grant("oarlock-nodes")
        return lab.connector(context)

    @pytest.fixture
    def job_keys(self, lab):
        return {"image": lab.image}
