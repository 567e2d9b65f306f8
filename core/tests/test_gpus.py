"""Finding GPUs and handing them out, against stand-ins for the vendors' tools."""

import getpass
import json
import os
import sys

import pytest

from scratch import eventually

CUDA, HIP, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))
UUIDS = [f"GPU-{n}{n}aabbcc-0000-1111-2222-333344445555" for n in range(3)]
MIG = ["MIG-aaaa1111-0000", "MIG-bbbb2222-0000"]


@pytest.fixture
def tool(oarlock, monkeypatch):
    """Installs a program that answers by its first argument."""
    monkeypatch.setenv("PATH", f"{oarlock.folder / 'bin'}:{os.environ['PATH']}")
    for name in (CUDA, HIP, ROCR, "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)

    def install(name, answers, status=0):
        script = (
            f"#!{sys.executable} -IS\nimport sys\nprint({answers!r}[sys.argv[1].split('=')[0]])"
        )
        partial = oarlock.write("bin/partial", f"{script}\nsys.exit({status})")
        partial.chmod(0o755)
        partial.rename(partial.with_name(name))

    return install


def nvidia(busy=(), mig=False):
    listing = [f"GPU {n}: NVIDIA A100 (UUID: {uuid})" for n, uuid in enumerate(UUIDS)]
    listing += [f"  MIG 3g.20gb     Device  {n}: (UUID: {u})" for n, u in enumerate(MIG) if mig]
    return {
        "--query-gpu": "\n".join(f"{n}, {uuid}" for n, uuid in enumerate(UUIDS)),
        "-L": "\n".join(listing),
        "--query-compute-apps": "\n".join(f"{UUIDS[n]}, {os.getpid()}, /bin/theirs" for n in busy),
    }


def given(oarlock, count, name=CUDA, **env):
    return oarlock("run", "--gpu", count, "printenv", name, env=env).stdout.strip()


def test_the_tools_error_is_given_and_jobs_without_gpus_still_run(oarlock, tool):
    mismatch = "Failed to initialize NVML: Driver/library version mismatch"
    tool("nvidia-smi", {"--query-gpu": mismatch}, status=18)
    assert mismatch in oarlock("submit", "--gpu", 1, "true", status=2).stderr
    assert mismatch in oarlock("doctor", status=1).stdout
    assert mismatch in oarlock("run", "true").stderr


def test_an_integrated_card_does_not_hide_a_broken_driver(oarlock, tool):
    tool("nvidia-smi", {"--query-gpu": "version mismatch"}, status=18)
    tool("rocm-smi", rocm_smi(busy=[]))
    assert "version mismatch" in oarlock("submit", "--gpu", 1, "true", status=2).stderr


def test_a_job_that_waits_when_the_tool_breaks_gives_its_error(oarlock, tool):
    tool("nvidia-smi", nvidia())
    text = 'suspend = true\n[roles.w]\ncommand = "true"\nresources = { gpu = 1 }'
    job = oarlock.submit(oarlock.write("j.toml", text))
    eventually(lambda: not oarlock.processes())
    tool("nvidia-smi", {"--query-gpu": "version mismatch"}, status=18)
    oarlock("resume", job)
    eventually(lambda: "version mismatch" in oarlock.client.status(job).reason)


def test_a_controller_without_the_tool_on_its_path_finds_it(oarlock, tool):
    others = {"PATH": os.environ["PATH"].partition(":")[2]}
    oarlock.until(oarlock.submit("sleep", 600, env=others), "running")
    tool("nvidia-smi", nvidia())
    assert given(oarlock, 1) == "0"


def test_a_card_that_was_booked_under_its_uuid_is_not_handed_out_again(oarlock, tool):
    tool("nvidia-smi", nvidia())
    oarlock.configure(f'[runtimes.local]\ngpus = ["{UUIDS[0]}"]')
    oarlock.until(oarlock.submit("--gpu", 1, "sleep", 600), "running")
    oarlock.configure("# detected")
    assert given(oarlock, 1) == "1"


def test_a_machine_with_the_tool_and_no_card_has_no_problem(oarlock, tool):
    tool("nvidia-smi", {"--query-gpu": "No devices were found"}, status=6)
    assert "warning" not in oarlock("run", "true").stderr


@pytest.mark.parametrize("spelling", [UUIDS[1], UUIDS[1][:8].lower(), f"{UUIDS[1]},1,-1,0"])
def test_a_card_is_booked_once_however_it_is_spelt(oarlock, tool, spelling):
    tool("nvidia-smi", nvidia())
    holder = oarlock.submit("--gpu", 1, "sleep", 600, env={CUDA: "1"})
    oarlock.until(holder, "running")
    second = oarlock.submit("--gpu", 1, "printenv", CUDA, env={CUDA: spelling})
    eventually(lambda: "too few of GPUs 1 are free" in oarlock.client.status(second).reason)
    oarlock("stop", holder)
    oarlock("wait", second)
    assert oarlock.log(second) == "1\n"


def test_a_configured_card_counts_once(oarlock, tool):
    tool("nvidia-smi", nvidia())
    oarlock.configure(f'[runtimes.local]\ngpus = [1, "{UUIDS[1]}", 2]')
    assert oarlock.json("nodes")[0]["total"]["gpu"] == 2


def test_mig_instances_are_devices(oarlock, tool):
    tool("nvidia-smi", nvidia(mig=True))
    assert given(oarlock, "all") == ",".join([*UUIDS[:2], *MIG])
    assert given(oarlock, "all", **{CUDA: "2"}) == ",".join(MIG)
    assert given(oarlock, "all", **{CUDA: MIG[1]}) == MIG[1]


def test_another_device_order_gets_uuids(oarlock, tool):
    tool("nvidia-smi", nvidia())
    assert given(oarlock, 1, CUDA_DEVICE_ORDER="FASTEST_FIRST") == UUIDS[0]


def amd_smi(busy):
    idle, used = "No running processes detected", {"name": "theirs", "pid": os.getpid()}
    processes = [[{"process_info": used if n in busy else idle}] for n in range(3)]
    return {
        "list": json.dumps([{"gpu": n, "bdf": f"0000:0{n}:00.0", "uuid": n} for n in range(3)]),
        "process": json.dumps([{"gpu": n, "process_list": p} for n, p in enumerate(processes)]),
    }


def rocm_smi(busy):
    cards = {f"card{n}": {"Unique ID": f"0xabc{n}"} for n in range(3)}
    users = "".join(f"PID {os.getpid()} is using 1 DRM device(s):\n{n} \n" for n in busy)
    return {
        "--showuniqueid": f"WARNING: a card is in a low-power state\n{json.dumps(cards)}",
        "--showpidgpus": f"==== GPUs Indexed by PID ====\nPID 1 is using 0 DRM device(s)\n{users}",
    }


@pytest.mark.parametrize(("name", "answers"), [("amd-smi", amd_smi), ("rocm-smi", rocm_smi)])
def test_amd_cards_are_handed_out_alike(oarlock, tool, name, answers):
    tool(name, answers(busy=[0]))
    assert given(oarlock, 2, HIP) == "1,2"
    assert given(oarlock, "all", HIP, **{HIP: "2"}) == "2"
    show = ["sh", "-c", f"echo ${HIP} ${CUDA} ${{{ROCR}-unset}}"]
    masks = {ROCR: "1,2", HIP: "1"}
    assert oarlock("run", "--gpu", "all", *show, env=masks).stdout == "2 2 unset\n"
    assert oarlock("run", "printenv", HIP).stdout == "\n"
    assert HIP in oarlock("run", "--gpu", 1, "-e", f"{HIP}=0", "true", status=2).stderr


def test_busy_cards_come_last_and_with_a_warning(oarlock, tool):
    tool("nvidia-smi", nvidia(busy=[0]))
    result = oarlock("run", "--gpu", 2, "printenv", CUDA)
    assert (result.stdout, "warning" in result.stderr) == ("1,2\n", False)
    result = oarlock("run", "--gpu", 3, "printenv", CUDA)
    said = f"GPU 0 is already in use by {getpass.getuser()} (theirs, pid {os.getpid()})"
    assert (result.stdout, result.stderr.count(said)) == ("1,2,0\n", 1)
    assert said in oarlock("status").stdout


def test_a_card_that_this_homes_own_job_uses_is_not_called_busy(oarlock, tool):
    tool("nvidia-smi", nvidia())
    oarlock.until(oarlock.submit("--gpu", 1, "sleep", 600), "running")
    tool("nvidia-smi", nvidia(busy=[0]))
    assert "warning" not in oarlock("submit", "--gpu", 3, "true").stderr


def test_jobs_can_wait_for_busy_cards(oarlock, tool):
    oarlock.configure('[runtimes.local]\nbusy_gpus = "wait"')
    tool("nvidia-smi", nvidia(busy=[0, 2]))
    job = oarlock.submit("--gpu", 2, "printenv", CUDA)
    eventually(lambda: "GPU 2 is in use by" in oarlock.client.status(job).reason)
    assert "theirs" in oarlock.client.status(job).reason
    tool("nvidia-smi", nvidia(busy=[0]))
    assert (oarlock.client.wait(job).warnings, oarlock.log(job)) == ((), "1,2\n")


def test_a_job_that_a_replica_submits_is_not_confined_to_its_cards(oarlock, tool):
    tool("nvidia-smi", nvidia())
    result = oarlock("run", "oarlock", "run", "--gpu", "all", "printenv", CUDA, env={CUDA: "1,2"})
    assert "\n1,2\n" in result.stdout
