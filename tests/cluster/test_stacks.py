"""Unedited scripts for Lightning, Transformers and Accelerate, as pods."""

import pytest

from stacks import assert_trains_as_under_torchrun


# A test for each stack, so that its forms share one run under plain torchrun.
@pytest.mark.parametrize(
    ("stack", "forms"),
    [
        ("lightning", ["--processes 2 -- torchrun train.py"]),
        ("fabric", ["-n 2 -- torchrun train.py", "--processes 2 -- python train.py"]),
        (
            "transformers",
            ["-n 2 -- accelerate launch train.py", "--processes 2 -- python train.py"],
        ),
        ("accelerate", ["-n 2 -- python train.py", "--processes 2 -- accelerate launch train.py"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.timeout(600)
def test_it_trains_as_under_torchrun(oarlock, lab, stack, forms):
    for form in forms:
        assert_trains_as_under_torchrun(oarlock, stack, form, "--runtime", "prod")


def test_pods_resume_after_a_restart(oarlock, lab, tmp_path):
    shared = {"accessModes": ["ReadWriteMany"], "storageClassName": lab.namespace}
    size = {"storage": "1Gi"}
    disk = {"path": str(tmp_path / "outputs"), "type": "DirectoryOrCreate"}
    volume = {**shared, "capacity": size, "hostPath": disk}
    lab.create("PersistentVolume", lab.namespace, spec=volume, cluster_wide=True)
    lab.create("PersistentVolumeClaim", "outputs", spec={**shared, "resources": {"requests": size}})
    lab.configure('output_claim = "outputs"')
    form = "-n 2 --max-restarts 1 -- python crash_once.py train.py"
    job = assert_trains_as_under_torchrun(oarlock, "lightning", form, "--runtime", "prod")
    assert oarlock.log(job.id, attempt=2).count("took 56 steps") == 2


@pytest.mark.parametrize("framework", ["pytorch", "paddle"])
def test_pods_that_never_meet_are_warned_of(oarlock, lab, framework):
    flags = ("--runtime", "prod", "-f", framework, "-n", 2)
    assert "process group" in oarlock("run", *flags, "--", "python", "-c", "pass").stderr
