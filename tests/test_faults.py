"""The machine, the plugins and the configuration fail under live jobs."""

import contextlib
import errno
import os
import shutil
import subprocess
import threading
from types import SimpleNamespace

import psutil
import pytest

from oarlock import InputError, ReplicatedJob, UnavailableError, hookimpl
from oarlock._contracts.gang import NoGang
from oarlock._controller import controller
from oarlock._host.attempt import gang_defaults
from oarlock.testing import Simulation
from scratch import alive, eventually

ONE_GPU = "capacity = { gpu = 1 }\n"


def job(command="x", gpu=0, **keys):
    role = {"command": command, "resources": {"gpu": gpu}}
    return {"roles": {"w": role}, "restart_backoff": 0, **keys}


@pytest.fixture
def simulate(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(config=ONE_GPU, **hooks):
            plugin = SimpleNamespace(**{name: hookimpl(hook) for name, hook in hooks.items()})
            sim = Simulation(tmp_path, config, [plugin] if hooks else [])
            return stack.enter_context(contextlib.closing(sim))

        yield make


def test_after_a_reboot_strangers_with_the_old_pids_are_spared_and_jobs_go_on(oarlock):
    oarlock.configure("[runtimes.local]\ncapacity = { gpu = 3 }")
    command = "[ $OARLOCK_ATTEMPT = 2 ] || { echo up; exec sleep 600; }"
    jobs = [job(command, 1)] * 3 + [job("true", 3)]
    *running, queued = (info.id for info in oarlock.client.submit_all(jobs))
    eventually(lambda: all(oarlock.log(one) for one in running))
    oarlock.switch_off()
    reused, zeroed, cut = (oarlock.home / "jobs" / one / "attempt-1/w-0" for one in running)
    with subprocess.Popen(["sleep", "600"], env={}, start_new_session=True) as stranger:
        try:
            # It even started at the recorded time, as on a machine with no battery for its clock.
            birth = (reused / "process").read_text().split()[2]
            started = psutil.Process(stranger.pid).create_time()
            (reused / "process").write_text(f"{stranger.pid} {started} {birth}")
            (oarlock.home / "driver.lock").write_text(f"{stranger.pid}\n")
            # What a power cut can leave of files that were never synced.
            for name in ("process", "exit"):
                (zeroed / name).write_bytes(bytes(30))
                (cut / name).write_text("0")
            ended = [oarlock.client.wait(one, timeout=60) for one in (*running, queued)]
            assert alive(stranger.pid)
        finally:
            stranger.kill()
    assert [(info.status, info.attempt) for info in ended] == [
        ("succeeded", attempt) for attempt in (2, 2, 2, 1)
    ]
    assert [oarlock.log(one, attempt=1) for one in running] == ["up\n"] * 3


def test_a_working_directory_deleted_mid_job_is_named_unless_there_is_a_snapshot(oarlock):
    folder, go = oarlock.write("project/code", "").parent, oarlock.folder / "go"
    command = f"until [ -e {go} ]; do sleep 0.01; done; [ $OARLOCK_ATTEMPT = 2 ] && cat code"
    keys = {"working_dir": str(folder), "max_restarts": 1}
    plain, frozen = (
        oarlock.client.submit(job(command, snapshot=s, **keys)).id for s in (False, True)
    )
    oarlock.until(plain, "running")
    shutil.rmtree(folder)
    go.touch()
    assert f"cannot enter the working directory {folder}" in oarlock.client.wait(plain).reason
    assert oarlock.client.wait(frozen).status == "succeeded"


def test_a_shell_whose_directory_was_deleted_is_told_so_and_can_still_manage_jobs(oarlock):
    sleeper = oarlock.client.submit(job("sleep 600")).id
    oarlock.until(sleeper, "running")
    oarlock.switch_off()
    oarlock.folder.rmdir()
    assert "the current directory" in oarlock("submit", "--", "true", status=2).stderr
    oarlock("stop", sleeper)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EMFILE])
def test_a_shortage_on_the_host_delays_a_start_without_failing_it(simulate, code):
    sim = simulate()
    sim.cluster.fail("create_pods", OSError(code, os.strerror(code)), times=1000)
    info = sim.client.submit(job())
    sim.settle()
    assert os.strerror(code) in sim.client.status(info.id).reason
    sim.cluster._faults.clear()
    sim.settle()
    assert (sim.client.status(info.id).status, len(sim.cluster.pods())) == ("running", 1)


