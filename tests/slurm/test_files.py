"""Outputs, copies and reruns on the shared file system."""

import filecmp
import os
import shutil

import pytest

from oarlock import UnavailableError
from scratch import eventually
from serving import Server
from slurm_lab import processes, run


def test_outputs_are_kept_after_a_failure_and_put_back_to_resume(oarlock, lab):
    oarlock.write("train.sh", "mkdir -p out; echo step >>out/steps; [ $(wc -l <out/steps) = 3 ]")
    flags = ("--name", "job", "--output", "out", "--output", "absent", "--max-restarts", 1)
    job = oarlock.submit(*flags, "--", "sh", "train.sh")
    first = oarlock.client.wait(job)
    output = lab.folder / "jobs" / job / "output"
    assert (first.status, (output / "out/steps").read_text()) == ("failed", "step\n" * 2)
    assert not (output.parent / "code/train.sh").exists()

    again = oarlock.client.wait(oarlock("rerun", "job", "--resume").stdout.strip())
    assert (again.status, again.attempt, again.output_dir) == ("succeeded", 1, str(output))
    assert again.warnings == ("outputs: the job did not write absent",)
    oarlock("cp", "job:out", "copy")
    assert (oarlock.folder / "copy/steps").read_text() == "step\n" * 3


def test_outputs_of_a_job_that_runs_in_place_are_copies(oarlock, lab):
    lab.as_user("mkdir", "-m777", "place")
    place = lab.shared / "place"
    keys = {"snapshot": False, "working_dir": str(place), "outputs": ["é/ü"]}
    job = lab.finish("mkdir -p é; echo first >>é/ü", **keys)
    (place / "é/ü").write_text("second\n")
    oarlock("cp", f"{job.id}:é/ü", "copy")
    assert (job.warnings, (oarlock.folder / "copy").read_text()) == ((), "first\n")

    def resume(earlier):
        [again] = oarlock("rerun", "--resume", earlier.id).stdout.split()
        return oarlock.client.wait(again)

    refused = resume(job)
    assert (refused.status, "has changed since" in refused.reason) == ("failed", True)
    shutil.rmtree(place / "é")
    assert resume(refused).status == "succeeded"
    assert (place / "é/ü").read_text() == "first\nfirst\n"


def test_outputs_are_kept_after_a_stop_or_a_killed_agent_or_else_the_job_fails(oarlock, lab):
    script = "trap 'echo saved >model; exit 0' TERM; echo first >model; echo up; sleep 600 & wait"
    keys = {"outputs": ["model"], "max_disruptions": 0}
    stopped, killed = lab.submit(script, **keys), lab.submit(script, **keys)
    eventually(lambda: oarlock.log(stopped) and oarlock.log(killed))
    oarlock("stop", stopped)
    assert (lab.folder / "jobs" / stopped / "output/model").read_text() == "saved\n"
    [agent] = [one for one in processes("-IS agent.zip") if killed in one.cwd()]
    agent.kill()
    assert oarlock.client.wait(killed).status == "failed"
    assert (lab.folder / "jobs" / killed / "output/model").exists()

    wait = f"until [ -e {lab.shared}/go ]; do sleep 0.1; done"
    lost = lab.submit(f'{wait}; touch model; chmod 500 "$OARLOCK_OUTPUT_DIR"', **keys)
    after = lab.submit(f"touch {lab.shared}/ran", after=[lost])
    lab.slurm_id(after)
    lab.close_the_laptop()
    (lab.shared / "go").touch()
    eventually(lambda: not run("squeue", "-h"))
    info, model = oarlock.client.wait(lost), lab.folder / "jobs" / lost / "code/model"
    assert info.reason == f"its outputs were not kept: Permission denied; they are in {model}"
    assert (info.status, oarlock.client.wait(after).status) == ("failed", "terminated")
    assert model.exists()
    assert not (lab.shared / "ran").exists()


def test_copies_from_a_running_and_a_finished_job(oarlock, lab):
    script = f"""
        mkdir -p out/é; head -c 70000001 /dev/urandom >out/large; echo a >out/é/a; ln -s é out/link
        ln -s {lab.shared} "$OARLOCK_OUTPUT_DIR/away"; echo secret >{lab.shared}/other
        echo up; until [ -e {lab.shared}/go ]; do sleep 0.1; done"""
    job = lab.submit(script, outputs=["out"], name="job")
    eventually(lambda: oarlock.log(job))
    large = lab.folder / "jobs" / job / "code/out/large"
    oarlock("cp", "job:out/large", "early")
    assert filecmp.cmp(large, "early", shallow=False)
    oarlock("cp", f"job:{lab.shared}/other", ".")
    assert (oarlock.folder / "other").read_text() == "secret\n"
    assert "leads out of the output" in oarlock("cp", "job:away/other", "x", status=2).stderr
    assert "no file or folder 'out/no'" in oarlock("cp", "job:out/no", "x", status=2).stderr

    pieces = oarlock.client.read_files(job, "out")
    next(pieces)
    lab.disconnect()
    with pytest.raises(UnavailableError, match="cut short"):
        list(pieces)

    (lab.shared / "go").touch()
    assert oarlock.client.wait(job).status == "succeeded"
    server = Server(oarlock).start()
    try:
        for name, env in {"direct": {}, "served": server.env}.items():
            oarlock("cp", "job:", name, env=env)
            assert filecmp.cmp(large, f"{name}/out/large", shallow=False)
            assert (oarlock.folder / name / "out/link/a").read_text() == "a\n"
            assert os.readlink(f"{name}/away") == str(lab.shared)
        outside = oarlock("cp", f"job:{lab.shared}/other", "x", env=server.env, status=2)
        assert "outside the output folder" in outside.stderr
    finally:
        server.close()
