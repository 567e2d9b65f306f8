"""Unedited scripts for Lightning, Transformers and Accelerate, with the real libraries on CPUs."""

import json
import re

import pytest

from foreign import kubeflow, replica
from stacks import QUIET, SCRIPTS, assert_trains_as_under_torchrun, learnt, place, under_torchrun

pytestmark = pytest.mark.stacks


@pytest.fixture(autouse=True)
def _no_settings_of_this_account(monkeypatch, tmp_path):
    for name, value in {**QUIET, "HF_HOME": str(tmp_path / "huggingface")}.items():
        monkeypatch.setenv(name, value)


def by_stack(*cases):
    """Under `--dist loadgroup`, a stack's tests share one worker, and its run of plain torchrun."""
    return [pytest.param(*case, marks=pytest.mark.xdist_group(case[0])) for case in cases]


def run(oarlock, script, *flags, status=0):
    """The job, and its log."""
    oarlock.write("script.py", script)
    flags = ("-f", "pytorch", "--name", "job", *flags)
    log = oarlock("run", *flags, "--", "python", "script.py", status=status).stdout
    return oarlock.client.status("job"), log


@pytest.mark.parametrize(
    ("stack", "form"),
    by_stack(
        ("lightning", "-n 2 -- torchrun train.py"),
        ("fabric", "-n 2 -- python train.py"),
        ("fabric", "--processes 2 -- python train.py"),
        ("fabric", "-n 2 -- fabric run train.py"),
        ("transformers", "--processes 2 -- accelerate launch --num_processes 2 train.py"),
        ("accelerate", "-n 2 -- python train.py"),
        ("accelerate", "--processes 2 -- python train.py"),
        ("accelerate", "-n 2 -- accelerate launch --cpu train.py"),
        # The launcher that it uses for GPUs also runs without them.
        ("accelerate", "-n 2 -- accelerate launch --multi_gpu --main_process_port 1 train.py"),
        # Without the start-up code, the variables alone size it.
        ("fabric", "-n 2 -- env PYTHONPATH=. python train.py"),
    ),
)
def test_it_trains_as_under_torchrun(oarlock, stack, form):
    assert_trains_as_under_torchrun(oarlock, stack, form)


@pytest.mark.parametrize(
    ("stack", "files"),
    by_stack(
        ("lightning", ["epoch=11-step=96.ckpt", "last.ckpt"]),
        ("transformers", ["checkpoint-40", "checkpoint-60"]),
    ),
)
def test_the_example_trains(oarlock, stack, files):
    log = oarlock("run", SCRIPTS[stack].with_name("job.toml")).stdout
    assert learnt(log) == under_torchrun(stack)
    [output] = oarlock.client.outputs(stack)
    assert sorted(path.name for path in output.iterdir()) == files


@pytest.mark.parametrize(("stack", "steps_left"), by_stack(("lightning", 56), ("transformers", 20)))
def test_replicas_resume_after_a_restart(oarlock, stack, steps_left):
    form = "-n 2 --max-restarts 1 -- python crash_once.py train.py"
    job = assert_trains_as_under_torchrun(oarlock, stack, form)
    assert oarlock.log(job.id, attempt=2).count(f"took {steps_left} steps") == 2


# Each is a process's first Trainer or Fabric, in a fork that shares the slow import.
SIZES = """
    import os, sys, lightning

    class Subclass(lightning.Trainer):
        pass

    def show(kind, *calls):
        if os.fork() == 0:
            for arguments in calls:
                made = kind(**arguments)
            strategy = made.strategy
            shape = getattr(strategy, "num_nodes", 1), getattr(strategy, "num_processes", 1)
            print(f"{kind.__name__} {calls}: {shape}\\n", end="")
            os._exit(0)
        os.wait()

    for kind in (lightning.Trainer, Subclass, lightning.Fabric):
        for calls in eval(os.environ["CALLS"]):
            show(kind, *calls)
"""


@pytest.mark.parametrize(
    ("flag", "shapes"),
    [
        (
            "-n",
            {
                "({},)": (2, 1),
                "({'devices': 1},)": (2, 1),
                "({'devices': 2},)": (1, 2),
                "({'num_nodes': 2},)": (2, 1),
                "({'num_nodes': 1},)": (1, 1),
                "({}, {})": (2, 1),
                "({}, {'devices': 1})": (1, 1),
            },
        ),
        (
            "--processes",
            {
                "({},)": (1, 2),
                "({'devices': 'auto', 'num_nodes': 1},)": (1, 2),
                "({'devices': 2},)": (1, 2),
                "({'devices': 1},)": (1, 1),
                "({'num_nodes': 2},)": (2, 1),
                "({'devices': 2}, {})": (1, 1),
            },
        ),
    ],
)
def test_lightning_keeps_the_sizes_that_a_script_passes(oarlock, flag, shapes):
    _, log = run(oarlock, SIZES, flag, 2, "--env", f"CALLS=[{', '.join(shapes)}]")
    for kind in ("Trainer", "Subclass", "Fabric"):
        found = re.findall(rf"{kind} (\(.*\)): \((\d), (\d)\)", log)
        assert sorted(found) == sorted([(k, str(n), str(d)) for k, (n, d) in shapes.items()] * 2)


