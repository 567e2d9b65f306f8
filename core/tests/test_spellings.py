"""What people type: it works where it has one meaning, and otherwise the message gives ours."""

import json
import os
import tomllib

import pytest

from oarlock import InputError

ARGUMENTS = "import sys; print(sys.argv[1:])"
ROLE = '[roles.worker]\ncommand = "python train.py"\n'


def spec_of(oarlock, *args):
    """As it was stored. A suspended job never starts."""
    oarlock.write("j.toml", f"suspend = true\n{ROLE}")
    job = oarlock.submit(*args, "j.toml")
    return oarlock.client._connection.host.store.get(job).spec


@pytest.mark.parametrize("program", [["train.py"], ["python", "train.py"], ["./train.py"]])
def test_all_that_follows_a_script_or_program_is_its_own(oarlock, program):
    oarlock.write("train.py", ARGUMENTS)
    (oarlock.folder / "python").mkdir()
    own = ["--lr", "1", "-n", "--help", "--", "job.toml"]
    assert oarlock("run", "--name", "x", *program, *own).stdout == f"{own}\n"


@pytest.mark.parametrize(
    ("name", "text", "mode"),
    [
        ("go.sh", '#!/bin/sh\necho "got $1"', 0o755),
        ("go.sh", '#!/usr/bin/env bash\n[[ $1 ]] && echo "got $1"', 0o644),
        ("go.sh", 'echo "got $1"', 0o755),
        ("go", 'echo "got $1"', 0o755),
        ("go", '#!/bin/sh\n# note: this looks like YAML\necho "got $1"', 0o755),
    ],
)
def test_shell_scripts_run(oarlock, name, text, mode):
    oarlock.write(name, text).chmod(mode)
    assert oarlock("run", name, "--it").stdout == "got --it\n"


@pytest.mark.parametrize("name", ["job", "job.sh", "job.txt"])
def test_a_job_file_is_one_whatever_it_is_called(oarlock, name):
    text = '#!/usr/bin/env -S oarlock run\n[roles.worker]\ncommand = "echo from the file"'
    oarlock.write(name, text).chmod(0o755)
    assert oarlock("run", name, "--name", "x").stdout == "from the file\n"


