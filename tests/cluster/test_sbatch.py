"""Batch scripts as pods."""

import pytest

from batch_scripts import check_trained, printed, write_job, write_training

SPREAD = """pods.pod_patch.spec.topologySpreadConstraints = [{ maxSkew = 1, \
topologyKey = 'kubernetes.io/hostname', whenUnsatisfiable = 'DoNotSchedule', \
labelSelector.matchLabels.a = 'b' }]"""


@pytest.mark.nodes
def test_torchrun_trains_across_nodes(oarlock, lab):
    lab.configure(SPREAD)
    script = write_training(oarlock, "torchrun")
    job = oarlock.json("run", script, "--runtime", "prod", "-l", "a=b")
    check_trained(oarlock.log(job["id"]), 1)
    assert len({replica["node"] for replica in job["replicas"]}) == 2
    assert job["warnings"] == []


def test_names_gpus_and_warnings(oarlock, lab):
    body = r"""
    nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
    [ "$(hostname)" = "${nodes[0]}" ] && echo "= first"
    address=$(srun -N1 -n1 -w "${nodes[1]%%.*}" hostname --ip-address)
    [ "$address" = "$(getent ahostsv4 "${nodes[1]}" | awk 'NR == 1 {print $1}')" ] && echo "= found"
    export TEXT='$(HOME) $$'
    srun sh -c 'echo "= $SLURM_PROCID $OARLOCK_INDEX $CUDA_VISIBLE_DEVICES $TEXT"' | sort
    srun sh -c 'exit $SLURM_PROCID'; true
    """
    role, sbatch = {"processes": 2, "resources": {"gpu": 2}}, {"asked": ["gpus-per-task"]}
    file = write_job(oarlock, body, role=role, sbatch={**sbatch, "output": "%j.out"})
    job = oarlock.json("run", file, "--runtime", "prod")
    tasks = [f"{task} {task // 2} {task % 2} $(HOME) $$" for task in range(4)]
    assert printed(oarlock.log(job["id"])) == ["first", "found", *tasks]
    assert "the script exited with 0, but srun exited with code 3" in job["warnings"][0]
