"""`preload` on the local runtime. Where it can, a test compares with the same job without it."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest

from old_python import python36
from scratch import alive, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="preload needs Linux"),
]

HEAVY = """
import logging, os, random, sys
with open("imports", "a") as file:
    file.write("%d %s\\n" % (os.getpid(), os.environ.get("RANK")))
print("importing")
os.environ["SET_BY_HEAVY"] = "yes"
logging.basicConfig(stream=sys.stdout, format="%(message)s")
data = open("heavy.py", "rb", buffering=0)
late = None

class Registry:
    known = []
"""

PROBE = """
import atexit, json, logging, multiprocessing, os, pickle, random, signal, subprocess, sys
import threading, time
import heavy

class Own:
    def __del__(self):
        print("finalised", os.sep)

def square(n):
    return n * n

if __name__ == "__main__":
    rank = os.environ["RANK"]
    name = os.environ["KIND"] + rank
    heavy.late = open(name + ".late", "w")
    heavy.late.write("held by a preloaded module")
    unclosed = open(name + ".unclosed", "w")
    unclosed.write("held by the script")
    if rank == "0":
        heavy.Registry.known.append(square)
    else:
        own = Own()
    child = "import os, sys; print(os.getenv('RANK'), 'heavy' in sys.modules)"
    seen = {
        "argv": sys.argv,
        "path": sys.path,
        "main": [globals().get("__file__"), __package__, getattr(__spec__, "name", None)],
        "names": sorted(globals()),
        "flags": [str(sys.flags), sys.warnoptions],
        "variables": [os.environ.get(n) for n in ("RANK", "OARLOCK_INDEX", "SET_BY_HEAVY")],
        "name": open("/proc/self/comm").read(),
        "command": open("/proc/self/cmdline").read().rstrip("\\0"),
        "signals": [l for l in open("/proc/self/status") if l.startswith(("SigBlk", "SigIgn"))],
        "read": heavy.data.read(12).decode(),
        "input": sys.stdin.read(),
        "inherited": os.read(7, 12).decode(),
        "umask": os.umask(0),
        "pickled": pickle.loads(pickle.dumps(square))(3),
        "child": subprocess.check_output([sys.executable, "-c", child]).decode(),
    }
    if sys.argv[0] != "-c":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen["spawned"] = pool.map(square, [4])
    with open(name + ".json", "w") as file:
        json.dump([seen, random.random()], file)
    logging.warning("logged")
    atexit.register(print, "at exit")
    threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
"""

WAITS = """
import os, signal, subprocess, sys, time
import heavy

def note(what):
    with open("%s-%s" % (what, os.environ["OARLOCK_INDEX"]), "a") as file:
        file.write("%d\\n" % os.getpid())

def wait_here():
    while True:
        time.sleep(0.05)

signal.signal(signal.SIGUSR1, lambda *_: note("warned"))
signal.signal(signal.SIGTERM, lambda *_: (note("stopped"), sys.exit()))
held = b"x" * (100 << 20)
while time.process_time() < 0.5:
    pass
daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
with open("daemon-" + os.environ["OARLOCK_INDEX"], "w") as file:
    file.write(str(daemon.pid))
