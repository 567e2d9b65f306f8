"""The code that runs on the cluster. It is for Python 3.6 or later, with no packages.

`server` answers the host on the login node. `agent` is the batch job, and starts a `task` with srun
for each share of the allocation. They meet in the allocation's folder:

    plan.json         what to run, from the host
    asked, submitted  sbatch was called; and its answer
    claim             the id of the one Slurm job that may run the plan, or "cancelled"
    code.tar.gz       the snapshot, if the agent is to unpack it
    agent.json        what a further step must know: the agent's Python, and how to ask for GPUs
    stop              the host's request
    ask-ID, answer-ID a script for the replicas, and what they printed (see `scripts`)
    slurm.out         what Slurm and the agent print
    attempt-N/        state.json from the agent, and a folder with each replica's log
    end.json          the last attempt's state, once nothing runs any more

That folder goes when the host has read it. What held jobs must know lasts longer, in `verdicts`.
"""