FIT = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())
        def {hook}(self):
            pass

    trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False, {arguments})
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 1)))
    ranks = trainer.strategy.reduce(torch.ones(1), reduce_op="sum").item()
    print(f"rank {{trainer.global_rank}} met {{ranks:.0f}}\\n", end="")
    trainer.strategy.barrier()
"""


def test_two_devices_may_be_two_replicas_but_each_prepares_the_data(oarlock):
    job, log = run(oarlock, FIT.format(arguments="devices=2", hook="prepare_data"), "-n", 2)
    assert sorted(re.findall(r"rank (\d) met 2", log)) == ["0", "1"]
    assert "trains alone" not in log
    [warning] = job.warnings
    assert re.match("prepare_data ran in several replicas .* --processes 2$", warning)


def test_a_trainer_that_is_told_to_run_alone_is_named(oarlock):
    job, log = run(
        oarlock, FIT.format(arguments="devices=1", hook="prepare_data"), "--processes", 2
    )
    assert log.count("warning: this Trainer trains alone") == 1
    [warning] = job.warnings
    assert re.search("process group: Lightning's Trainer .* devices=2, num_nodes=1", warning)


def test_a_trainer_with_one_device_predicts_the_whole_of_the_scripts_own_shard(oarlock):
    script = """
        import os, lightning, torch
        class Model(lightning.LightningModule):
            def predict_step(self, batch):
                return batch
        shard = torch.utils.data.DataLoader(range(8)[int(os.environ["RANK"]) :: 2])
        trainer = lightning.Trainer(devices=1, logger=False, enable_progress_bar=False)
        print("got", torch.cat(trainer.predict(Model(), shard)).tolist())
    """
    log = run(oarlock, script, "-n", 2)[1]
    assert sorted(re.findall(r"got (.*)", log)) == ["[0, 2, 4, 6]", "[1, 3, 5, 7]"]


def test_a_replica_of_one_process_uses_one_of_its_devices(oarlock):
    # A stand-in for a replica that sees two GPUs.
    script = FIT.format(arguments="", hook="on_fit_end")
    two = "lightning.pytorch.accelerators.CPUAccelerator.auto_device_count = lambda *_: 2"
    log = run(oarlock, script.replace("    trainer =", f"    {two}\n    trainer ="), "-n", 2)[1]
    assert sorted(re.findall(r"rank (\d) met 2", log)) == ["0", "1"]


def test_in_a_pytorchjob_lightning_starts_a_process_for_each_device(oarlock):
    script = FIT.format(arguments="devices=2, num_nodes=2", hook="on_fit_end")
    script = oarlock.write("script.py", f"    import os; os.environ['LOCAL_RANK']{script}")
    pod = replica(restart="Never", command=["python", str(script)])
    log = oarlock("run", "-", input=json.dumps(kubeflow(roles={"Master": pod, "Worker": pod})))
    assert sorted(re.findall(r"rank (\d) met 4", log.stdout)) == ["0", "1", "2", "3"]


def test_main_process_first_in_replicas_that_share_a_disk(oarlock):
    script = """
        from transformers import TrainingArguments
        with TrainingArguments("out").main_process_first():
            pass
    """
    [warning] = run(oarlock, script, "-n", 2)[0].warnings
    assert re.match("main_process_first ran in several replicas .* --processes 2$", warning)


def test_a_job_that_asks_for_gpus_is_not_joined_up_on_cpus(oarlock):
    oarlock.configure('[runtimes.local]\ntype = "local"\ncapacity = { gpu = 2 }')
    place("accelerate", oarlock.folder)
    job, log = run(oarlock, "import train", "-n", 2, "--gpu", 1)
    assert log.count("rank 0 of 1") == 2
    assert re.search("process group: Accelerate", job.warnings[0])


def test_an_accelerator_that_the_job_does_not_name_is_not_passed_over(oarlock):
    # A stand-in for a GPU that a pod gets from a patch.
    script = """
        import os, torch
        from accelerate import PartialState
        PartialState.default_device = torch.device("meta")
        print("on", PartialState().device, os.environ.get("ACCELERATE_USE_CPU"))
    """
    assert run(oarlock, script, "-n", 2)[1].count("on meta None") == 2
