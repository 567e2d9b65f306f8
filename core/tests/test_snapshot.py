import json
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from oarlock import InputError
from oarlock._files.snapshot import pack


def test_a_queued_job_ignores_later_edits(oarlock):
    oarlock.write("say.sh", "#!/bin/sh\necho before; echo x > result").chmod(0o755)
    job = oarlock.write("job.toml", 'suspend = true\n[roles.w]\ncommand = "./say.sh"')
    frozen, live = oarlock.submit(job, "--snapshot"), oarlock.submit(job)
    oarlock.write("say.sh", "#!/bin/sh\necho after")
    oarlock("resume", frozen, live)
    oarlock("wait", frozen, live)
    assert (oarlock.log(frozen), oarlock.log(live)) == ("before\n", "after\n")
    [kept] = oarlock.client.delete(frozen)
    assert (kept / "result").exists(), "what it wrote beside its code counts as output"


def test_what_is_left_out(oarlock, tmp_path):
    oarlock.write(".git/HEAD", "")
    oarlock.write(".gitignore", "*.ckpt\n*.secret\n/top\n")
    oarlock.write("job/.oarlockignore", "\ufeffdata/\r\n!wanted.ckpt\r\n")
    oarlock.write("job/sub/.gitignore", "local.txt")
    kept = ["a b/caf\u00e9.py", "local.txt", "top", "wanted.ckpt"]
    dropped = ["x.ckpt", "sub/key.secret", "data/big", "sub/local.txt", "env/pyvenv.cfg", "home/db"]
    for name in kept + dropped:
        oarlock.write(f"job/{name}", "x")
    root = oarlock.folder / "job"
    (root / "inside").symlink_to(root / "top")
    (root / "outside").symlink_to("../.gitignore")
    pack(root, tmp_path / "code.tar.gz", 1 << 20, exclude=root / "home")
    with tarfile.open(tmp_path / "code.tar.gz") as tar:
        files = {member.name for member in tar if member.isfile()}
        links = {member.name: member.linkname for member in tar if member.issym()}
    assert files == {*kept, ".oarlockignore", "sub/.gitignore"}
    assert links == {"inside": "top", "outside": str(oarlock.folder / ".gitignore")}


def test_past_the_limit_the_largest_files_are_named(oarlock):
    oarlock.configure('[runtimes.local]\nsnapshot_limit = "100Ki"')
    (oarlock.folder / "weights.bin").write_bytes(random.Random(0).randbytes(300 << 10))
    refusal = oarlock("submit", "--snapshot", "--", "true", status=2).stderr
    assert "limit of 100Ki" in refusal
    assert "Traceback" not in refusal
    assert "Largest: weights.bin (300Ki)" in refusal
    assert (oarlock.json("list"), list((oarlock.home / "jobs").iterdir())) == ([], [])


def test_the_limit_is_exact(tmp_path):
    (root := tmp_path / "code").mkdir()
    (root / "weights.bin").write_bytes(random.Random(0).randbytes(5000))
    archive = tmp_path / "code.tar.gz"
    pack(root, archive, 1 << 20, root / "home")
    size = archive.stat().st_size
    pack(root, archive, size, root / "home")
    with pytest.raises(InputError, match="more than the limit"):
        pack(root, archive, size - 1, root / "home")


def git(*args):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run(["git", *identity, *args], check=True, capture_output=True)


def packed(root, tmp_path, **options):
    warnings = pack(root, tmp_path / "code.tar.gz", 1 << 20, root / "home", **options)
    with tarfile.open(tmp_path / "code.tar.gz") as tar:
        return {member.name for member in tar if member.isfile()}, warnings


@pytest.mark.parametrize("folder", [".", "job"])
def test_in_a_repository_it_keeps_what_git_would(oarlock, tmp_path, folder):
    git("init", "-q")
    oarlock.write(".gitignore", "log*\ndata/\n*.npy\n")
    oarlock.write(".git/info/exclude", "mine.txt")
    oarlock.write(f"{folder}/.oarlockignore", "docs/\n!keep.npy\n")
    tracked = ["pkg/logutil.py", "data/small.csv", "docs/big.pdf"]
    others = ["new.py", "log.txt", "data/big.csv", "mine.txt", "arrays/keep.npy", "arrays/x.npy"]
    for name in (*tracked, *others, "inner/logic.py", "inner/x.tmp"):
        oarlock.write(f"{folder}/{name}", "x")
    git("add", "-f", *(f"{folder}/{name}" for name in tracked))
    git("-C", f"{folder}/inner", "init", "-q")
    oarlock.write(f"{folder}/inner/.git/info/exclude", "*.tmp")
    files, _ = packed(oarlock.folder / folder, tmp_path)
    assert {name for name in files if not name.startswith(".")} == {
        *("pkg/logutil.py", "data/small.csv", "new.py", "arrays/keep.npy", "inner/logic.py")
    }


