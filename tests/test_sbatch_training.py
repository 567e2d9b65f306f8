"""The usual batch scripts, training on this machine."""

import pytest

from batch_scripts import check_trained, write_training

pytestmark = pytest.mark.stacks


def test_torchrun_plain_tasks_and_lightning_each_form_one_group(oarlock):
    job = oarlock.json("run", write_training(oarlock, "torchrun", "tasks", "lightning"))
    check_trained(oarlock.log(job["id"]), 3)
    assert job["warnings"] == []
