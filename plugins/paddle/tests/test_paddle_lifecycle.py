"""The TrainingJob rules, with small scripts standing in for Paddle."""

import sys
import textwrap

import pytest

from scratch import alive, eventually

PRELUDE = """\
import os, pathlib, signal, socket, sys, time
index, attempt = int(os.environ["OARLOCK_INDEX"]), int(os.environ["OARLOCK_ATTEMPT"])
def listen():
    print("pid", os.getpid())
    return socket.create_server((os.environ["OARLOCK_HOST"], int(os.environ["OARLOCK_PORT"])))
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
SERVE = "server = listen(); signal.pause()"
# Each attempt's trainer tells the pserver when it runs, so that the pserver fails mid-training.
FLAKY_PSERVER = """
    server = listen()
    wait_for(f"training-{attempt}")
    sys.exit("out of memory") if attempt <= 2 else signal.pause()
"""
TRAINS_ON_THE_THIRD_ATTEMPT = """
    pathlib.Path(f"training-{attempt}").touch()
    attempt <= 2 and signal.pause()
"""
TOLERANT = {"fault_tolerant": True}


def submit(oarlock, options, *, trainer, trainers=2, pserver=SERVE, master=None, **keys):
    scripts = {"master": master, "pserver": pserver, "trainer": trainer}
    roles = {
        name: {"command": [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]}
        for name, script in scripts.items()
        if script
    }
    roles["trainer"]["replicas"] = trainers
    keys = {"framework": "paddle", "restart_backoff": 0, "options": {"paddle": options}, **keys}
    return oarlock.client.submit({**keys, "roles": roles}).id


def run(oarlock, options, **keys):
    return oarlock.client.wait(submit(oarlock, options, **keys), timeout=90)


def statuses(info):
    return {replica.name: replica.status for replica in info.replicas}


def test_services_start_first_and_are_released_at_the_end(oarlock):
    trainer = """
        for name in ("OARLOCK_PEERS_MASTER", "PADDLE_PSERVERS_IP_PORT_LIST"):
            socket.create_connection(tuple(os.environ[name].split(":"))).close()
    """
    info = run(oarlock, TOLERANT, master=SERVE, trainer=trainer)
    assert info.status == "succeeded"
    assert statuses(info) == {
        "master-0": "terminated",
        "pserver-0": "terminated",
        "trainer-0": "succeeded",
        "trainer-1": "succeeded",
    }
    for service in ("master-0", "pserver-0"):
        assert not alive(int(oarlock.log(info.id, replica=service).split()[1]))


def test_trainers_meet_at_the_gloo_store(oarlock):
    trainer = """
        import http.client
        def ask(method, key, body=None):
            store = http.client.HTTPConnection(os.environ["PADDLE_GLOO_HTTP_ENDPOINT"])
            store.request(method, f"/worker/{key}", body)
            reply = store.getresponse()
            return reply.status, reply.read()
        assert ask("GET", "absent")[0] == 404
        assert ask("PUT", index, bytes([0, 255, index]))[0] == 200
        while ask("GET", 1 - index) != (200, bytes([0, 255, 1 - index])):
            time.sleep(0.01)
        assert ask("DELETE", index)[0] == 200
    """
    info = run(oarlock, {}, trainer=trainer)
    assert (info.status, info.reason) == ("succeeded", "")


def test_a_mistyped_pserver_command_is_named(oarlock):
    roles = {"pserver": {"command": ["no-such-program"]}, "trainer": {"command": "true"}}
    info = oarlock.client.run({"framework": "paddle", "roles": roles})
    assert info.reason.startswith("pserver-0 exited with code 127: cannot run no-such-program")


def test_a_fault_tolerant_job_survives_a_lost_trainer(oarlock):
    job = submit(oarlock, TOLERANT, trainer='sys.exit(3) if index == 0 else wait_for("go")')
    eventually(lambda: oarlock.client.status(job).reason == "going on without trainer-0")
    oarlock.write("go", "")
    info = oarlock.client.wait(job, timeout=60)
    assert (info.status, info.attempt) == ("succeeded", 1)
    assert [statuses(info)[f"trainer-{n}"] for n in (0, 1)] == ["failed", "succeeded"]


def test_stopping_a_fault_tolerant_job_is_not_success(oarlock):
    job = submit(oarlock, TOLERANT, trainer="index and signal.pause()")
    expected = {"pserver-0": "running", "trainer-0": "succeeded", "trainer-1": "running"}
    eventually(lambda: statuses(oarlock.client.status(job)) == expected)
    assert oarlock.client.stop(job).status == "terminated"


def test_losing_every_trainer_fails_the_job(oarlock):
    info = run(oarlock, TOLERANT, trainer='raise ValueError("bad shard")')
    assert (info.status, info.attempt) == ("failed", 1)
    assert info.reason.endswith("exited with code 1: ValueError: bad shard")


@pytest.mark.parametrize(
    ("options", "keys"), [({}, {}), (TOLERANT, {"fatal_exit_codes": [3]})], ids=["plain", "fatal"]
)
def test_otherwise_one_trainer_fails_the_job(oarlock, options, keys):
    info = run(oarlock, options, trainer="sys.exit(3) if index else signal.pause()", **keys)
    assert (info.status, info.reason) == ("failed", "trainer-1 exited with code 3")


@pytest.mark.parametrize(
    ("options", "max_restarts", "status", "attempts", "ending"),
    [
        (TOLERANT, 0, "succeeded", 3, ""),
        ({"restart_limit": 1}, 9, "failed", 2, "out of memory [restart_limit (1) used up]"),
        ({**TOLERANT, "restart_limit": 0}, 9, "failed", 1, "out of memory"),
        ({}, 1, "failed", 2, "out of memory [max_restarts (1) used up]"),
    ],
)
def test_pserver_failures_have_their_own_limit(
    oarlock, options, max_restarts, status, attempts, ending
):
    scripts = {"pserver": FLAKY_PSERVER, "trainer": TRAINS_ON_THE_THIRD_ATTEMPT}
    info = run(oarlock, options, trainers=1, max_restarts=max_restarts, **scripts)
    assert (info.status, info.attempt) == (status, attempts)
    assert info.reason.endswith(ending)


def test_a_restart_limit_of_zero_leaves_a_healthy_job_alone(oarlock):
    assert run(oarlock, {**TOLERANT, "restart_limit": 0}, trainer="pass").status == "succeeded"


def test_a_broken_connection_is_not_blamed_even_if_it_ends_first(oarlock):
    script = """
        import fcntl
        lock = open("lock", "w")
        if index == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
            pathlib.Path("locked").touch()
            raise RuntimeError("[gloo/transport/tcp/pair.cc:584] TIMEOUT self_rank = 0")
        wait_for("locked")
        fcntl.flock(lock, fcntl.LOCK_EX)  # free once rank 0 has gone
        raise ValueError("bad batch")
    """
    info = run(oarlock, {}, pserver=None, trainer=script)
    assert info.reason == "trainer-1 exited with code 1: ValueError: bad batch"
