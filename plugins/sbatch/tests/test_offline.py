"""What needs no process."""

from types import SimpleNamespace

import pytest

from oarlock import InputError, JobSpec
from oarlock.testing import JobConformance
from oarlock_sbatch._job import BatchJob
from oarlock_slurm._batch import shape

pytest_plugins = ["oarlock.testing"]
SCRIPT = "#!/bin/bash\nsrun true\n"


class TestBatchJob(JobConformance):
    plugin = BatchJob

    @pytest.fixture
    def job_keys(self):
        return {"roles": {"worker": {"replicas": 3}}, "options": {"sbatch": {"script": SCRIPT}}}


@pytest.mark.parametrize(
    ("role", "options", "words"),
    [
        ({}, {}, "script: is required"),
        ({}, {"script": "srun true"}, "must start with the line"),
        ({}, {"script": "#!/bin/sh\r\ntrue"}, "Windows line ends"),
        ({}, {"script": SCRIPT + "#" * (128 << 10)}, "over 128 KiB"),
        ({"command": "true"}, {"script": SCRIPT}, "cannot be given beside a script"),
        ({"max_replicas": 2}, {"script": SCRIPT}, "fixed number of nodes"),
        ({"processes": 2}, {"script": SCRIPT, "ntasks": 3}, "must be from 1 to 2"),
    ],
    ids=range(7),
)
def test_a_wrong_job_is_refused(simulate, role, options, words):
    job = {"framework": "sbatch", "roles": {"worker": role}, "options": {"sbatch": options}}
    with pytest.raises(InputError, match=words):
        simulate().client.submit(job)


@pytest.mark.parametrize(
    ("options", "own", "flags"),
    [
        ({}, {}, "nodes=2 ntasks-per-node=4 cpus-per-task=2 mem=8192M gres=gpu:4"),
        (
            {"asked": ["ntasks", "mem-per-cpu", "gpus-per-task"], "spread": True, "ntasks": 7},
            {},
            "ntasks=7 cpus-per-task=2 mem-per-cpu=1024M gpus-per-task=1",
        ),
        (
            {"asked": ["ntasks-per-gpu", "cpus-per-gpu", "mem-per-gpu", "gpus"]},
            {},
            "nodes=2 ntasks-per-gpu=1 cpus-per-gpu=2 mem-per-gpu=2048M gpus=8",
        ),
        (
            {},
            {"mem": "0", "gres": "fpga"},
            "nodes=2 ntasks-per-node=4 cpus-per-task=2 gpus-per-node=4",
        ),
    ],
)
def test_slurm_is_asked_in_the_scripts_words(options, own, flags):
    role = {"replicas": 2, "processes": 4, "resources": {"cpu": 8, "memory": "8Gi", "gpu": 4}}
    spec = JobSpec.model_validate({"roles": {"worker": role}, "options": {"sbatch": options}})
    assert " ".join(f"{flag}={value}" for flag, value in shape(spec, "", own).items()) == flags


@pytest.mark.parametrize(
    ("runtime", "asked", "needed"),
    [("slurm", "gres", ["options.slurm"]), ("slurm", "gpus-per-task", []), ("local", "gres", [])],
)
def test_only_a_request_that_quotas_cannot_count_needs_a_grant(runtime, asked, needed):
    required = []
    user = SimpleNamespace(runtime_type=runtime, require=lambda grant, *_: required.append(grant))
    BatchJob.check_grants({"script": SCRIPT, "spread": True, "asked": ["ntasks", asked]}, user)
    assert [*filter(None, required)] == needed


@pytest.mark.parametrize(
    ("resources", "nodes"), [({}, None), ({"gpu": 1}, 1), ({"memory": "1G"}, 1)]
)
def test_what_each_node_gets_unasked_fixes_their_number(resources, nodes):
    options = {"sbatch": {"script": SCRIPT, "spread": True, "asked": ["ntasks"]}}
    role = {"processes": 512, "resources": resources}
    spec = JobSpec.model_validate({"roles": {"worker": role}, "options": options})
    assert shape(spec, "", {}).get("nodes") == nodes
