"""What released frameworks and programs may do with the objects that they are given."""

import dataclasses
import json
import subprocess
import typing
from types import SimpleNamespace

import oarlock as api


class Patient(api.ReplicatedJob):
    framework = "patient"

    def environment(self, replica, peers):
        return {"FIELDS": json.dumps([*dataclasses.asdict(replica)])}

    def ready_command(self, replica):
        return ["test", "$(WORD)", "=", "$(WORD)", "-a", str(len(replica.peers["w"])), "=", "2"]


def test_a_ready_command_never_turns_a_jobs_values_into_shell_code(simulate):
    sim = simulate(plugins=[SimpleNamespace(oarlock_jobs=api.hookimpl(lambda: [Patient]))])
    roles = {"w": {"command": ["echo", "$(WORD)"], "replicas": 2}}
    job = {"framework": "patient", "expand": True, "env": {"WORD": "it's"}, "roles": roles}
    command = sim.client.dry_run(job)[0]["command"]
    assert subprocess.check_output(command, text=True, timeout=60) == "it's\n"


def test_the_clients_annotations_can_be_resolved():
    assert typing.get_type_hints(api.Client.submit)["return"] is api.JobInfo
