"""How a job and its command are read. Nothing here starts an MPI."""

import ast
import json
import shlex
import subprocess
import sys
from collections import Counter

import pytest

from oarlock_mpi import _files
from oarlock_mpi._replica.calls import shell_texts
from oarlock_mpi._replica.hosts import host_names, replica_named, slots_by_machine
from oarlock_mpi._replica.hydra import with_rank_program
from oarlock_mpi._replica.job import MPIError
from oarlock_mpi._replica.mpirun import find_mpirun
from old_python import python36

SCRIPTS = {
    "outer.sh": "#!/bin/bash\nset -e\nsource ./inner\n",
    "inner": "if true; then\n  time /opt/mpi/bin/mpiexec.hydra -n 2 \\\n  ./train\nfi\n",
    "windows.sh": "\ufeffcd .\r\nmpirun\r\n",
    "plain.sh": "# mpirun -n 2 plain.sh\necho 'start with; mpirun'\nsh plain.sh\npython a.py\n",
    "train.py": '"""Usage:\nmpirun -n 2 python train.py\n"""\n',
    "tool": "#!/usr/bin/env python\n'''\nmpirun tool\n'''\n",
}


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "mpirun -n 2 train",
        "cd x && A=1 B=2 exec /usr/bin/mpiexec train | tee log",
        "timeout 5m horovodrun -np 2 python train.py",
        "conda run -n env mpirun train",
        "bash -lc 'pip install x; mpirun train'",
        "env A=1 bash -ex outer.sh",
        "./outer.sh",
        "sh windows.sh",
        'RUN="mpirun -n 2"; $RUN train',
        "${MPIRUN:-mpirun} train",
        "$MPI_HOME/bin/mpirun train",
        'out="$(mpirun train)"',
    ],
)
def test_commands_that_call_mpirun(scripts, text):
    assert shell_texts(["/bin/sh", "-c", text])[0]


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --launcher mpirun",
        "python train.py launcher=mpirun",
        "uv run python train.py mpirun",
        "./train.py",
        "./tool",
        "bash plain.sh",
        "which mpirun",
        "./train --name 'a; mpirun'",
        "./mpirun_test",
        "./mpirun.py",
    ],
)
def test_commands_that_do_not(scripts, text):
    assert not shell_texts(shlex.split(text))[0]
    assert not shell_texts(["/bin/sh", "-c", text])[0]


@pytest.mark.parametrize(
    "arguments",
    [
        "-n 2 @ train -n 3",
        "-genv A 1 -env B=2 --bind-to=none -l -f hosts @ train",
        "-n 1 @ first -v : -n 2 @ second",
        "-unknown 1 train",
        "--version",
    ],
)
def test_mpichs_programs_get_a_parent(arguments):
    parent = with_rank_program(["x"])[:-1]
    expected = [part for word in arguments.split() for part in (parent if word == "@" else [word])]
    assert with_rank_program(arguments.replace("@", "").split()) == expected


def test_replicas_that_share_a_machine_have_names_of_their_own():
    hosts = {"launcher-0": "n1", "worker-0": "n1", "worker-1": "n2.site", "worker-2": "n2.site"}
    names = host_names(hosts)
    assert [*names.values()] == ["n1", "worker-0", "n2.site", "worker-2"]
    found = [replica_named(name, names) for name in ("n2", "worker-1", "worker-2", "n")]
    assert found == ["worker-1", "worker-1", "worker-2", None]
    assert slots_by_machine(hosts, {"worker-0": 2, "worker-1": 1, "worker-2": 1}) == {
        "launcher-0": [("worker-0", 0), ("worker-0", 1)],
        "worker-1": [("worker-1", 0), ("worker-2", 0)],
    }


def test_a_program_gets_the_mpirun_of_the_library_that_it_is_linked_with(tmp_path, monkeypatch):
    texts = {
        "open/mpirun": "#!/bin/sh\necho 'mpirun (Open MPI) 5.0.8'",
        "mpich/mpiexec": "#!/bin/sh\necho 'HYDRA build details:'",
        "work/train": "\x7fELF\0libmpi.so.12\0",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}/open:{tmp_path}/mpich")
    assert find_mpirun(["other"], "auto").path == f"{tmp_path}/open/mpirun"
    assert find_mpirun([f"{tmp_path}/work/train"], "auto").path == f"{tmp_path}/mpich/mpiexec"
    monkeypatch.setenv("PATH", f"{tmp_path}/open")
    with pytest.raises(MPIError, match="no mpirun or mpiexec of MPICH is on the PATH"):
        find_mpirun([f"{tmp_path}/work/train"], "auto")


@pytest.mark.parametrize(
    ("roles", "options", "words"),
    [
        ({"worker": {}}, {}, "roles.worker.command: is required"),
        ({"launcher": {}, "worker": {"command": "x"}}, {}, "roles.launcher.command: is required"),
        ({"launcher": {"command": "x", "processes": 2}, "worker": {}}, {}, "runs no ranks"),
        ({"worker": {"command": "x"}}, {"launcher_is_worker": True}, "needs the role launcher"),
    ],
)
def test_wrong_jobs_are_refused(oarlock, roles, options, words):
    job = {"framework": "mpi", "roles": roles, "options": {"mpi": options}}
    assert words in oarlock("validate", oarlock.write("job.json", json.dumps(job)), status=2).stderr


def test_without_an_mpi_the_verdict_says_so(oarlock):
    env = {"PATH": str(oarlock.folder), "OARLOCK_RSH_PYTHON": sys.executable}
    worker = {"command": ["train"], "replicas": 2}
    job = oarlock.client.run({"framework": "mpi", "roles": {"worker": worker}, "env": env})
    assert "no mpirun or mpiexec of Open MPI or MPICH is on the PATH" in job.reason


@pytest.mark.parametrize("source", [_files.program, _files.python_startup])
def test_shipped_code_is_for_python_3_6_and_defines_each_name_once(source):
    tree = ast.parse(source(), feature_version=(3, 6))
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import)]
    assert {alias.name for node in imports for alias in node.names} <= sys.stdlib_module_names
    named = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    targets = [node.targets[0] for node in tree.body if isinstance(node, ast.Assign)]
    named += [name.id for each in targets for name in ast.walk(each) if isinstance(name, ast.Name)]
    assert [name for name, count in Counter(named).items() if count > 1] == []


STAND_IN = """
Is_initialized, Is_finalized = lambda: True, lambda: False
class COMM_WORLD:
    Get_size = lambda: 2
class Finalize:
    def __del__(self, print=print):
        print("finalized")
finalize = Finalize()
"""


@pytest.mark.parametrize("python", ["current", pytest.param("3.6", marks=pytest.mark.old_python)])
def test_only_a_rank_that_fails_skips_mpi_finalize(tmp_path, python):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/MPI.py").write_text(STAND_IN)
    (tmp_path / "sitecustomize.py").write_text(_files.python_startup())
    env = {"PMI_SIZE": "2", "PYTHONPATH": str(tmp_path)}
    for ending, code in {
        "pass": 0,
        "sys.exit(0)": 0,
        "try: sys.exit(2)\nexcept SystemExit as error: assert error.code == 2": 0,
        "sys.exit(3)": 3,
        "raise SystemExit(4)": 4,
        "exit('why')": 1,
        "raise ValueError": 1,
    }.items():
        text = f"import sys\nfrom mpi4py import MPI\nprint('said')\n{ending}"
        command = [sys.executable if python == "current" else python36(), "-c", text]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (code, "said\n" if code else "said\nfinalized\n")
        assert ("why" in done.stderr) == ("why" in ending)