note("ready")
wait_here()
"""


@pytest.fixture
def project(oarlock):
    oarlock.write("heavy.py", HEAVY)
    return oarlock


def imports(project):
    """The pid of each process that imported `heavy`, and the RANK that it saw."""
    return [line.split() for line in (project.folder / "imports").read_text().splitlines()]


def pid_in(project, name):
    path = project.folder / name
    return int(eventually(lambda: path.exists() and path.read_text()))


def compare_with_plain(project, python, program):
    project.write("probe.py", PROBE)
    helper = f"{python} -m pip --version >/dev/null 2>&1;" * (program == "probe.py")
    command = f"umask 027; {helper} {python} -W ignore {program} $RANK 'a b' 7<probe.py"
    logs = {}
    for kind, flags in (("forked", ["--preload", "heavy"]), ("plain", [])):
        job = project.submit(
            *("-f", "pytorch", "-n", 2, "--env", f"KIND={kind}", *flags, "--", "sh", "-c", command)
        )
        project.until(job, "succeeded")
        logs[kind] = [project.log(job, replica=f"worker-{n}") for n in range(2)]
        if kind == "forked":
            parents = [pid for pid, rank in imports(project) if rank == "None"]
            assert len(parents) == 1
            assert not alive(int(parents[0]))
    draws = set()
    for rank in range(2):
        (forked, draw), (plain, _) = (
            json.loads((project.folder / f"{kind}{rank}.json").read_text()) for kind in logs
        )
        assert forked == plain
        assert forked["child"] == f"{rank} False\n"
        draws.add(draw)
        for ending in ("late", "unclosed"):
            assert (project.folder / f"forked{rank}.{ending}").read_text().startswith("held by")
        ours, theirs = (logs[kind][rank].replace("importing\n", "") for kind in logs)
        assert ours == theirs
        assert "logged\nthread\nat exit\n" in ours
    assert len(draws) == 2


@pytest.mark.parametrize("program", ["probe.py", "-m probe", '-c "$(cat probe.py)"'])
def test_a_forked_rank_is_like_any_python(project, program):
    compare_with_plain(project, "python", program)


@pytest.mark.old_python
def test_on_python_3_6(project):
    compare_with_plain(project, python36(), "probe.py")


def test_the_command_ends_as_its_rank_did(project):
    endings = {
        "code": "import sys; sys.exit(7)",
        "text": "import sys; sys.exit('bad')",
        "error": "def f():\n    raise ValueError('bad')\nf()",
        "syntax": "def (",
        "interrupt": "raise KeyboardInterrupt",
        "killed": "import os; os.kill(os.getpid(), 9)",
        "aborted": "import os; os.abort()",
    }
    for name, text in endings.items():
        project.write(f"{name}.py", text)
    command = f"ulimit -c 0; for n in {' '.join(endings)}; do python $n.py; echo $n $?; done"
    plain = project("run", "--", "sh", "-c", command).stdout
    forked = project("run", "--preload", "heavy", "--", "sh", "-c", command).stdout
    assert forked == "importing\n" + plain
    assert "code 7" in plain


@pytest.mark.parametrize("prefix", [[], ["env", "-u", "OARLOCK_SUPERVISOR"]])
def test_processes_share_a_parent_with_or_without_a_supervisor(project, prefix):
    project.write("seeds.py", "import random; random.seed(1)")
    code = "import os, random, heavy; print('rank', os.environ['RANK'], random.random())"
    flags = ["--processes", 3, "--preload", "heavy,seeds"]
    printed = project("run", *flags, "--", *prefix, "python", "-c", code).stdout
    lines = sorted(line for line in printed.splitlines() if line.startswith("rank"))
    assert lines == [f"rank {rank} 0.13436424411240122" for rank in range(3)]
    [(parent, _)] = imports(project)
    assert not alive(int(parent))


@pytest.mark.parametrize(("seed", "streams"), [("", 3), ("1", 1)])
def test_ranks_share_numpys_stream_only_if_a_module_chose_it(project, seed, streams):
    project.write("seeds.py", f"import numpy; numpy.random.seed({seed})")
    code = "import numpy, seeds; print('drew', numpy.random.random())"
    printed = project("run", "--processes", 3, "--preload", "seeds", "--", "python", "-c", code)
    assert len({line for line in printed.stdout.splitlines() if "drew" in line}) == streams


def test_the_parent_is_kept_for_the_next_attempt_unless_a_module_has_changed(project):
    project.write(
        "train.py",
        """
        import os, sys, heavy
        attempt = int(os.environ["OARLOCK_ATTEMPT"])
        print("edited", hasattr(heavy, "edited"))
        if attempt == 2:
            with open("heavy.py", "a") as file:
                file.write("edited = True")
        sys.exit(attempt < 3)
        """,
    )
    project.write(
        "job.toml",
        """
        preload = ["heavy"]
        max_restarts = 2
        restart_backoff = 0.01
        roles.worker.command = "python train.py"
        """,
    )
    job = project.submit("job.toml")
    project.until(job, "succeeded")
    assert [project.log(job, attempt=n) for n in (1, 2, 3)] == [
        *("importing\nedited False\n", "edited False\n", "importing\nedited True\n")
    ]
    assert not any(alive(int(pid)) for pid, _ in imports(project))


@pytest.mark.parametrize(("verb", "status"), [("stop", "terminated"), ("suspend", "suspended")])
def test_the_parent_ends_with_a_job_that_is_between_attempts(project, verb, status):
    project.write(
        "job.toml",
        """
        preload = ["heavy"]
        max_restarts = 1
        restart_backoff = "1h"
        roles.worker.command = "python -c 'exit(1)'"
        """,
    )
    job = project.submit("job.toml")
    project.until(job, "restarting")
    eventually(lambda: not any(one.live for one in project.client.status(job).replicas))
    [(parent, _)] = imports(project)
    assert alive(int(parent))
    project(verb, job)
    project.until(job, status)
    assert not alive(int(parent))


FAKE_DRIVER = "int cuCtxGetCurrent(void *context) { return %d; }"


@pytest.mark.parametrize(
    ("module", "said"),
    [
        (None, "has no module broken"),
        ("import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("import os; os.abort()", "Python crashed or was killed during the import"),
        ("import argparse; argparse.ArgumentParser().parse_args()", "parses the command line"),
        (
            "import threading as t; t.Thread(target=t.Event().wait, name='pump').start()",
            "starts the thread pump",
        ),
        (
            "import sys\nclass C: is_initialized = lambda: True\nsys.modules['torch.cuda'] = C",
            "has initialised CUDA",
        ),
    ],
)
def test_a_module_that_cannot_be_preloaded_fails_the_job(project, module, said):
    if module:
        project.write("broken.py", module)
    project.write("train.py", "open('ran', 'w')")
    job = project.submit("-n", 2, "--preload", "heavy,broken", "--", "python", "train.py")
    reason = project.until(job, "failed").reason
    assert said in reason
    assert "cannot preload broken" in project.log(job)
    assert not (project.folder / "ran").exists()


def test_a_loaded_cuda_driver_is_refused_only_once_it_is_initialised(project):
    project.write("driver.py", "import ctypes; ctypes.CDLL('./libcuda.so.1')")
    for answer, status in ((3, 0), (0, 1)):  # 3 is CUDA_ERROR_NOT_INITIALIZED
        source = project.write("cuda.c", FAKE_DRIVER % answer)
        subprocess.run(["cc", "-shared", "-o", "libcuda.so.1", source], check=True)
        result = project("run", "--preload", "driver", "--", "python", "-c", "1", status=status)
        assert ("has initialised CUDA" in result.stderr) == bool(status)


@pytest.mark.parametrize(
    ("command", "said"), [("sleep 1", "is not Python"), ("python -I train.py", "has -I")]
)
def test_a_command_that_cannot_be_forked_is_refused(project, command, said):
    result = project("submit", "--preload", "heavy", "--", *command.split(), status=None)
    assert result.returncode
    assert said in result.stderr
    assert not project.client.list()


def test_an_import_that_hangs_is_shown_and_ended(project):
    project.write("hangs.py", "import time\ntime.sleep(600)")
    flags = ["-n", 2, "--preload", "heavy,hangs", "--stall-timeout", "3s"]
    job = project.submit(*flags, "--", "python", "-c", "1")
    assert "stalled" in project.until(job, "failed").reason
    assert 'hangs.py", line 2' in project.log(job)
    assert not any(alive(int(pid)) for pid, _ in imports(project))


def start_waiting(project, *flags):
    project.write("waits.py", WAITS)
    project.write("job.toml", 'max_disruptions = 0\nroles.worker.command = ["python", "waits.py"]')
    job = project.submit("-n", 2, "--preload", "heavy", *flags, "job.toml")
    return job, [pid_in(project, f"{name}-{n}") for name in ("ready", "daemon") for n in range(2)]


def test_forked_trees_are_the_replicas_own(project):
    job, pids = start_waiting(project, "--warn-signal", "USR1", "--grace-period", "2s")
    shown = project("stack", job).stdout
    assert "wait_here" in shown
    assert "worker-1" in shown
    [top] = project.json("top", job)
    assert all(replica["memory"] > 100 << 20 for replica in top["replicas"])
    guest = "import sys; print('heavy' in sys.modules)"
    assert project("exec", job, "--", "python", "-c", guest).stdout == "False\n"

    project("suspend", job)
    info = project.until(job, "suspended")
    for index, pid in enumerate(pids[:2]):
        for name in ("warned", "stopped"):
            assert (project.folder / f"{name}-{index}").read_text() == f"{pid}\n"
    assert not any(map(alive, [*pids, int(imports(project)[0][0])]))
    [usage] = info.usage
    assert usage.cpu_time >= 1
    assert usage.peak_memory > 100 << 20


@pytest.mark.parametrize("victim", ["stub", "reaper", "supervisor", "parent"])
def test_no_rank_outlives_its_job_whichever_process_is_killed(project, victim):
    job, pids = start_waiting(project)
    [record] = project.home.glob("jobs/*/attempt-1/worker-0/process")
    stub, reaper = (
        psutil.Process(int(record.read_text().split()[0])),
        psutil.Process(pids[0]).parent(),
    )
    found = {"stub": stub, "reaper": reaper, "supervisor": stub.parent(), "parent": reaper.parent()}
    assert [one.name() for one in (stub, reaper)] == ["oarlock-stub", "oarlock-preload"]
    found[victim].kill()
    if victim == "parent":  # the ranks do not need it
        assert "wait_here" in project("stack", job).stdout
        project("stop", job, "--force")
    project.until(job, "terminated" if victim == "parent" else "failed")
    assert not any(map(alive, pids))


def test_the_parent_ends_with_a_job_whose_folder_was_deleted(project):
    job, pids = start_waiting(project)
    shutil.rmtree(project.home / "jobs" / job, ignore_errors=True)
    project("stop", job)
    project.until(job, "terminated")
    assert (project.folder / "stopped-0").exists()
    assert not any(map(alive, [*pids, int(imports(project)[0][0])]))


def test_stack_names_the_rank_in_a_breakpoint_and_attach_continues_it(project):
    project.write(
        "train.py",
        """
        import os, time
        if os.environ["OARLOCK_INDEX"] == "1":
            secret = 41
            breakpoint()
            open("go", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
        """,
    )
    job = project.submit("-n", 3, "--preload", "heavy", "--", "python", "train.py")
    eventually(lambda: "waiting in breakpoint()" in project.log(job))
    assert "worker-1" in project.json("stack", job)["verdict"]
    assert "42" in project("attach", job, input="p secret + 1\nc\n").stdout
    project.until(job, "succeeded")


def test_input_reaches_a_forked_rank(project):
    code = "import sys; print(input().upper(), 'heavy' in sys.modules)"
    result = project("run", "-i", "--preload", "heavy", "--", "python", "-c", code, input="hi\n")
    assert result.stdout.endswith("HI True\n")


TORCH = """
import json, os, sys
preloaded = "torch" in sys.modules
import numpy, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1) + dist.get_rank()
dist.all_reduce(total)
draws = [torch.rand(1).item(), numpy.random.rand()]
loader = torch.utils.data.DataLoader(range(4), num_workers=1)
work = (torch.ones(1 << 20) * 2).sum().item()
facts = [total.item(), torch.get_num_threads(), sum(loader).item(), work]
# One write, since under torchrun the ranks share their output.
sys.stdout.write(f"result {json.dumps([preloaded, facts, draws])}\\n")
dist.destroy_process_group()
"""


def results(text):
    return [
        json.loads(line.partition("result ")[2]) for line in text.splitlines() if "result " in line
    ]


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "how", [["-n", 2, "--", "python"], ["--processes", 2, "--", "torchrun"]], ids=["n", "torchrun"]
)
def test_torch(project, how):
    project.write("train.py", TORCH)
    # This starts OpenMP's threads, for which a fork would wait.
    project.write("busy.py", "import numpy.random, torch; (torch.ones(1 << 20) * 2).sum()")
    runs = []
    for flags in ([], ["--preload", "busy"]):
        job = project.submit(
            "-f", "pytorch", "--env", "OMP_NUM_THREADS=2", *flags, *how, "train.py"
        )
        assert not project.until(job, "succeeded", timeout=120).warnings
        reports = sorted(project.home.glob(f"jobs/{job}/attempt-1/*/report"))
        runs.append((results(project.log(job)), [set(r.read_text().split("\n")) for r in reports]))
    (plain, plain_reports), (forked, reports) = runs
    assert [one[:2] for one in forked] == [[True, one[1]] for one in plain]
    assert len({draw for one in forked for draw in one[2]}) == 4
    assert reports == plain_reports
    assert all("1 met" in report for report in reports)


@pytest.mark.frameworks
def test_a_rank_with_torch_keeps_its_exit_code_and_other_libraries_destructors(project):
    source = project.write(
        "last.c", 'int puts(const char *); __attribute__((destructor)) void f() { puts("last"); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "last.so", source], check=True)
    project.write(
        "ends.py",
        """
        import ctypes, sys
        import torch
        unclosed = open("unclosed", "a")
        unclosed.write("kept")
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"buffered\\n", ctypes.c_void_p(libc.fopen(b"written", b"a")))
        for library in sys.argv[1:]:
            ctypes.CDLL(library)
        sys.exit(7)
        """,
    )
    command = "python ends.py; echo $?; python ends.py ./last.so; echo $?"
    assert project("run", "--preload", "torch", "--", "sh", "-c", command).stdout == "7\nlast\n7\n"
    assert (project.folder / "written").read_text() == "buffered\n" * 2
    assert (project.folder / "unclosed").read_text() == "kept" * 2


LIGHTNING = """
import json, sys
preloaded = "lightning" in sys.modules
import lightning, torch
from lightning.pytorch.utilities import rank_zero_only

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

leads = bool(rank_zero_only(lambda: True)())
lightning.seed_everything(0)
model = Model()
trainer = lightning.Trainer(
    max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(model, torch.utils.data.DataLoader(torch.arange(8.0).view(8, 1)))
facts = [trainer.global_rank, leads, trainer.world_size, model.layer.weight.item()]
print("result", json.dumps([preloaded, facts]))
"""


@pytest.mark.stacks
def test_lightning_spans_the_gang_as_it_does_without_preload(project):
    project.write("train.py", LIGHTNING)
    plain, forked = (
        sorted(
            results(
                project("run", "-f", "pytorch", "-n", 2, *flags, "--", "python", "train.py").stdout
            )
        )
        for flags in ([], ["--preload", "lightning,transformers"])
    )
    assert forked == [[True, facts] for _, facts in plain]
    assert [facts[:3] for _, facts in forked] == [[0, True, 2], [1, False, 2]]
