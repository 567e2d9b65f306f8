import random
import tarfile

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
    assert "Largest: weights.bin (300Ki)" in refusal
    assert (oarlock.json("list"), list((oarlock.home / "jobs").iterdir())) == ([], [])
