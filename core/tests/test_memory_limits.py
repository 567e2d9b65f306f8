"""`enforce_memory`, in real cgroups below the tests' own."""

import sys
from pathlib import Path

import psutil
import pytest

from oarlock import OarlockError
from oarlock._builtin.local.memory_limits import _ours_to_divide, find_cgroup
from scratch import eventually

CONFIG = '[runtimes.local]\ntype = "local"\nenforce_memory = true\n'
LEAK = "held = [bytearray(b'x') * (1 << 20) for _ in range(400)]; print('survived')"
LIMIT = ("--memory", "100Mi")


def _cgroups(job):
    return [*find_cgroup(None).glob(f"oarlock-{job}.*")]


@pytest.mark.root
def test_a_leak_kills_its_own_job_alone(oarlock):
    oarlock.write("leak.py", LEAK)
    assert "available; set enforce_memory" in oarlock("doctor").stdout
    assert oarlock("run", *LIMIT, "--", sys.executable, "leak.py").stdout == "survived\n"
    oarlock.configure(CONFIG)
    assert "enforced, in /sys/fs/cgroup" in oarlock("doctor").stdout
    bystander = oarlock.submit(*LIMIT, "--", "sleep", "600")
    oarlock.until(bystander, "running")
    for flags, command in [
        ((), (sys.executable, "leak.py")),
        (("--preload", "json"), (sys.executable, "leak.py")),
        ((), ("sh", "-c", f"{sys.executable} leak.py; true")),
        ((), ("sh", "-c", f"{sys.executable} leak.py; sleep 600")),
    ]:
        job = oarlock.client.wait(oarlock.submit(*LIMIT, *flags, "--", *command))
        assert job.status == "failed"
        assert "worker-0 was killed by SIGKILL (exit code 137), out of memory" in job.reason
        assert "survived" not in oarlock.log(job.id)
        assert _cgroups(job.id) == []
    assert oarlock.client.status(bystander).status == "running"
    assert oarlock("run", "--memory", "1Gi", "--", sys.executable, "leak.py").stdout == "survived\n"
    unlimited = oarlock("run", "--", sys.executable, "leak.py")
    assert "a role that requests none has no limit" in unlimited.stderr


@pytest.mark.root
def test_exec_shares_the_limit_and_a_lost_supervisor_leaves_no_cgroup(oarlock):
    oarlock.configure(CONFIG)
    job = oarlock.submit(*LIMIT, "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(eventually(lambda: oarlock.log(job)))
    assert f"oarlock-{job}.1." in oarlock("exec", job, "--", "cat", "/proc/self/cgroup").stdout
    psutil.Process(pid).parent().kill()
    oarlock.until(job, "running", attempt=2)
    eventually(lambda: [path.name for path in _cgroups(job)] == [f"oarlock-{job}.2.worker-0"])
    oarlock.client.stop(job)
    assert _cgroups(job) == []


def test_a_limit_that_cannot_be_enforced_is_refused(oarlock, tmp_path):
    oarlock.configure(f'{CONFIG}cgroup = "{tmp_path}"')
    refused = oarlock("run", *LIMIT, "--", "true", status=2).stderr
    assert f"runtimes.local.enforce_memory: {tmp_path} is not a cgroup" in refused
    assert f"not available: {tmp_path} is not a cgroup" in oarlock("doctor", status=1).stdout
    assert oarlock.client.list() == []
    Path(tmp_path, "cgroup.procs").touch()
    Path(tmp_path, "cgroup.controllers").write_text("cpu pids\n")
    with pytest.raises(OarlockError, match="lacks the memory controller"):
        find_cgroup(str(tmp_path))


def test_only_what_systemd_has_delegated_is_divided(tmp_path, monkeypatch):
    stand_in = tmp_path / "systemctl"
    stand_in.write_text(
        '#!/bin/sh\ncase "$1 $5" in --system?ours*|--user?mine*) echo Delegate=yes; esac'
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for own, folder in {
        "/system.slice/ours.service/oarlock": "/system.slice/ours.service",
        "/user@5.service/mine.scope": "/user@5.service/mine.scope",
        "/container": "/container",
    }.items():
        assert _ours_to_divide(Path(own)) == Path(folder)
    with pytest.raises(OarlockError, match=r"has not delegated session-1\.scope"):
        _ours_to_divide(Path("/user.slice/session-1.scope"))
    with pytest.raises(OarlockError, match="DelegateSubgroup=oarlock"):
        _ours_to_divide(Path("/system.slice/ours.service"))
