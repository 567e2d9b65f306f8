"""Local jobs that run as their owners' real Unix accounts."""

import contextlib
import json
import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from accounts import PYTHON, User, lab, open_folder
from oarlock import InputError, OarlockError
from scratch import alive, eventually

__all__ = ["lab"]
pytestmark = pytest.mark.root

ATTEMPTS = """
import json, os, sys

def tried(action, *arguments):
    try:
        action(*arguments)
    except PermissionError:
        return "denied"
    return "allowed"

def read(path):
    os.listdir(path) if os.path.isdir(path) else open(path, "rb").read()

paths, pids = json.loads(sys.argv[1])
found = {path: tried(read, path) for path in paths}
found.update({str(pid): tried(os.kill, pid, 0) for pid in [*pids, os.getppid()]})
print(json.dumps(found))
"""


def _owners(folder):
    return {pwd.getpwuid(path.lstat().st_uid).pw_name for path in folder.rglob("*")}


def _started(lab, user, command="echo $$; exec sleep 600", **keys):
    job = user.submit(command, **keys)
    return job, int(
        eventually(lambda: lab.oarlock.log(job).endswith("\n") and lab.oarlock.log(job))
    )


def test_a_job_is_its_owners_in_every_way(lab):
    lab.oarlock.write(
        "train.sh",
        """
        id -un; id -Gn; echo $HOME $USER; grep CapEff /proc/self/status
        echo to stderr > /dev/stderr
        rm -r $OARLOCK_OUTPUT_DIR && mkdir $OARLOCK_OUTPUT_DIR
        echo '{"loss": 0.5}' > $OARLOCK_OUTPUT_DIR/metrics.json
        echo weights > model.pt
        """,
    )
    ran = lab.ana("run", "--name", "train", "--output", "model.pt", "--", "sh", "-e", "train.sh")
    expected = ["ana", "ana oarlock-lab", "/home/ana ana", f"CapEff:\t{'0' * 16}", "to stderr"]
    assert ran.stdout.splitlines() == expected
    job = lab.ana.client.status("train")
    assert job.output_dir == f"{lab.folder}/ana/{job.id}/output"
    assert job.snapshot_dir == job.working_dir == f"{lab.folder}/ana/{job.id}/code"
    assert _owners(lab.folder / "ana") == {"ana"}
    lab.ana("cp", "train:model.pt", "fetched.pt")
    assert Path("fetched.pt").read_text() == "weights\n"
    assert json.loads(lab.ana("results", "train", "--json").stdout)[0]["metrics"] == {"loss": 0.5}
    lab.ana.client.delete(job.id)
    assert Path(job.output_dir, "model.pt").exists()
    assert not (lab.oarlock.home / "jobs" / job.id).exists()
    assert "run as the Unix account on their token" in lab.log()


def test_a_job_reaches_neither_the_home_nor_anothers_job(lab):
    job, pid = _started(lab, lab.ana, env={"API_KEY": "ana's"})
    info, home = lab.ana.client.status(job), lab.oarlock.home
    # The home must be closed by its own mode, and not only by pytest's folder around it.
    assert home.stat().st_mode & 0o077 == 0
    paths = [home, home / "server/tokens.json", info.snapshot_dir, info.output_dir]
    paths += [
        f"/proc/{one}/{name}" for one in (pid, lab.process.pid) for name in ("environ", "cwd")
    ]
    targets = json.dumps([[*map(str, paths)], [pid, lab.process.pid]])
    _, log = lab.ben.run([PYTHON, "-c", ATTEMPTS, targets])
    assert set(json.loads(log).values()) == {"denied"}
    assert len(json.loads(log)) == len(paths) + 3
    _, own = lab.ana.run([PYTHON, "-c", ATTEMPTS, targets])
    allowed = {key for key, result in json.loads(own).items() if result == "allowed"}
    assert allowed == {*map(str, [*paths[2:6], pid])}
    _, variables = lab.ben.run("env; ls /proc/self/fd")
    assert lab.token not in variables
    assert variables.split()[-4:] == ["0", "1", "2", "3"]


