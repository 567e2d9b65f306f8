"""The home's disk fills while jobs run, and is then given room.

The scenario runs in a process of its own, as a mount and a limit both belong to a process.
"""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from scratch import ROOT, Scratch, alive, eventually

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
MOUNT = ["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "none"]


@contextlib.contextmanager
def tmpfs_filled(oarlock):
    filler = oarlock.home / "filler"
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    try:
        yield "the disk is full"
    finally:
        filler.unlink()


@contextlib.contextmanager
def size_limited(oarlock):
    def limit(size):
        for process in [psutil.Process(), *oarlock.processes()]:
            with contextlib.suppress(psutil.Error):
                process.rlimit(resource.RLIMIT_FSIZE, (size, hard))

    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    limit(0)
    try:
        yield "cannot use the store"
    finally:
        limit(soft)


def scenario(oarlock, full):
    oarlock.configure("[runtimes.local]\ncapacity = { cpu = 1 }")
    command = "echo $$; until [ -e go ]; do sleep 0.01; done; seq 100000"
    first, second = (
        oarlock.client.submit({"roles": {"w": {"command": words, "resources": {"cpu": 1}}}}).id
        for words in (command, "echo second")
    )
    oarlock.until(first, "running")
    pid = int(eventually(lambda: oarlock.log(first)))
    with full(oarlock) as words:
        oarlock.write("go", "")
        eventually(lambda: not alive(pid))  # its output is lost, but does not block it
        partial = oarlock.home / "jobs" / first / "attempt-1/w-0"
        eventually(lambda: [*partial.glob("exit.*")])
        refused = oarlock("submit", "-e", f"A={'x' * 100000}", "--", "true", status=1)
        assert words in refused.stderr, refused.stderr
        oarlock("submit", "--snapshot", "--", "true", status=1)
        assert oarlock.client.status(second).status == "queued"
    ended = [oarlock.client.wait(job, timeout=60) for job in (first, second)]
    assert [(job.status, job.attempt) for job in ended] == [("succeeded", 1)] * 2, ended
    assert oarlock.log(second) == "second\n"
    assert {path.name for path in (oarlock.home / "jobs").iterdir()} == {first, second}
    assert len(oarlock.client.list()) == 2


def can_mount(folder):
    with contextlib.suppress(FileNotFoundError):
        return not subprocess.run([*UNSHARE, *MOUNT, folder], capture_output=True).returncode
    return False


@pytest.mark.parametrize("tmpfs", [True, False], ids=["a small tmpfs, if allowed", "a size limit"])
def test_a_full_disk_refuses_new_jobs_and_costs_the_others_no_attempt(oarlock, tmpfs):
    tmpfs = tmpfs and can_mount(oarlock.folder)
    command = [*UNSHARE * tmpfs, sys.executable, __file__, *["tmpfs"] * tmpfs]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests/support")}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    with contextlib.closing(Scratch(Path.cwd())) as scratch:
        os.environ["OARLOCK_HOME"] = str(scratch.home)
        os.chdir(scratch.folder)
        scratch.home.mkdir()
        if sys.argv[1:]:
            subprocess.run([*MOUNT, scratch.home], check=True)
        scenario(scratch, tmpfs_filled if sys.argv[1:] else size_limited)
