"""The code that the first-party frameworks put into replicas, on a real Python 3.6."""

import subprocess

import pytest

from oarlock._contracts.python_startup import as_sitecustomize
from oarlock_paddle import _barriers
from oarlock_pytorch import _startup
from old_python import python36
from scratch import eventually

pytestmark = pytest.mark.old_python

MEET = """
import os, socket, time
address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
if os.environ["RANK"] == "0":
    server = socket.socket()
    server.bind(address)
    server.listen(1)
    open("listening", "w").close()
    server.accept()
else:
    while not os.path.exists("listening"):
        time.sleep(0.01)
    socket.create_connection(address).close()
launcher = os.readlink("/proc/%d/exe" % os.getppid())
print(os.environ["RANK"], os.environ["WORLD_SIZE"], os.path.basename(launcher))
"""


@pytest.fixture(autouse=True)
def no_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")


def submit(oarlock, framework, code, role, **keys):
    roles = {"worker": {"command": [python36(), "-c", code], **role}}
    return oarlock.client.submit({"framework": framework, "roles": roles, **keys}).id


def report(oarlock, job):
    return (oarlock.home / "jobs" / job / "attempt-1/worker-0/report").read_text().splitlines()


def test_the_rank_launcher_starts_ranks_whose_meeting_is_noticed(oarlock):
    job = submit(oarlock, "pytorch", MEET, {"processes": 2})
    info = oarlock.client.wait(job, 60)
    assert info.status == "succeeded"
    assert sorted(oarlock.log(job).splitlines()) == ["0 2 python3.6", "1 2 python3.6"]
    assert {"1 rank", "1 met"} <= set(report(oarlock, job))


def test_the_rank_launcher_quotes_a_failure_and_stops_the_others(oarlock):
    code = "import os, time; os.environ['RANK'] == '0' and time.sleep(600); "
    code += "os.write(1, os.environb[b'WORD']); os._exit(3)"
    job = submit(oarlock, "pytorch", code, {"processes": 2}, env={"WORD": "訓練"}, grace_period=600)
    assert oarlock.client.wait(job, 60).replicas[0].exit_code == 3
    assert "rank 1 exited with code 3; its output ended with:\noarlock: | 訓練" in oarlock.log(job)


def test_the_rank_launcher_lets_ranks_save(oarlock):
    code = "import os, signal, time; signal.signal(15, lambda *_: os._exit(os.write(1, b'saved')));"
    code += "os.write(1, b'up\\n'); time.sleep(600)"
    job = submit(oarlock, "pytorch", code, {"processes": 2}, grace_period=600)
    eventually(lambda: oarlock.log(job).count("up") == 2)
    oarlock.client.stop(job)
    assert oarlock.log(job).count("saved") == 2


def test_the_deferred_parts_of_pytorchs_start_up_code_run(tmp_path):
    """A replica would hide their errors, so this calls them directly."""
    settings = {"attempt": 1, "replicas": 2, "starts_own_ranks": True, "given_local_rank": True}
    check = "for run in _before_import.values(): run()\nprint(*_on_import)"
    source = as_sitecustomize(f"{_startup.source(**settings)}\n{check}")
    (tmp_path / "sitecustomize.py").write_text(source, "utf-8")
    command = [python36(), "-S", "-c", "import sitecustomize"]
    watched = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60).split()
    assert {
        "accelerate.utils.launch",
        "lightning_fabric.strategies.launchers.subprocess_script",
        "torch.distributed.elastic.multiprocessing.api",
    } <= set(watched)


def test_paddles_start_up_code_reports(oarlock):
    code = "import subprocess; subprocess.call(['true'])"
    job = submit(oarlock, "paddle", code, {"replicas": 2})
    assert (oarlock.client.wait(job, 60).status, oarlock.log(job)) == ("succeeded", "")
    assert report(oarlock, job) == ["1 started", "1 reached out"]


def test_paddles_store_serves_beside_its_command(oarlock):
    client = """
import http.client, os
store = http.client.HTTPConnection("127.0.0.1", int(os.environ["OARLOCK_PORT"]))
for request in (("PUT", "/key", b"value"), ("GET", "/key")):
    store.request(*request)
    print(store.getresponse().read())
"""
    command = _barriers.with_store([python36(), "-c", client], "127.0.0.1:$(OARLOCK_PORT)")
    job = oarlock.client.run({"roles": {"w": {"command": command}}, "expand": True})
    assert (job.status, oarlock.log(job.id)) == ("succeeded", "b''\nb'value'\n")
