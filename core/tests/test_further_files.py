"""What a reader finds outside a job's own file, and other things that converted jobs need."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from oarlock import FrameworkVersion, InputError, JobReader, hookimpl

KIND = FrameworkVersion("Recipe", "example.org/v1")


class Recipes(JobReader):
    name = "recipes"

    def read(self, source, warn):
        return None

    def read_with(self, source, warn, context):
        if self.is_further_file(source):
            raise InputError("is only a recipe")
        seen = {
            "FURTHER": "+".join(each.text for each in context.further),
            "OFFLINE": str(context.offline),
            "FOUND": str(context.lookup(KIND, "absent", None)),
        }
        return [{"labels": seen, "roles": {"worker": {"command": "true"}}}]

    @classmethod
    def is_further_file(cls, source):
        return source.text.startswith("recipe")


@hookimpl
def oarlock_readers():
    return [Recipes]


def test_further_files_reach_each_job_and_are_not_jobs(simulate, tmp_path):
    client = simulate(plugins=[SimpleNamespace(oarlock_readers=oarlock_readers)]).client
    files = [tmp_path / name for name in ("recipe1", "a", "recipe2", "b")]
    for file in files:
        file.write_text(file.name)
    jobs = client.submit_all(files)
    assert [job.name for job in jobs] == ["a", "b"]
    seen = {"FURTHER": "recipe1+recipe2", "OFFLINE": "False", "FOUND": "None"}
    assert [job.labels for job in jobs] == [seen, seen]
    assert client.validate(files[1])[0].labels == seen | {"FURTHER": "", "OFFLINE": "True"}
    with pytest.raises(InputError, match="recipe1: is only a recipe"):
        client.submit_all(files[::2])


def test_attempts_can_be_counted_from_zero(sim):
    worker = {"command": ["echo", "$(OARLOCK_EARLIER_ATTEMPTS)"]}
    job = {"expand": True, "max_restarts": 3, "restart_backoff": 0, "roles": {"worker": worker}}
    job_id = sim.client.submit(job).id
    for earlier in "01":
        sim.advance(10)
        assert [each.spec.command for each in sim.cluster.pods(job_id)] == [("echo", earlier)]
        sim.cluster.exit(job_id, code=1)
        sim.settle()


def test_a_service_without_ports_may_end_while_others_start(sim):
    roles = {"helper": {"command": "true", "service": True}, "worker": {"command": "true"}}
    job_id = sim.client.submit({"roles": roles}).id
    sim.settle()
    worker = next(each for each in sim.cluster.pods(job_id) if each.spec.role == "worker")
    worker.state = replace(worker.state, status="pending")
    sim.cluster.exit(job_id, "helper-0")
    sim.advance(60)
    assert not sim.client.status(job_id).status.final
    sim.cluster.exit(job_id, "worker-0")
    sim.settle()
    assert sim.client.status(job_id).status == "succeeded"
