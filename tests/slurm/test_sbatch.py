"""Batch scripts with the real srun, and the stand-ins compared with it."""

import difflib

import pytest

from batch_scripts import TRAPPED, check_trained, printed, write_job, write_training, write_trapping
from scratch import eventually

# Nodes are shown by their places in the job's list, and GPUs by theirs in the node's.
PROBE = r"""
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
export NODES="${nodes[*]}" last=${nodes[-1]}
show() { for name; do printf '%s=%s ' "$name" "$(printenv "SLURM_$name" || echo -)"; done; }
task() {
  local n=0 name
  for name in $NODES; do [ "$name" = "$(hostname)" ] && break; n=$((n + 1)); done
  gpus=$(echo "$CUDA_VISIBLE_DEVICES" | tr 23 01)
  echo "$(show PROCID LOCALID NODEID NTASKS NNODES JOB_NUM_NODES GTIDS TASKS_PER_NODE \
    NTASKS_PER_NODE CPUS_PER_TASK STEP_NUM_TASKS STEP_NUM_NODES STEP_ID)on $n $gpus"
}
export -f show task
echo "= $(show JOB_NAME NTASKS NPROCS NNODES JOB_NUM_NODES NTASKS_PER_NODE TASKS_PER_NODE \
  CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE MEM_PER_NODE GPUS GPUS_PER_NODE GPUS_PER_TASK \
  GPUS_ON_NODE PROCID LOCALID NODEID RESTART_COUNT)$CUDA_VISIBLE_DEVICES"
for options; do
  srun ${options/LAST/$last} bash -c task | sort | sed "s/^/= $options: /"
done
srun bash -c 'exit $((SLURM_PROCID ? 3 : 5))'; echo "= highest $?"
srun -K -n2 bash -c 'cd "$OARLOCK_OUTPUT_DIR"; [ $SLURM_PROCID = 0 ] && : >up && exec sleep 600
  until [ -e up ]; do sleep 0.1; done; exit 4'; echo "= ended $?"
srun -n1 -N1 bash -c 'kill -9 $$'; echo "= killed $?"
echo "= $(echo fed | srun -l cat | sort | xargs)"
echo "= $(A=1 B=2 srun -n1 -N1 --export=A,C=3 --chdir=/tmp /bin/sh -c 'echo $A,$B,$C,$PWD')"
echo "= $(A=1 srun -n1 -N1 --export=ALL,A=2 printenv A)"
echo "= $(scontrol show hostnames 'a[08-10,3],b,c[1-2]d[1-2]' | xargs)"
[ "$SLURM_SUBMIT_DIR" = "$PWD" ] && echo "= submitted here"
"""
SHAPES = {
    "per node": (
        {"processes": 2, "resources": {"cpu": 4, "memory": "1Gi", "gpu": 2}},
        ["ntasks-per-node", "cpus-per-task", "mem", "gres"],
        ["", "-n3", "-n1", "-mcyclic", "-N1 -n2 -w LAST", "-r1 -N1 -n1 --gpus=1", "-w LAST"],
    ),
    "per task": (
        {"processes": 2, "resources": {"gpu": 2}},
        ["ntasks-per-node", "gpus-per-task"],
        ["", "-N1 -n1 -x LAST"],
    ),
    "only nodes": ({}, [], ["", "-N1", "--ntasks-per-node=1"]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_stand_ins_answer_as_slurm_does(oarlock, lab, shape):
    role, asked, arguments = SHAPES[shape]
    lab.configure('[runtimes.here]\ntype = "local"\ncapacity = { cpu = 8, gpu = 4 }\n')
    file = write_job(oarlock, PROBE, role=role, sbatch={"asked": asked, "arguments": arguments})
    ids = [oarlock.submit(file, "--runtime", runtime) for runtime in ("hpc", "here")]
    real, ours = (oarlock.client.wait(job, timeout=200) for job in ids)
    assert (real.status, ours.status) == ("succeeded", "succeeded")
    assert "highest 5" in printed(oarlock.log(real.id)), oarlock.log(real.id)
    differences = difflib.ndiff(*(printed(oarlock.log(job.id)) for job in (real, ours)))
    differences = [line for line in differences if line[0] in "+-"]
    assert not differences, "\n".join(differences)
    assert real.warnings == ours.warnings
    assert "the script exited with 0, but srun exited with code 5" in real.warnings[0]
    assert len({replica.node for replica in real.replicas}) == 2


def test_lightning_takes_its_ranks_from_slurm(oarlock, lab):
    script = write_training(oarlock, "lightning")
    job = oarlock.json("run", script)
    check_trained(oarlock.log(job["id"]), 1)
    assert job["warnings"] == []


def test_a_restart_clears_the_steps_and_a_stop_lets_tasks_save(oarlock, lab):
    body = """
    echo "= $SLURM_JOB_ID ${SLURM_RESTART_COUNT-first}"
    if [ -z "$SLURM_RESTART_COUNT" ]; then
      srun sh -c 'trap "" TERM; touch up$SLURM_PROCID; sleep 600' &
      until [ -e up0 ] && [ -e up1 ]; do sleep 0.1; done
      kill -9 $(pgrep -P $!); exit 7
    fi
    srun sh -c 'trap "sleep 1; echo = saved; exit" TERM; echo = ready; while :; do sleep 1; done'
    """
    job = oarlock.submit(write_job(oarlock, body, max_restarts=1, grace_period=60))
    eventually(lambda: printed(oarlock.log(job)).count("ready") == 2, 120)
    slurm_id = lab.slurm_id(job)
    assert "worker-0 exited with code 7" in lab.reasons(job)[0]
    oarlock("stop", job)
    assert printed(oarlock.log(job, attempt=2)) == [f"{slurm_id} 1", *["ready"] * 2, *["saved"] * 2]


def test_an_array_that_leaves_a_node_idle(oarlock, lab):
    script = """\
    #!/bin/sh
    #SBATCH -N 2 -J shards --array=3,5 -o logs/%x-%a.out
    echo "= $SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT {index} $(cat logs/*.out | wc -c)"
    echo "= $SLURM_ARRAY_JOB_ID" logs/*
    """
    oarlock("run", oarlock.write("array.sh", script))
    jobs = sorted(oarlock.client.list(), key=lambda job: job.name)
    first, second = (printed(oarlock.log(job.id)) for job in jobs)
    array = int(first[1].split()[0])
    assert first == ["3 of 2 {index} 0", f"{array} logs/shards-3.out"]
    assert second == ["5 of 2 {index} 0", f"{array} logs/shards-5.out"]
    assert "the job had 2 nodes, but srun used none" in jobs[0].warnings[0]


def test_a_trap_is_warned_and_can_pass_that_on(oarlock, lab):
    job = oarlock.client.wait(oarlock.submit(write_trapping(oarlock)), timeout=200)
    assert printed(oarlock.log(job.id)) == TRAPPED