@pytest.mark.parametrize("where", ["__init__", "submit", "get_status"])
def test_a_hung_plugin_stalls_no_other_job_and_its_own_can_be_abandoned(
    simulate, monkeypatch, where
):
    hung, release, stop = threading.Event(), threading.Event(), threading.Event()

    def hang(self, *args):
        if threading.current_thread() is not threading.main_thread():
            hung.set()
            release.wait()
        return getattr(ReplicatedJob, where)(self, *args)

    toy = type("Toy", (ReplicatedJob,), {"framework": "toy", where: hang})
    sim = simulate(oarlock_jobs=lambda: [toy])
    monkeypatch.setattr(controller, "_HUNG_SECONDS", 0)
    stuck = sim.client.submit(job(framework="toy")).id
    host = sim.client._connection.host
    running = controller.Controller(host.home, host.store, host.registry, resident=True)
    thread = threading.Thread(target=running.run, args=(stop,))
    thread.start()
    try:
        assert hung.wait(60)
        other = sim.client.submit(job()).id
        eventually(lambda: sim.client.status(other).status == "running")
        eventually(lambda: "has not answered" in sim.client.status(stuck).reason)
        sim.client.abandon(stuck, wait=False)
        eventually(lambda: sim.client.status(stuck).status == "terminated")
    finally:
        release.set()
        stop.set()
        thread.join()
        running.drain(60)
        running.close()


@pytest.mark.parametrize("gone", ["framework", "gang scheduler"])
def test_jobs_of_an_uninstalled_plugin_end_or_wait_for_it(tmp_path, gone):
    toy = type("Toy", (ReplicatedJob,), {"framework": "toy"})
    gang = type("Gang", (NoGang,), {"name": "toy"})
    plugins = {
        "framework": SimpleNamespace(oarlock_jobs=hookimpl(lambda: [toy])),
        "gang scheduler": SimpleNamespace(oarlock_gang_schedulers=hookimpl(lambda: [gang])),
    }
    config = f'{ONE_GPU}gang_scheduler = "toy"'
    with contextlib.closing(Simulation(tmp_path, config, [*plugins.values()])) as sim:
        first, second, third = sim.client.submit_all([job(gpu=1, framework="toy")] * 3)
        sim.settle()
        host, whole = sim.client._connection.host, sim.client._connection.registry
        del plugins[gone]
        with contextlib.closing(Simulation(tmp_path / "other", "", [*plugins.values()])) as other:
            lacking = other.client._connection.registry
            lacking.runtimes["memory"] = sim.cluster.runtime
        host.registry = lacking
        sim.restart()
        sim.cluster.exit(first.id)
        sim.settle()
        assert sim.client.status(first.id).status == "succeeded"
        assert "the toy plugin is not installed" in sim.client.status(second.id).reason
        assert sim.client.stop(second.id).status == "terminated"
        host.registry = whole
        sim.restart()
        sim.settle()
        assert (sim.client.status(third.id).status, sim.errors) == ("running", [])


@pytest.mark.parametrize("chosen", ["", 'gang_scheduler = "toy"'], ids=["default", "configured"])
def test_a_gang_scheduler_taken_on_trust_in_an_outage_gives_way_only_if_it_is_a_default(
    simulate, monkeypatch, chosen
):
    class Forbidden(NoGang):
        name = "toy"

        def check(self):
            if not sim.cluster.unreachable:
                raise InputError("may not list nodes")

        def create_gang(self, job, pods):
            raise UnavailableError("may not list nodes")

    monkeypatch.setattr(gang_defaults, "_RECHECK_SECONDS", 0)
    sim = simulate(chosen, oarlock_gang_schedulers=lambda: [Forbidden])
    sim.cluster.runtime.gang_schedulers = ("toy", "none")
    sim.cluster.unreachable = True
    info = sim.client.submit(job())
    sim.settle()
    assert sim.client.status(info.id).gang_scheduler == "toy"
    sim.cluster.unreachable = False
    sim.settle()
    info = sim.client.status(info.id)
    assert (info.status, info.gang_scheduler) == (
        ("pending", "toy") if chosen else ("running", "none")
    )
    assert any("may not list nodes" in event.message for event in sim.client.events(info.id))


LOCAL = f'[runtimes.local]\ntype = "memory"\n{ONE_GPU}'
NONSENSE = {
    "binary": bytes(range(256)),
    "half a line": b"[runtimes.local",
    "deep": b"a = " + b"[" * 100000,
    "wrong shapes": b"runtimes = 3\nqueues = [1]",
    "a bad amount": f"{LOCAL}[queues.q]\nmax = {{ gpu = 'lots' }}".encode(),
    "min over max": f"{LOCAL}[queues.q]\nmax = {{ gpu = 1 }}\nmin = {{ gpu = 2 }}".encode(),
    "no such policy": f"{LOCAL}[queues.q]\n[policies.nosuch]".encode(),
    "a folder": None,
}


@pytest.mark.parametrize("how", NONSENSE)
def test_under_a_nonsense_configuration_jobs_go_on_within_the_old_limits(simulate, tmp_path, how):
    sim = simulate(f"{LOCAL}[queues.q]")
    first, second = (info.id for info in sim.client.submit_all([job(gpu=1, queue="q")] * 2))
    sim.settle()
    (path := tmp_path / "config.toml").unlink()
    if NONSENSE[how]:
        path.write_bytes(NONSENSE[how])
    else:
        path.mkdir()
    sim.restart()
    with pytest.raises(InputError, match=r"config\.toml"):
        sim.client.submit(job())
    for running in (first, second):
        sim.settle()
        assert [pod.job.id for pod in sim.cluster.pods()] == [running]
        sim.cluster.exit(running)
    assert (sim.client.wait(second).status, sim.errors) == ("succeeded", [])