@pytest.mark.parametrize(("name", "runner"), [("go.sh", "bash"), ("go.py", "python")])
def test_a_slurm_script_is_never_taken_for_a_plain_command(oarlock, name, runner):
    oarlock.configure('[plugins]\ndisabled = ["manifests"]')
    oarlock.write(name, "#!/bin/bash\n#SBATCH --nodes=4\ntrue\n").chmod(0o755)
    refusal = oarlock("run", name, status=2).stderr
    assert "is a Slurm script" in refusal
    assert f"-- {runner} {name}" in refusal


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["absent.py"], "absent.py: cannot be read"),
        (["absent"], "neither a job file nor a program"),
        (["--lr", "1", "true"], "a script's own flags go after it"),
        (["--replica", "2", "true"], "did you mean --replicas?"),
        (["--master_port=1", "true"], "Oarlock tells the replicas where to meet"),
        (["-d", "true"], "oarlock submit"),
        (["-t", "5", "true"], "--timeout"),
        (["--time", "90", "true"], "--timeout 90m"),
        (["--timeout", "1:30", "true"], "write one like 90s"),
        (["--memory", "4g", "true"], "4G (powers of 1000) or 4Gi"),
        (["--gpu", "0,1", "true"], "ask for 2, and choose them by submitting with CUDA_VISIBLE"),
        (["--gpus", '"device=3"', "true"], "CUDA_VISIBLE_DEVICES=3"),
        (["--gpu", "all", "true"], "there are none"),
        (["--gpu", "2-3", "true"], "CUDA_VISIBLE_DEVICES=2,3"),
        (["--gpus", "a100:2", "true"], "so write 2"),
        (["--ntasks", "4", "true"], "--processes"),
        (["A=1", "true"], "write -e A=1"),
        (["python train.py"], "leave out the quotes"),
        (["--nnodes", "x", "true"], "--nnodes"),
        (["-f", "command", "--processes", "2", "true"], "such as pytorch"),
        (["-e", f"BIG={'x' * 100_000}", "--name"], "--name needs a value"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_say_what_to_write(oarlock, args, said):
    oarlock.configure("[runtimes.local]\ncapacity = { gpu = 0 }")
    assert said in oarlock("run", *args, status=2).stderr
    assert oarlock.client.list() == []


def test_other_tools_flags_work(oarlock):
    oarlock.configure('[runtimes.local]\ncapacity = { gpu = 8, cpu = 8, memory = "64Gi" }')
    spec = spec_of(oarlock, "--nnodes", 2, "--nproc_per_node=2", "--gpus", 2, "--max_restarts", 1)
    role = spec.roles["worker"]
    assert (spec.framework, spec.max_restarts) == ("pytorch", 1)
    assert (role.replicas, role.processes, role.resources.gpu) == (2, 2, 2)
    flags = "-J x -N2 --gres=gpu:2 --mem 4G --cpus-per-task 3 --time 1:30:00"
    spec = spec_of(oarlock, *flags.split())
    assert (spec.name, spec.framework, spec.timeout) == ("x", "command", 5400)
    assert spec.roles["worker"].resources.quantities() == {"cpu": 3, "memory": "4Gi", "gpu": 2}
    assert spec_of(oarlock, "--nnodes", "1:4").roles["worker"].bounds == (1, 4)
    assert spec_of(oarlock, "--gpu", "all").roles["worker"].resources.gpu == 8
    role = spec_of(oarlock, "--standalone", "--nproc-per-node", "gpu").roles["worker"]
    assert (role.processes, role.resources.gpu) == (8, 8)


def test_processes_mean_pytorch_unless_a_framework_is_named(oarlock):
    oarlock.write("j.toml", f"suspend = true\n{ROLE}")
    result = oarlock("submit", "--processes", 2, "j.toml", "--json")
    assert json.loads(result.stdout)["framework"] == "pytorch"
    assert "running it as a pytorch job" in result.stderr
    assert spec_of(oarlock, "--processes", 1, "--nnodes", 1, "-f", "Command").framework == "command"
    assert spec_of(oarlock, "-n", 2).framework == "command"
    oarlock.write("named.toml", f'suspend = true\nframework = "command"\n{ROLE}')
    assert oarlock.json("submit", "--nnodes", 2, "named.toml")["framework"] == "command"


@pytest.mark.parametrize(
    ("args", "noted"),
    [
        ("-n 2 train.py", True),
        ("-n 2 python3 -u train.py", True),
        ("-n 1 train.py", False),
        ("-n 2 -f command train.py", False),
        ("-n 2 --processes 2 train.py", False),
        ("--nnodes 2 train.py", False),
        ("-n 2 hostname", False),
    ],
)
def test_replicas_of_a_script_that_nothing_joins_are_pointed_out(oarlock, args, noted):
    oarlock.write("train.py", "")
    assert ("separate copies" in oarlock("run", "--dry-run", *args.split()).stderr) == noted


@pytest.mark.parametrize(
    ("keys", "command", "missing"),
    [
        ({}, "python -u trian.py --lr 1", "trian.py"),
        ({}, ["python3", "./src/train.py"], "./src/train.py"),
        ({}, "python train.py", None),
        ({}, "cd src && python other.py", None),
        ({}, "python -m other.py", None),
        ({}, "python $NAME.py", None),
        ({"image": "trainer"}, "python other.py", None),
        ({"snapshot": True, "snapshot_files": {"other.py": "train.py"}}, "python other.py", None),
    ],
)
def test_validate_names_a_script_that_is_missing(oarlock, keys, command, missing):
    oarlock.write("train.py", "")
    oarlock.write("job.json", json.dumps({**keys, **role(command=command)}))
    said = oarlock("validate", "job.json").stderr
    expected = f"roles.w.command: there is no {missing} in {oarlock.folder}"
    assert expected in said if missing else "there is no" not in said


def test_a_bare_variable_is_the_shells(oarlock):
    args = ["run", "--dry-run", "--json", "-e", "HF_TOKEN", "-e", "UNSET_ONE", "true"]
    result = oarlock(*args, env={"HF_TOKEN": "a=$SECRET c"})
    assert "SECRET" not in result.stderr
    assert json.loads(result.stdout)[0]["env"]["HF_TOKEN"] == "a=$SECRET c"
    assert "UNSET_ONE: this shell has no such variable" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["python", "a.py"],
        "python a.py",
        "cd . && python a.py\n",
        ["bash", "-c", "python a.py"],
        ["env", "A=1", "bash", "-euo", "pipefail", "-c", "python a.py"],
        ["sh", "-c", 'python a.py "$@"', "sh"],
    ],
)
def test_arguments_are_appended_as_data(oarlock, command):
    oarlock.write("a.py", ARGUMENTS)
    path = oarlock.write("j.json", json.dumps({"roles": {"w": {"command": command}}}))
    added = ["--lr", "0.1", "it's $HOME; x"]
    assert oarlock("run", path, "--", *added).stdout == f"{added}\n"