def test_exec_top_stack_and_input_work_as_the_owner(lab):
    script = "import time\ndef waiting():\n    print(1, flush=True); time.sleep(600)\nwaiting()"
    job, _ = _started(lab, lab.ana, [PYTHON, "-c", script])
    entered = lab.ana("exec", job, "--", "sh", "-c", "id -un; pwd; echo e > /dev/stderr")
    assert entered.stdout.split() == ["ana", f"{lab.folder}/ana/{job}/code"]
    assert lab.oarlock("exec", job, "--", "id", "-un").stdout == "ana\n"
    assert "waiting" in lab.ana("stack", job).stdout
    assert "worker-0" in lab.ana("top", job).stdout
    assert "belongs to ana" in lab.ben("exec", job, "--", "id", status=None).stderr
    fed = lab.ana("run", "-i", "--", "sh", "-c", "id -un; cat /dev/stdin", input="typed\n")
    assert fed.stdout == "ana\ntyped\n"


def test_the_tools_that_stack_finds_on_a_jobs_path_run_as_that_job(lab):
    tool = 'mkdir bin; printf "#!/bin/sh\\nid -un > $PWD/who\\n" > bin/date; chmod +x bin/*'
    env = {"PATH": "$(OARLOCK_OUTPUT_DIR)/bin:/usr/bin:/bin"}
    command = f"cd $OARLOCK_OUTPUT_DIR; {tool}; echo 1; exec sleep 600"
    job, _ = _started(lab, lab.ana, command, env=env, expand=True)
    lab.oarlock("stack", job, status=None)
    assert Path(lab.ana.client.status(job).output_dir, "who").read_text() == "ana\n"


def test_no_link_that_a_job_made_is_followed_with_the_servers_rights(lab, tmp_path):
    secret = tmp_path / "secret"
    secret.mkdir()
    (secret / "metrics.json").write_text('{"secret": 42}')
    bens, _ = lab.ben.run("""echo '{"secret": 42}' > $OARLOCK_OUTPUT_DIR/metrics.json""")
    for target in (secret, Path(bens.output_dir)):
        inside = f"ln -s {target}/metrics.json {target} $OARLOCK_OUTPUT_DIR; ln -s {target} kept"
        swapped = f"rm -r $OARLOCK_OUTPUT_DIR; ln -s {target} $OARLOCK_OUTPUT_DIR"
        code = f"rmdir $PWD; ln -s {target} $PWD"
        whole = f"rm -r ${{PWD%/*}}; ln -s {target} ${{PWD%/*}}"
        report = f'ln -sf {target}/metrics.json "$OARLOCK_REPORT_FILE"; ln -s {target} kept; exit 1'
        for command in (inside, swapped, code, whole, report):
            job = lab.ana.client.wait(lab.ana.submit(command, outputs=["kept"]))
            seen = [job.reason.encode(), json.dumps(job.warnings).encode()]
            for path in (".", "metrics.json", "kept/metrics.json", f"{target.name}/metrics.json"):
                route = f"/api/v1/jobs/{job.id}/files"
                seen.append(lab.ana.http.get(route, params={"path": path}).content)
                listed = lab.ana.http.post(
                    "/api/v1/verbs/files", json={"job": job.id, "path": path}
                )
                assert listed.status_code < 500
            seen.append(json.dumps(lab.ana.client.call("metrics", jobs=[job.id])).encode())
            follower = lab.ana.submit("grep -Rsh . $OARLOCK_INPUT_DIR/", after_any=[job.id])
            lab.ana.client.wait(follower)
            seen.append(lab.oarlock.log(follower).encode())
            assert not [text for text in seen if b'"secret":' in text], command
            lab.ana.client.delete(job.id, remove_output=True)
            assert not os.path.lexists(lab.folder / "ana" / job.id)
            assert os.listdir(target) == ["metrics.json"]
    assert _owners(lab.folder / "ana") == {"ana"}


