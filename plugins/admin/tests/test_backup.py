"""`oarlock backup`, and what a restored home does."""

import contextlib
import os
import shutil
import socket
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import psutil
import pytest

from oarlock import Administration, InputError, OarlockError, PluginStore, Table
from oarlock.testing import Simulation
from oarlock_admin._archive import Archive
from oarlock_admin._backup import write_backup
from scratch import BIN, Scratch, alive, eventually
from serving import Server, server  # noqa: F401

CONFIG = "[runtimes.local]\ncapacity = { gpu = 1, cpu = 8 }\n"
WRITE = 'echo "log $OARLOCK_JOB_ID"; echo "$OARLOCK_JOB_ID" >"$OARLOCK_OUTPUT_DIR/model"'
HOLD = '[ "$OARLOCK_ATTEMPT" = 1 ] || exec cat "$OARLOCK_OUTPUT_DIR/saved"; '
HOLD += 'echo checkpoint >"$OARLOCK_OUTPUT_DIR/saved"; echo $$; exec sleep 600'
TABLES = {"notes": Table({"text": None})}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(asks for no GPU|without a snapshot)"),
]


def submit(oarlock, command, gpu=0, **keys):
    role = {"command": command, "resources": {"gpu": gpu}}
    return oarlock.client.submit_all([{"roles": {"w": role}, **keys}])[0].id


@pytest.fixture
def restore(oarlock, tmp_path, monkeypatch):
    """Unpacks a backup at another path, and returns that home's `Scratch`."""
    made = []

    def unpack(file):
        (root := tmp_path / f"restored-{len(made)}").mkdir()
        made.append(copy := Scratch(root))
        copy.home.mkdir()
        subprocess.run(["tar", "-xf", file, "-C", copy.home], check=True)
        copy.env = {"OARLOCK_HOME": str(copy.home)}
        return copy

    yield unpack
    for copy in made:
        with monkeypatch.context() as patch:
            patch.setenv("OARLOCK_HOME", str(copy.home))
            copy.close()


def test_a_backup_taken_under_churn_serves_at_another_path(oarlock, server, restore):  # noqa: F811
    oarlock.configure(CONFIG)
    token = server.start().create_token("ana", grants=["local"])
    oarlock.write("code.sh", WRITE)
    remote = server.env | {"OARLOCK_TOKEN": token}
    done = oarlock.submit("--", "sh", "code.sh", env=remote)
    oarlock.client.wait(done)
    running = server.submit(HOLD, role={"resources": {"gpu": 1}})
    pid = int(eventually(lambda: oarlock.log(running)))
    oarlock.until(running, "running")
    queued = oarlock.submit("--gpu", 1, "--", "sh", "code.sh", env=remote)
    [before] = [row for row in oarlock.json("usage") if row["user"] == "ana"]
    notes = PluginStore(oarlock.home / "plugins/notes.db", TABLES)
    notes.insert("notes", {"text": "only in its write-ahead log"})
    stop, kept = Event(), []

    def churn():
        while not stop.is_set():
            pair = [server.submit(WRITE), server.submit(WRITE)]
            for job in pair:
                oarlock.client.wait(job)
            oarlock.client.delete(pair[0], remove_output=True)
            kept.append(pair[1])

    with ThreadPoolExecutor() as pool, contextlib.closing(notes):
        churning = pool.submit(churn)
        try:
            earlier = [*eventually(lambda: churning.result() if churning.done() else kept)]
            oarlock("backup", file := oarlock.folder.parent / "home.tar.gz")
        finally:
            stop.set()
        churning.result()
    assert file.stat().st_mode & 0o777 == 0o600
    assert file.read_bytes()[:2] == b"\x1f\x8b"
    copy = restore(file)
    assert copy.home.stat().st_mode & 0o777 == 0o700
    with contextlib.closing(PluginStore(copy.home / "plugins/notes.db", TABLES)) as copied:
        assert copied.select("notes", ["text"]) == [("only in its write-ahead log",)]
    with contextlib.closing(Server(copy)) as second:
        client = second.start().client_as(token)
        assert second.http_as("oarlock_wrong").get("/api/v1/jobs").status_code == 401
        [after] = client.call("usage", until=client.status(queued).submitted_at)["totals"][1:]
        assert after == before
        assert "was running when this home was backed up" in client.status(running).reason
        jobs = client.list(limit=None)
        assert {done, queued, *earlier} <= {job.id for job in jobs}
        for job in jobs:
            if job.status == "suspended":
                second.client.resume(job.id)
        for job in {job.id for job in jobs} - {running}:
            assert client.wait(job).status == "succeeded"
            assert copy.log(job) == f"log {job}\n"
            assert (copy.home / f"jobs/{job}/output/model").read_text() == f"{job}\n"
        assert client.wait(running).status == "succeeded"
        assert copy.log(running) == "checkpoint\n"
        second.client.delete(running, remove_output=True)
    assert alive(pid)
    assert [oarlock.client.status(job).status for job in (running, queued)] == ["running", "queued"]
    assert not (oarlock.home / f"jobs/{queued}/output").exists()
    assert (oarlock.home / f"jobs/{running}/output/saved").exists()


