"""Generated requests. The runtime is in memory, so no generated command is ever run."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

pytestmark = pytest.mark.slow

IN_MEMORY = """
from oarlock import hookimpl
from oarlock.testing import MemoryCluster

cluster = MemoryCluster()

@hookimpl
def oarlock_runtimes():
    return [cluster.runtime]
"""


def test_no_generated_request_is_a_server_error(oarlock, server):
    oarlock.configure('[runtimes.local]\ntype = "memory"\ncapacity = { cpu = 8 }')
    server.start(env=oarlock.install("in-memory", IN_MEMORY))
    schema = schemathesis.openapi.from_dict(server.http.get("/api/v1/openapi.json").json())
    statuses = []

    def fuzz(operation, mode):
        job = server.submit("x", role={"max_replicas": 2}, suspend="logs" not in operation.path)
        real = {"job": job, "name": "fuzzed"}

        @seed(0)
        @settings(
            max_examples=8,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=[*HealthCheck],
        )
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            if len(statuses) % 3:  # or nearly every reply would be a 404
                for key in real.keys() & (case.path_parameters or {}).keys():
                    case.path_parameters[key] = real[key]
            headers = {"Authorization": f"Bearer {server.token}"}
            response = case.call(base_url=server.url, headers=headers, timeout=60)
            assert response.status_code < 500, f"{case.as_curl_command()}\n{server.log()}"
            statuses.append(response.status_code)
            if response.status_code >= 400:
                assert response.json()["error"]["message"]

        check()

    server.client.queues.create("fuzzed")
    operations = [result.ok() for result in schema.get_all_operations()]
    # A stream has no end to wait for.
    for operation in operations:
        takes_input = operation.body or [*operation.iter_parameters()]
        if takes_input and not operation.path.endswith("/stream"):
            for mode in GenerationMode:
                fuzz(operation, mode)
    assert len(statuses) > 300
    assert {200, 201, 400, 404} <= {*statuses}