def test_sweeps_and_dependencies_pass_outputs_on_between_accounts(lab):
    write = """echo '{"n": {n}}' > $OARLOCK_OUTPUT_DIR/metrics.json"""
    lab.ana("run", "--name", "grid", "--grid", "n=1,2", "--", "sh", "-c", write)
    read = "cd $OARLOCK_INPUT_DIR; cat grid-1/metrics.json; grep -c '\"n\": [12]' results.json"
    assert lab.ana.run(read, after=["grid"])[1] == '{"n": 2}\n2\n'
    # The same user, with a token from before there were accounts.
    trusted = User(lab, "ana", grant="local")
    assert trusted.run(read, after=["grid"])[1] == '{"n": 2}\n2\n'
    for writer, reader in [(trusted, lab.ana), (lab.ana, trusted), (lab.ana, lab.ana)]:
        first, _ = writer.run("id -un > $OARLOCK_OUTPUT_DIR/who")
        show = "cat $OARLOCK_INPUT_DIR/who"
        who = "root\n" if writer is trusted else "ana\n"
        assert reader.run(show, after=[first.id])[1] == who
        second, _ = writer.run("id -un > $OARLOCK_OUTPUT_DIR/who")
        gate = reader.submit("sleep 600")
        held = reader.submit(show, after=[second.id], after_any=[gate])
        eventually(lambda held=held, met=second.id: met not in lab.client.status(held).reason)
        writer.client.delete(second.id, remove_output=True)
        reader.client.stop(gate, force=True)
        assert (reader.client.wait(held).warnings, lab.oarlock.log(held)) == ((), who)
    assert _owners(lab.folder / "ana") == {"ana"}


def test_a_rerun_never_gains_rights(lab):
    job, _ = lab.ana.run("id -un >> $OARLOCK_OUTPUT_DIR/runs; cat $OARLOCK_OUTPUT_DIR/runs")
    (resumed,) = lab.ana.client.rerun([job.id], resume=True)
    lab.ana.client.wait(resumed.id)
    assert lab.oarlock.log(resumed.id) == "ana\nana\n"
    (by_admin,) = lab.client.rerun([job.id])
    lab.client.wait(by_admin.id)
    assert lab.oarlock.log(by_admin.id) == "ana\n"
    with pytest.raises(InputError, match="ran as ana; rerun it through the server"):
        lab.oarlock.client.rerun([job.id])
    trusted = User(lab, "ana", grant="local")
    with pytest.raises(InputError, match="belongs to the account ana"):
        trusted.client.rerun([job.id], resume=True)
    as_root, _ = _started(lab, trusted)
    assert lab.ana("exec", as_root, "--", "id", status=None).stdout == ""
    held = trusted.submit("id", suspend=True)
    with pytest.raises(OarlockError, match="runs as the server's account"):
        lab.ana.client.resume(held)
    lab.client.stop(held)
    assert "its rerun runs as root" in lab.oarlock("rerun", held, env=lab.env).stderr


def test_files_reports_and_preloading_work(lab):
    script = (
        "import os, sys, decimal\n"
        "print(os.getuid(), os.getppid() != int(os.environ['OARLOCK_SUPERVISOR'].split()[0]))"
    )
    lab.oarlock.write("train.py", script)
    flags = ("-n", "2", "--preload", "decimal")
    ran = lab.ana("run", "--name", "forked", *flags, "--", PYTHON, "train.py")
    assert ran.stdout.count(f"{pwd.getpwnam('ana').pw_uid} True") == 2, ran.stderr
    assert lab.ana.client.status("forked").warnings == ()
    lab.oarlock.write("batch.sh", "#!/bin/sh\n#SBATCH -n 2\nsrun id -un\n")
    assert lab.ana("run", "batch.sh").stdout.split().count("ana") == 2


def test_jobs_outlive_the_server_and_a_lost_supervisor_leaves_nothing(lab):
    job, pid = _started(lab, lab.ana, max_disruptions=1)
    lab.stop(signal.SIGKILL)
    psutil.Process(pid).parent().kill()
    lab.oarlock.client.list()  # any command starts a controller
    eventually(lambda: lab.oarlock.client.status(job).attempt == 2 and lab.oarlock.log(job))
    assert not alive(pid)
    assert psutil.Process(int(lab.oarlock.log(job))).username() == "ana"
    lab.start()


def test_an_account_that_was_removed_runs_nothing_and_its_jobs_can_be_deleted(lab):
    subprocess.run(["useradd", "--no-log-init", "leaver"], check=True)
    leaver = User(lab, "leaver")
    done, held = leaver.run("true")[0].id, leaver.submit("id", suspend=True)
    subprocess.run(["userdel", "leaver"], check=True)
    leaver.client.resume(held)
    assert "no Unix account named 'leaver'" in leaver.client.wait(held).reason
    assert "no Unix account" in leaver("run", "--", "id", status=2).stderr
    for job in (done, held):
        lab.client.delete(job, remove_output=True)
    assert lab.client.list() == []


