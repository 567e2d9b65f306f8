"""The way to a running replica: an srun step on its node, and from there into its container."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

from . import node, records, slurm
from .scripts import NOT_RUNNING, check_agent

_SETUP_SECONDS = 20.0
# Both together are less than the host waits before it kills us.
_HANGUP_SECONDS, _CANCEL_SECONDS = 1.7, 0.8


def way_in(folder: str, number: int, replica: str, for_input: bool) -> "dict[str, list[str]]":
    """On the login node: the `arguments` for its Python, and the `prefix` for the command.

    What the replica's folder can tell is not left to a step, which costs Slurm's controller more.
    """
    check_agent(folder)
    own = f"{folder}/attempt-{number}/{replica}"
    records.names(os.path.dirname(own))
    present = records.names(own)
    plan = records.read(f"{own}/plan.json")
    if not plan or "exit" in present or (for_input and "input" not in present):
        raise slurm.NoAnswerError(NOT_RUNNING)
    place, until = plan["place"], time.monotonic() + _SETUP_SECONDS
    ready = "input" if for_input else "set-up" if place["setup"] else "process"
    while ready not in present:
        if "exit" in present or not present:
            raise slurm.NoAnswerError(NOT_RUNNING)
        if time.monotonic() > until:
            raise slurm.NoAnswerError(f"{replica} has not yet got through its setup")
        time.sleep(0.1)
        present = records.names(own)
    srun = ["srun", f"--jobid={records.claimant(folder)}", f"--nodelist={place['node']}"]
    srun += ["--overlap", "--nodes=1", "--ntasks=1", "--job-name=oarlock-exec", "--quiet"]
    srun += ["--mpi=none", "--export=ALL", "--chdir=/", "--whole", "--mem=0", "--cpu-bind=none"]
    # All that the job has there, so that they have the numbers that the replica knows them by.
    # Slurm may refuse them unless they are asked for as the job's were.
    about = records.read(f"{folder}/agent.json")
    srun += [f"{about['gpu_flag']}{place['gpus']}"] if place["gpus"] else []
    python, agent = [about["python"], "-IS"], f"{folder}/agent.zip"
    enter = [*python, f"{folder}/supervisor.zip", "--enter", own]
    return {
        "arguments": [agent, "--step", *srun, *enter],
        "prefix": [*python, agent, "--join", own] if place["contained"] else [],
    }


def run_step(words: "list[str]") -> None:
    """The step ends with its input. But srun may be waiting for Slurm, or for a silent node."""
    env = slurm.without_settings(dict(os.environ))
    try:
        srun = subprocess.Popen(words, env=env, cwd="/", preexec_fn=_die_with_parent)
    except OSError as error:
        sys.exit(f"cannot run srun: {error}")
    hangup = select.poll()
    hangup.register(0, select.POLLRDHUP)
    while srun.poll() is None and not hangup.poll(50):
        pass
    for patience, end in ((_HANGUP_SECONDS, srun.terminate), (_CANCEL_SECONDS, srun.kill)):
        try:
            srun.wait(patience)
        except subprocess.TimeoutExpired:
            end()


def _die_with_parent() -> None:
    node.quit_with_parent(signal.SIGKILL)


def join(own: str, words: "list[str]") -> None:
    """Become the command, in the replica's container if the kernel allows that.

    It does not for an Apptainer that is setuid, so there the command gets a second container.
    """
    apptainer = records.read(f"{own}/plan.json")["place"]["apptainer"]
    with open(f"{own}/process") as record:
        pid = int(record.read().split()[0])
    env, cwd = dict(os.environ), os.getcwd()
    try:
        if apptainer:
            pid, env = _contained(pid)
            cwd = env.get("PWD", cwd)
        node.join_namespaces(pid)
        os.chdir(cwd)
    except (OSError, ImportError) as error:
        if not apptainer:
            _fail(f"cannot enter the replica's container: {error}", 126)
        words, env = [*apptainer, *words], dict(os.environ)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, env)
    except OSError as error:
        _fail(f"cannot run {words[0]}: {error.strerror}", 127)


def _contained(command: int) -> "tuple[int, dict[str, str]]":
    """The first process inside, and its variables, which include the image's."""
    tree = [command]
    for pid in tree:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            entries = (entry.partition("=") for entry in os.fsdecode(file.read()).split("\0"))
            env = {name: value for name, _, value in entries if name}
            inside = not os.path.samefile(f"/proc/{pid}/root", "/")
            if inside and "SINGULARITY_CONTAINER" in env and "OARLOCK_JOB_ID" in env:
                env.pop("OARLOCK_REPORT_FILE", None)  # a guest must not speak for the replica
                return pid, env
        tree += node.children(pid)
    raise ProcessLookupError


def _fail(message: str, code: int) -> None:
    os.write(2, os.fsencode(f"oarlock: {message}\n"))
    sys.exit(code)


def main() -> None:
    if sys.argv[1] == "--step":
        run_step(sys.argv[2:])
    else:
        join(sys.argv[2], sys.argv[3:])