@pytest.mark.parametrize(
    "roles",
    [
        {"a": {"command": "x"}, "b": {"command": "x"}},
        {"w": {"command": "python a.py | tee log"}},
        {"w": {"command": "python a.py # the usual"}},
        {"w": {"command": "python a.py &"}},
        {"w": {"command": "python a.py; echo finished"}},
        {"w": {"command": "bash -c 'python a.py'"}},
        {"w": {"command": ["sh", "-c", "python a.py", "sh"]}},
        {"w": {"command": "for n in 1 2; do python a.py; done"}},
    ],
)
def test_arguments_that_could_go_astray_are_refused(sim, roles):
    with pytest.raises(InputError, match="arguments after --"):
        sim.client.submit({"roles": roles}, arguments=["--lr", "1"])


def test_among_several_programs_the_one_that_gets_the_arguments_is_named(sim):
    sim.client.submit(role(command="python prep.py && python t.py"), arguments=["--lr", "1"])
    assert sim.warnings[0].endswith("go to the last: python t.py")


def test_expand_fills_in_the_output_folder_with_no_shell(oarlock):
    assert "--expand" in oarlock("run", "echo", "$OARLOCK_OUTPUT_DIR").stderr
    result = oarlock("run", "--expand", "echo", "$(OARLOCK_OUTPUT_DIR)")
    assert result.stdout.strip() == oarlock.client.list(limit=1)[0].output_dir
    assert "warning" not in result.stderr


def role(**keys):
    return {"roles": {"w": {"command": "x", **keys}}}


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (role(resources={"memory": "512m"}), "0.512 bytes; you may have meant 512Mi"),
        (role(resources={"memory": 4000}), "4000 bytes; you may have meant 4000Mi"),
        (role(resources={"memory": 16}), "16Gi or 16Mi"),
        (role(env={"PATH": "$PATH:/x"}), "env.PATH: $PATH is passed as it is written"),
        (role(env={"OUT": "${OARLOCK_OUTPUT_DIR}/x"}), "'$(OARLOCK_OUTPUT_DIR)', and add --expand"),
        (role(env={"DATA": "~/data"}), "give the full path"),
        (role(command=["python train.py"]), "is taken as one program's name"),
        (role(command=["python", "t.py", "&&", "ls"]), "&& is only an argument"),
        (role(command=["python", "t.py", "--rank=$RANK"]), "$RANK arrives as it is written"),
        (role(command=["x", "$(OARLOCK_INDEX)"]), "--expand"),
        (role(command=["python", "t.py", "-c", "c.yaml", "$OARLOCK_OUTPUT_DIR"]), "--expand"),
        (role(resources={"memory": 1.5}), "1.5Gi or 1500Mi"),
    ],
)
def test_what_cannot_be_meant_is_warned_of(simulate, job, said):
    sim = simulate('capacity = { memory = "1Gi" }')
    sim.client.submit(job)
    [warning] = sim.warnings
    assert said in warning


