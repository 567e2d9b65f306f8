"""`-v`, and the controller's log."""

import pytest

from scratch import eventually

NOISY = """
import logging, oarlock

@oarlock.hookimpl
def oarlock_job_event(event):
    for _ in range(3):
        logging.getLogger("oarlock_noisy").info("x" * 800_000)
    print("printed at", event.type, flush=True)
"""


@pytest.mark.parametrize("words", ["-v run true", "run -v true", "run --verbose -- true"])
def test_verbose_logs_on_standard_error_and_keeps_secrets_out(oarlock, words):
    result = oarlock(*words.split(), env={"API_KEY": "hunter2"})
    assert "DEBUG oarlock._host.submission.storing: storing true-" in result.stderr
    assert (result.stdout, "hunter2" in result.stderr) == ("", False)


def test_without_it_nothing_is_logged_and_a_scripts_own_flag_stays_its_own(oarlock):
    result = oarlock("run", "echo", "-v")
    assert (result.stdout, "DEBUG" in result.stderr) == ("-v\n", False)


def test_the_controller_logs_each_change_of_a_job(oarlock):
    job = oarlock.submit("false")
    oarlock("wait", job, status=1)
    assert f"{job}, attempt 1: failed worker-0 exited" in (oarlock.home / "driver.log").read_text()


def test_its_log_is_rotated_and_what_plugins_print_follows(oarlock):
    oarlock("run", "true", env=oarlock.install("noisy", NOISY))
    eventually(lambda: not oarlock.processes())
    logs = {path.name: path.stat().st_size for path in oarlock.home.glob("driver.log*")}
    assert sorted(logs) == ["driver.log", "driver.log.1", "driver.log.2", "driver.log.3"]
    assert max(logs.values()) <= 1 << 20
    assert "printed at succeeded" in (oarlock.home / "driver.log").read_text()