def test_a_folder_that_git_ignores_is_still_packed_when_the_job_runs_in_it(oarlock, tmp_path):
    git("init", "-q")
    oarlock.write(".gitignore", "scratch/")
    oarlock.write("scratch/try/t.py", "x")
    assert packed(oarlock.folder / "scratch/try", tmp_path)[0] == {"t.py"}


def test_links_that_will_dangle_are_warned_of(oarlock, tmp_path):
    oarlock.write(".gitignore", "data/")
    oarlock.write("data/v2/x", "")
    (oarlock.folder / "latest").symlink_to("data/v2")
    (oarlock.folder / "shared").symlink_to(tmp_path)
    (oarlock.folder / "fine").symlink_to(".gitignore")
    assert "link latest will dangle" in oarlock("submit", "--snapshot", "true").stderr
    assert len(packed(oarlock.folder, tmp_path)[1]) == 1
    assert "link shared leads out" in packed(oarlock.folder, tmp_path, leaves_machine=True)[1][1]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("python -c \"open('data/train.csv')\"", "the snapshot left out data;"),
        ("python -c \"import os; open(os.path.abspath('data/train.csv'))\"", "left out data;"),
        ("cat ./data/train.csv", "add !data to .oarlockignore"),
        ("python -c 'import local_settings'", "left out local_settings.py"),
        ("cat latest/train.csv", "the snapshot left out data;"),
        ("python local_settings.py", "left out local_settings.py"),
        ("cat ../beside.txt", "outside the working directory"),
        ("python -c \"open('data/never.csv')\"", None),
    ],
)
def test_the_verdict_says_what_the_snapshot_left_out(oarlock, command, said):
    oarlock.write("job/.gitignore", "data/\nlocal_*")
    for name in ("job/data/train.csv", "job/local_settings.py", "beside.txt"):
        oarlock.write(name, "")
    (oarlock.folder / "job/latest").symlink_to("data")
    job = {"roles": {"w": {"command": command}}, "working_dir": "job", "snapshot": True}
    with pytest.warns(UserWarning, match="dangle"):
        reason = oarlock.client.run(job).reason
    assert said in reason if said else "snapshot" not in reason


def test_status_shows_where_a_snapshotted_jobs_files_are(oarlock):
    oarlock("run", "--snapshot", "mkdir", "out")
    [info] = oarlock.client.list()
    assert (Path(info.snapshot_dir) / "out").is_dir()
    assert info.snapshot_dir in oarlock("status").stdout


@pytest.mark.parametrize("how", ["shell", "job", "relative"])
def test_the_import_path_follows_the_snapshot(oarlock, how):
    oarlock.write("src/mine.py", "print('submitted')")
    path = {"PYTHONPATH": "src" if how == "relative" else str(oarlock.folder / "src")}
    keys = {"suspend": True, "env": path if how == "job" else {}}
    keys["roles"] = {"w": {"command": ["python", "-c", "import mine"]}}
    file = oarlock.write("job.json", json.dumps(keys))
    result = oarlock("submit", file, "--snapshot", env={} if how == "job" else path)
    oarlock.write("src/mine.py", "print('edited later')")
    oarlock("resume", "job")
    oarlock("wait", "job")
    assert (oarlock.log("job"), result.stderr) == ("submitted\n", "")


def test_code_that_a_snapshot_cannot_freeze_is_warned_of(oarlock):
    git("init", "-q")
    oarlock.write("env/pyvenv.cfg", "")
    (oarlock.folder / "env/bin").mkdir()
    (oarlock.folder / "env/bin/python").symlink_to(sys.executable)
    site = "env/lib/python3.11/site-packages"

    def said(*command, **env):
        return oarlock("submit", "--dry-run", "--snapshot", *command, env=env).stderr

    assert said("env/bin/python", "t.py") == ""
    assert "write t.py" in said("python", oarlock.folder / "t.py")
    assert said(oarlock.folder / "env/bin/python", "t.py", "--data", oarlock.folder / "data") == ""
    for script in (f"cd {oarlock.folder} && true", f"PYTHONPATH=/x:{oarlock.folder}/src true"):
        assert "is a full path" in said("sh", "-c", script)
    assert "will not find it" in said("true", PYTHONPATH="../lib")
    oarlock.write(f"{site}/mine.pth", f"{oarlock.folder}/src\n")
    assert "src is installed in editable mode" in said("env/bin/python", "t.py")
    assert said("env/bin/python", "t.py", PYTHONPATH="src") == ""
    origin = {"url": (oarlock.folder / "hooked").as_uri(), "dir_info": {"editable": True}}
    oarlock.write(f"{site}/hooked-1.dist-info/direct_url.json", json.dumps(origin))
    assert "hooked is installed in editable mode" in said("env/bin/python", "t.py")
