"""What the cluster's side does with files, in a folder of this machine."""

import json
import os
import subprocess
import tarfile
from types import SimpleNamespace

import pytest

from oarlock import UnavailableError, pack_files
from oarlock_experiments._results import write_results
from oarlock_slurm._login_node import LoginNode
from oarlock_slurm._remote import code, inputs
from oarlock_slurm._remote.rules import Rules

METRICS = [
    b'{"loss": 0.5, "n": 3, "t": {"\xc3\xa9": {"x": 1e3}}, "s": "1", "b": true, "l": [1]}',
    b'{"nan": NaN, "inf": -Infinity, "none": null, "quoted": "0.5", "small": "1e-4"}',
    b'{"huge": 1' + b"0" * 400 + b"}",
    b'{"large": 1}' + b" " * (1 << 20),
    '{"wide": 1}'.encode("utf-16"),
    *(b"[1]", b"{", b"", b"\xff", b"[" * 100_000),
    *("absent", "folder", "link within", "link out"),
]


def test_results_json_is_the_one_that_the_host_would_write(tmp_path):
    (tmp_path / "other.json").write_text('{"other": 1}')
    points, infos = [], []
    for n, data in enumerate(METRICS):
        (output := tmp_path / f"output-{n}").mkdir()
        (output / "own.json").write_text('{"own": 1}')
        path = output / "metrics.json"
        if isinstance(data, bytes):
            path.write_bytes(data)
        elif data == "folder":
            path.mkdir()
        elif data != "absent":
            path.symlink_to("own.json" if data == "link within" else tmp_path / "other.json")
        same = {"id": f"id-{n}", "name": f"a/b-{n}", "status": "failed"}
        parameters = {"lr": "1e-4", "é": "ü"}
        points.append({**same, "duration": 1.5, "parameters": parameters, "output": str(output)})
        point = SimpleNamespace(parameters=parameters)
        infos.append(SimpleNamespace(**same, ran_for=1.5, point=point))
    inputs.prepare(str(tmp_path), str(folder := tmp_path / "inputs/a"), points)
    ours = (folder / "results.json").read_text()
    write_results(folder, infos)
    assert ours == (folder / "results.json").read_text()
    assert sum(bool(row["metrics"]) for row in json.loads(ours)) == 4


def test_thinning_keeps_what_was_written_and_a_later_allocation_gets_all_the_code(tmp_path):
    (source := tmp_path / "source/lib").mkdir(parents=True)
    for name in ("same", "edited"):
        (source / name).write_text("old")
    with tarfile.open(archive := tmp_path / "code.tar.gz", "w:gz") as tar:
        tar.add(source, "lib")
    (job := tmp_path / "job").mkdir()
    plan = {"folder": f"{job}/allocation", "resumes": False}
    code.unpack(str(archive), plan)
    (job / "code/lib/edited").write_text("new")
    (job / "code/link").symlink_to("lib")
    (job / "code/out").write_text("kept")
    for _ in range(2):
        assert code.written(str(job), ["out"]) == ["lib/edited", "link"]
        code.thin_out(str(job))
        assert os.listdir(job / "code/lib") == ["edited"]
        code.unpack(str(archive), plan)
        assert [(job / "code/lib" / n).read_text() for n in ("same", "edited")] == ["old", "new"]


def test_an_input_arrives_whole_or_not_at_all(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in "ab":
        (source / name).write_bytes(os.urandom(1 << 20))

    def cut_short():
        yield next(pack_files(source))
        raise UnavailableError("the disk has gone")

    login, path = LoginNode(None, "python3"), tmp_path / "inputs/a"
    with pytest.raises(UnavailableError):
        list(login.transfer("receive", cut_short(), path=str(path)))
    assert not path.exists()
    for _ in range(2):
        list(login.transfer("receive", pack_files(source), path=str(path)))
    subprocess.run(["diff", "-r", source, path], check=True)


@pytest.mark.parametrize(
    ("cause", "ends", "keys", "status"),
    [
        ("succeeded", (0, 0), {}, "succeeded"),
        ("succeeded", (0, 0), {"fatal_exit_codes": [4]}, ""),
        ("succeeded", (0, 1), {"tolerated": ["w"]}, ""),
        ("succeeded", (0, 1), {"tolerated": ["w"], "decisive": [["w-0"]]}, "succeeded"),
        ("failed", (1, 1), {}, "failed"),
        ("failed", (1, 1), {"budgets": {}}, ""),
        ("failed", (1, None), {}, ""),
        ("stopped", (0, 0), {}, ""),
        ("limit", (0, 0), {}, ""),
    ],
)
def test_the_agent_records_only_a_verdict_that_the_host_must_share(cause, ends, keys, status):
    replicas = {
        f"w-{n}": {"status": "succeeded" if end == 0 else "failed", "code": end}
        | {"disrupted": end is None, "finished": 0}
        for n, end in enumerate(ends)
    }
    plan = {"replicas": {name: {"role": "w", "service": False} for name in replicas}}
    plan |= {"retries": {"max_restarts": 1}, "budgets": {"w": ["max_restarts", 1]}}
    plan |= {"tolerated": [], "decisive": [], "fatal_exit_codes": []}
    assert Rules(plan | keys).certain(cause, replicas, restarted=True) == status