def backup_with(oarlock, meanwhile):
    """`meanwhile` has what to do just before an entry whose name has that end is read."""
    file, scratch = oarlock.folder.parent / "home.tar", oarlock.folder.parent / "scratch"
    scratch.mkdir()
    with tarfile.open(file, "w") as tar:
        archive = Archive(tar, lambda _: None)
        for entry in Administration(oarlock.client).backup_entries(scratch):
            for end in [end for end in meanwhile if entry.name.endswith(end)]:
                meanwhile.pop(end)()
            archive.add(*entry)
    assert not meanwhile
    return file


def test_what_happens_after_the_store_is_copied_does_not_reach_the_copy(oarlock, restore):
    oarlock.configure(CONFIG)
    first, deleted = submit(oarlock, WRITE), submit(oarlock, WRITE)
    oarlock.client.wait(first), oarlock.client.wait(deleted)
    gate = oarlock.folder.parent / "go"
    oarlock.write("a", ""), oarlock.write("z", "the code\n")
    command = f"echo up; until [ -e {gate} ]; do sleep 0.02; done; cat z # {{n}}"
    submit(oarlock, command, 1, name="s", snapshot=True, sweep={"grid": {"n": [1]}})
    point = oarlock.until("s-0", "running").id
    queued = submit(oarlock, 'echo ran >>"$OARLOCK_OUTPUT_DIR/runs"; echo $OARLOCK_OUTPUT_DIR', 1)
    reader = submit(oarlock, 'cat "$OARLOCK_INPUT_DIR/model"', 1, after=[deleted])
    later = []

    def move_on():
        gate.touch()
        for job in (point, queued, reader):
            assert oarlock.client.wait(job).status == "succeeded"
        eventually(lambda: not (oarlock.home / f"jobs/{point}/code").exists())
        oarlock.client.delete(deleted, remove_output=True)
        later.append(oarlock.client.wait(submit(oarlock, WRITE)).id)

    copy = restore(backup_with(oarlock, {f"{point}/code/a": move_on}))
    assert not (copy.home / "jobs" / later[0]).exists()
    copy("wait", queued, env=copy.env)
    listed = {job.id: job for job in copy.client.list(limit=None)}
    assert listed.keys() == {first, point, queued, reader}
    assert copy.log(queued) == f"{copy.home}/jobs/{queued}/output\n"
    assert (copy.home / f"jobs/{queued}/output/runs").read_text() == "ran\n"
    assert listed[point].status == listed[reader].status == "suspended"
    assert f"{deleted} was deleted during the backup" in listed[reader].reason
    copy("resume", point, env=copy.env)
    copy("wait", point, env=copy.env)
    assert copy.log(point) == "up\nthe code\n"


def test_what_is_copied_and_what_is_not(oarlock, restore, monkeypatch):
    outside = oarlock.write("../outside/secret", "not for backups").resolve()
    config = oarlock.write("../outside/team.toml", CONFIG).resolve()
    monkeypatch.setenv("OARLOCK_CONFIG", str(config))
    oarlock.client._connection.config = config
    odd = f'cd "$OARLOCK_OUTPUT_DIR"; ln -s {outside.parent} link; mkfifo fifo; ln model twin'
    job, needed = submit(oarlock, f"{WRITE}; {odd}; touch lock"), submit(oarlock, WRITE)
    oarlock.client.wait(job), oarlock.client.wait(needed)
    reader = submit(oarlock, 'cat "$OARLOCK_INPUT_DIR/model"', after=[needed], suspend=True)
    output = oarlock.home / f"jobs/{job}/output"
    (output / os.fsdecode(b"\xff\n")).write_text("odd")
    (oarlock.home / "page").write_bytes(b"x" * 1024)
    with contextlib.chdir(output), socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket")
    assert "the backup has it as external-config.toml" in oarlock("backup", "all.tar").stderr
    with tarfile.open("all.tar") as tar:
        members = {member.name: member for member in tar}
    assert b"not for backups" not in (oarlock.folder / "all.tar").read_bytes()
    assert members[f"jobs/{job}/output/link"].linkname == str(outside.parent)
    assert members[f"jobs/{job}/output/twin"].islnk()
    passing = ("lock", "fifo", "socket", "wake", "-wal", "-shm", "allotments.db")
    assert [name for name in members if name.endswith(passing)] == [f"jobs/{job}/output/lock"]
    copy = restore(oarlock.folder / "all.tar")
    assert (copy.home / "external-config.toml").read_text() == CONFIG
    assert (copy.home / "page").read_bytes() == b"x" * 1024
    for name in ("twin", os.fsdecode(b"\xff\n")):
        ours, theirs = output / name, copy.home / f"jobs/{job}/output" / name
        assert ours.read_text() == theirs.read_text()
        assert ours.stat().st_mtime_ns == theirs.stat().st_mtime_ns

    oarlock("backup", "--no-outputs", "small.tar")
    small = restore(oarlock.folder / "small.tar")
    assert not (small.home / f"jobs/{job}/output").exists()
    assert small("logs", job, env=small.env).stdout == f"log {job}\n"
    small("resume", reader, env=small.env)
    small("wait", reader, env=small.env)
    assert small("logs", reader, env=small.env).stdout == f"{needed}\n"


