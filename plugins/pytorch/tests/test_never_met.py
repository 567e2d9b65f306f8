"""The warning for ranks that never met, with programs that need no torch."""

import pytest

SOCKETS = """
    import os, socket
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        socket.create_server(address).accept()
    else:
        while socket.socket().connect_ex(address):
            pass
"""


def warnings(oarlock, command, replicas=2, status="succeeded"):
    roles = {"worker": {"command": command, "replicas": replicas}}
    submitted = oarlock.client.submit({"framework": "pytorch", "roles": roles})
    job = oarlock.client.wait(submitted.id, 60)
    assert job.status == status, job.reason
    return job.warnings


def test_run_warns_and_keeps_its_exit_status(oarlock):
    result = oarlock("run", "-f", "pytorch", "-n", 2, "--", "python", "-c", "print('done')")
    assert "never formed one process group" in result.stderr
    assert "init_process_group" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "cd . && A=1 python -u -c pass 2>&1 | tee /dev/null",
        "python -c pass; PYTHONPATH=src:$PYTHONPATH python -c pass",
        "python -c pass && PYTHONPATH=src python -c pass",
        "python -c pass; export PYTHONPATH=src; python -c pass",
    ],
)
def test_pythons_that_never_join(oarlock, command):
    [warning] = warnings(oarlock, command)
    assert "process group" in warning


@pytest.mark.parametrize(
    "command",
    [
        "true",
        "python -I -c pass",
        "python -c pass && python -uE -c pass",
        "python -c pass && PYTHONPATH= python -c pass",
        "python -c pass; unset PYTHONPATH; python -c pass",
        "python -c pass && /bin/date",
        "sh hidden.sh",
        """python -c 'import subprocess; subprocess.run("true")'""",
        """python -c 'import os; os.execvp("true", ["true"])'""",
        "python sockets.py",
    ],
)
def test_ranks_that_met_or_could_not_be_observed(oarlock, command):
    oarlock.write("hidden.sh", "python -c pass; PYTHONPATH=src python -c pass")
    oarlock.write("sockets.py", SOCKETS)
    assert warnings(oarlock, command) == ()


def test_one_rank_has_nobody_to_meet(oarlock):
    assert warnings(oarlock, "python -c pass", replicas=1) == ()


def test_an_early_crash_is_not_blamed_on_the_group(oarlock):
    assert warnings(oarlock, "python -c 'import absent'", status="failed") == ()


def test_watched_functions_can_still_be_sent_to_a_pool(oarlock):
    code = "import multiprocessing, os; print(multiprocessing.Pool(1).map(os.system, ['true']))"
    log = oarlock("run", "-f", "pytorch", "-n", 2, "--", "python", "-c", code).stdout
    assert log.count("[0]") == 2


def test_many_processes_leave_one_line(oarlock):
    command = 'for n in 1 2 3 4 5; do python -c pass; done; cat "$OARLOCK_REPORT_FILE"'
    log = oarlock("run", "-f", "pytorch", "-n", 2, "--", "sh", "-c", command).stdout
    assert log.count("1 rank") == 2