def test_unfit_accounts_and_folders_are_refused(lab):
    def refusal(account):
        return lab.oarlock("token", "create", "x", "--account", account, status=2).stderr

    assert "no Unix account named 'nobody-here'" in refusal("nobody-here")
    assert "root can read everything" in refusal("root")
    with open_folder() as folder:
        (folder / "closed").mkdir(0o700)
        (folder / "open").mkdir()
        (folder / "open").chmod(0o1777)
        (folder / "taken/ana").mkdir(parents=True)
        os.chown(folder / "taken/ana", pwd.getpwnam("ben").pw_uid, -1)
        for place, words in {
            lab.oarlock.home / "inside": "must lie outside the home",
            folder / "closed/jobs": "is closed to other accounts",
            folder / "open": "only root can change",
            "/home/ben/jobs": "only root can change",
            folder / "taken": "is not ana's own folder",
        }.items():
            lab.oarlock.configure(lab.config.replace(str(lab.folder), str(place)))
            assert words in refusal("ana")
        with pytest.raises(OarlockError, match="is not ana's own folder"):
            lab.ana.client.submit({"roles": {"worker": {"command": "id"}}})


def test_the_server_names_those_whose_jobs_run_as_root(lab):
    User(lab, "carla", grant="local")
    User(lab, "dan", grant="local").submit("id", suspend=True)
    lab.oarlock("token", "revoke", "dan")
    lab.stop()
    said = lab.start().log()
    assert "warning: carla can run any command as root" in said
    assert "warning: dan has unfinished jobs that run as root" in said


def test_nothing_that_a_job_leaves_harms_others_or_keeps_it_from_ending(lab):
    shared = lab.folder.parent / "shared"
    (shared / "data/bens").mkdir(parents=True)
    (shared / "data/bens/thesis").touch()
    os.chown(shared / "data/bens", pwd.getpwnam("ben").pw_uid, -1)
    for folder in (shared, shared / "data"):
        folder.chmod(0o777)
    _, moved = lab.ana.run(f"mv {shared}/data $OARLOCK_TEMP_DIR; printf $OARLOCK_TEMP_DIR")
    assert Path(moved, "bens/thesis").exists()
    shutil.rmtree(moved)

    nest = "import os\nos.chdir(os.path.dirname(os.environ['OARLOCK_REPORT_FILE']))\n"
    nest += "for _ in range(1500): os.mkdir('files'); os.chdir('files')"
    deep, _ = lab.ana.run([PYTHON, "-c", nest])
    subprocess.run(["rm", "-r", lab.folder / "ana" / deep.id], check=True)

    locked, _ = lab.ana.run("echo a > $OARLOCK_OUTPUT_DIR/a; chmod -R a-w ..")
    assert lab.ana.client.delete(locked.id) == [Path(locked.output_dir)]


def test_a_copy_between_accounts_cannot_fill_the_homes_disk(lab):
    lab.stop()
    with contextlib.ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", "--lazy", lab.oarlock.home])
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=30m", "t", lab.oarlock.home], check=True
        )
        lab.oarlock.configure(lab.config)
        stack.callback(lab.start().stop)
        sparse, _ = User(lab, "ana").run("truncate -s 1T $OARLOCK_OUTPUT_DIR/big")
        job, _ = User(lab, "ana", grant="local").run("true", "failed", after=[sparse.id])
        assert "a third of the home's free space" in job.reason
    lab.start()


OWN_WAY = """
import oarlock

class OwnWay(oarlock.JobInterface):
    name = framework = "own-way"

OwnWay.__abstractmethods__ = frozenset()

@oarlock.hookimpl
def oarlock_jobs():
    return [OwnWay]
"""


def test_a_framework_that_starts_its_own_processes_is_refused(lab):
    lab.stop()
    lab.start(env=lab.oarlock.install("own-way", OWN_WAY))
    with pytest.raises(InputError, match="starts its own processes, so they cannot run as ana"):
        lab.ana.client.submit({"framework": "own-way", "roles": {"worker": {"command": "id"}}})