def test_a_job_that_runs_in_both_homes_is_lost_in_only_one(oarlock, restore):
    job = submit(oarlock, "echo $$; exec sleep 600", suspend=True, max_disruptions=0)
    copy = restore(backup_with(oarlock, {}))
    oarlock.client.resume(job), copy("resume", job, env=copy.env)
    ours, theirs = (int(eventually(lambda home=home: home.log(job))) for home in (oarlock, copy))
    psutil.Process(theirs).parent().kill()  # its supervisor
    copy("wait", job, env=copy.env, status=None)
    assert "was lost" in copy.client.status(job).reason
    assert (alive(ours), alive(theirs)) == (True, False)


def test_a_restored_home_leaves_the_cluster_alone(tmp_path):
    with contextlib.closing(Simulation(tmp_path / "home", "capacity = { gpu = 3 }")) as sim:
        job = {"roles": {"w": {"command": "x", "resources": {"gpu": 1}}}}
        keys = {"max_restarts": 1, "restart_backoff": 3600}
        running, stopping, pausing, queued = (sim.client.submit(job | keys).id for _ in range(4))
        sim.advance(3600)
        sim.cluster.ignores_term = True
        sim.cluster.exit(pausing, code=1)
        sim.client.stop(stopping, wait=False)
        sim.settle()
        (tmp_path / "scratch").mkdir(), (tmp_path / "copy").mkdir()
        for entry in Administration(sim.client).backup_entries(tmp_path / "scratch"):
            if entry.name == "oarlock.db":
                shutil.copy(entry.path, tmp_path / "copy")
    with contextlib.closing(Simulation(tmp_path / "copy", "capacity = { gpu = 3 }")) as copy:
        copy.cluster.unreachable = True
        copy.advance(86400)
        statuses = [copy.client.status(one).status for one in (running, stopping, pausing, queued)]
        assert statuses == ["suspended", "terminated", "suspended", "suspended"]
        assert not copy.errors
        [total] = copy.client.call("usage")["totals"]
        assert total["gpu_hours"] == 3


def test_folders_outside_the_home_are_named(oarlock):
    job = oarlock.client.wait(submit(oarlock, "true")).id
    store = oarlock.client._connection.host.store
    record = store.get(job)
    binding = replace(record.binding, account="ana", account_folder="/srv/jobs/ana")
    store.save(replace(record, binding=binding))
    assert f"are not in the backup: /srv/jobs/ana/{job}\n" in oarlock("backup", "b.tar").stderr


def test_a_file_that_shrinks_as_it_is_read_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "model").write_bytes(b"weights")
    warnings = []
    with tarfile.open(tmp_path / "b.tar", "w") as tar:
        archive, add = Archive(tar, warnings.append), tar.addfile
        monkeypatch.setattr(tar, "addfile", lambda *a: (path.write_bytes(b"w"), add(*a)))
        archive.add("jobs/j/output/model", str(path), None, path.stat())
    assert warnings == ["jobs/j/output/model changed as it was read, so its copy may be incomplete"]


def test_a_backup_is_whole_or_absent(oarlock):
    assert "is not a home yet" in oarlock("backup", "b.tar", status=2).stderr
    assert not oarlock.home.exists()
    oarlock("run", "--", "sh", "-c", 'head -c 3000000 /dev/urandom >"$OARLOCK_OUTPUT_DIR/big"')
    oarlock.write("old.tar", "old")
    (oarlock.folder / "way-in").symlink_to(oarlock.home / "jobs")
    home = Administration(oarlock.client)
    for file, words in {
        "old.tar": "exists already",
        "way-in/b.tar": "is inside the home",
        "none/b.tar": "there is no folder none",
        ".": "name the file to write",
        "b.zip": "end its name in .tar",
    }.items():
        with pytest.raises(InputError, match=words):
            write_backup(home, file, outputs=True, warn=pytest.fail)
    (oarlock.folder / "small").mkdir()
    # The first fills up while files are copied, and the second while the store is.
    for size in ("1m", "16k"):
        script = f"mount -t tmpfs -o size={size} none small; $0 backup small/b.tar; echo $?"
        command = ["unshare", "-rm", "sh", "-c", f"{script}; ls -A small", BIN / "oarlock"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert (result.stdout, "disk is full" in result.stderr) == ("1\n", True), result.stderr
    assert sorted(os.listdir()) == ["old.tar", "small", "way-in"]
    assert (oarlock.folder / "old.tar").read_text() == "old"
    (oarlock.home / "sweeps").symlink_to(oarlock.folder)
    with pytest.raises(OarlockError, match="sweeps is a link"):
        next(home.backup_entries(oarlock.folder))