@pytest.mark.parametrize(
    "job",
    [
        role(resources={"memory": "512Mi", "cpu": "500m"}),
        role(env={"PRICE": "5$", "PASSWORD": "pa$$WORD", "PATTERN": "^a$"}),
        role(command="python t.py --out $OARLOCK_OUTPUT_DIR | tee log"),
        role(command=["sh", "-c", "echo $RANK && true"]),
        role(command=["python", "t.py", "out=${paths.root}"]),
        {"expand": True, **role(command=["x", "$(OARLOCK_INDEX)"])},
    ],
)
def test_sound_jobs_get_no_warning(simulate, job):
    sim = simulate('capacity = { cpu = 1, memory = "1Gi" }')
    sim.client.submit(job)
    assert sim.warnings == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"{ROLE}max_restarts = 3", "roles.worker.max_restarts: .* above the first table"),
        (f"{ROLE}[roles.worker.resources]\ntimeout = 3", "timeout: .* above the first table"),
        (f"{ROLE}[roles.worker.resources]\nreplicas = 3", "replicas: is a key of the role"),
        (f"{ROLE}gpu = 1", r"resources = \{ gpu"),
        (f"replicas = 2\n{ROLE}", "replicas: is a key of a role"),
    ],
)
def test_a_key_in_the_wrong_table_is_sent_to_the_right_one(sim, tmp_path, text, said):
    (path := tmp_path / "j.toml").write_text(text)
    with pytest.raises(InputError, match=said):
        sim.client.validate(path)


def test_a_key_that_fell_into_env_or_a_queue_is_noticed(sim, tmp_path):
    (tmp_path / "train.py").touch()
    job = f'working_dir = "{tmp_path}"\n{ROLE}[env]\nname = 1\nmax_restarts = 3'
    (path := tmp_path / "j.toml").write_text(job)
    sim.client.validate(path)
    [warning] = sim.warnings
    assert "env.max_restarts: is only an entry of env" in warning
    with pytest.raises(InputError, match=r"queues\.q\.ttl: .* above the first table"):
        sim.configure('[queues.q]\nttl = "30d"')


def test_yaml_tables_that_are_commented_out_are_empty(sim, tmp_path):
    inner = "    command: x\n    resources:\n    ports:\n    env:\n      # A: 1\n"
    text = f"framework: PyTorch\nenv:\nlabels:\noptions:\n  pytorch:\nroles:\n  worker:\n{inner}"
    (path := tmp_path / "j.yaml").write_text(text)
    [spec] = sim.client.validate(path)
    assert (spec.framework, spec.env, spec.roles["worker"].env) == ("pytorch", {}, {})


@pytest.mark.parametrize("mode", [0o755, 0o644])
def test_crlf_scripts_are_named_at_submission(oarlock, mode):
    (path := oarlock.folder / "go.sh").write_bytes(b"#!/bin/sh\r\necho hi\r\n")
    path.chmod(mode)
    assert "CRLF" in oarlock("submit", "go.sh", status=2).stderr
    assert "CRLF" in oarlock("submit", "--dry-run", "sh", "go.sh").stderr
    assert oarlock.client.list() == []


@pytest.mark.parametrize(
    ("job", "field"),
    [
        (role(env={"BIG": "x" * 200_000}), r"env\.BIG: is 195 KiB"),
        (role(command=["x", "é" * 70_000]), "command: is 136 KiB"),
        (role(env={f"V{n}": "x" * 100_000 for n in range(30)}), "2 MiB in all"),
    ],
)
def test_what_no_program_can_receive_is_refused(sim, job, field):
    with pytest.raises(InputError, match=field):
        sim.client.submit(job)


def test_files_are_printed_as_utf_8_in_any_locale(oarlock):
    container = {"name": "pytorch", "image": "i", "command": ["echo", "café \U0001f680"]}
    worker = {"template": {"spec": {"containers": [container]}}}
    manifest = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "x"}}
    manifest["spec"] = {"pytorchReplicaSpecs": {"Worker": worker}}
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    path = oarlock.write("job.json", json.dumps(manifest))
    printed = oarlock("convert", path, env=ascii_only).stdout
    assert tomllib.loads(printed)["roles"]["worker"]["command"] == container["command"]


def test_other_tools_commands_work_or_name_ours(oarlock):
    first, second = (oarlock.submit("sleep", 600) for _ in range(2))
    assert first in oarlock("ps").stdout
    oarlock("cancel", first)
    oarlock("kill", second)
    oarlock("rm", first)
    assert [(job["id"], job["status"]) for job in oarlock.json("ls")] == [(second, "terminated")]
    assert "--force" in oarlock("kill", "-9", second, status=2).stderr
    assert "oarlock submit" in oarlock("apply", "-f", os.devnull, status=2).stderr
