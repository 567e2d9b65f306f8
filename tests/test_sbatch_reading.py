"""What a batch script means as a job. tests/slurm/test_directives.py asks the real sbatch."""

import json
import os
import random
import re
import tomllib
from pathlib import Path

import pytest

from oarlock import InputError, JobSpec, Source
from oarlock_manifests import SbatchReader
from oarlock_manifests._convert import as_toml
from oarlock_manifests._sbatch import _flags
from oarlock_sbatch._options import BatchOptions
from oarlock_slurm._options import JobOptions

PUBLIC = Path(__file__).parents[2] / "shared/data/more-manifests"
RUNTIMES = """
[runtimes.local]
capacity = { cpu = 64, memory = "64Gi" }
[runtimes.prod]
type = "kubernetes"
gang_scheduler = "none"
[runtimes.hpc]
type = "slurm"
"""


def script(directives, body="true"):
    """A `|` starts another line."""
    lines = "".join(f"#SBATCH {line.strip()}\n" for line in directives.split("|"))
    return f"#!/bin/bash\n{lines}{body}\n"


def read(text, name="job.sh"):
    """The job and its warnings. Every plugin that it names must accept it."""
    warnings = []
    [job] = SbatchReader().read(Source(name, text, Path(name)), warnings.append)
    assert tomllib.loads(as_toml(job)) == job
    spec = JobSpec.model_validate(job)
    assert BatchOptions.model_validate(spec.options["sbatch"]).script == text
    JobOptions.model_validate(spec.options.get("slurm", {}))
    return spec, warnings


def size(spec):
    role = spec.roles["worker"]
    memory = role.resources.get("memory", 0) / 2**30
    return role.replicas, role.processes, role.resources.cpu or 0, memory, role.resources.gpu


@pytest.mark.parametrize(
    ("name", "expected", "seconds", "points"),
    [
        ("accelerate-multinode", (4, 1, 160, 0, 4), 7140, 0),
        ("cosmopedia-array", (1, 1, 12, 240, 1), 604800, 128),
        ("mlperf-cosmoflow", (1, 8, 80, 0, 8), 14400, 0),
        ("nebius-checkpoint-fsdp", (2, 8, 112, 0, 8), 1800, 0),
        ("nebius-torchft", (1, 1, 128, 0, 8), None, 0),
        ("nebius-torchtitan-flux", (2, 1, 128, 0, 8), None, 0),
    ],
)
def test_the_public_scripts_convert(name, expected, seconds, points):
    if not PUBLIC.is_dir():
        pytest.skip("the public scripts are other people's files, and not beside this checkout")
    spec, _ = read(Source.read(PUBLIC / f"sbatch-{name}.sh").text)
    indexes = spec.sweep["grid"]["index"] if spec.sweep else []
    assert (size(spec), spec.timeout, indexes) == (expected, seconds, [*range(points)])


@pytest.mark.parametrize(
    ("directives", "expected"),
    [  # nodes; and of each, tasks, CPUs, GiB and GPUs
        ("-J x", (1, 1, 0, 0, 0)),
        ("-N4 | --nodes 2 # -N 3", (2, 1, 0, 0, 0)),
        ("-N 2 -n 8 -c 3 --mem-per-cpu=512", (2, 4, 12, 6, 0)),
        ("-N2 -n3 --gpus-per-task=2 --mem-per-gpu=1g", (2, 2, 0, 4, 4)),
        ("-n 16 --tasks-per-node=4 --mem=1TB", (4, 4, 0, 1024, 0)),
        ("-N2 -n2 --ntasks-per-node=8", (2, 1, 0, 0, 0)),
        ("-n 4 --mem-per-c 2G", (1, 4, 0, 8, 0)),
        ("-n 4096", (4, 1024, 0, 0, 0)),
        ("--gpus-per-node=a100:8 -G a100:16 --cpus-per-gpu=2", (2, 1, 16, 0, 8)),
        ("-N2 -G8", (2, 1, 0, 0, 4)),
        ("-N2 --gres=gpu:4 --ntasks-per-gpu=2", (2, 8, 0, 0, 4)),
        ("-n8 --ntasks-per-gpu=4", (1, 8, 0, 0, 2)),
        ("--gres=nvme:100,gpu:v100:2,gpu:k80", (1, 1, 0, 0, 3)),
        ("--sockets-per-node=2 --gpus-per-socket=2", (1, 1, 0, 0, 4)),
        ("-n2 --tres-per-task=cpu=3,gres/gpu=2", (1, 2, 6, 0, 4)),
        ("-N2 --sockets-per-node=2 --cores-per-socket=4", (2, 8, 0, 0, 0)),
        ("-w a,b[1-3,7],a --mincpus=6", (5, 1, 6, 0, 0)),
        ("-N 2-8 -n 8 --ntasks-per-node=2", (4, 2, 0, 0, 0)),
    ],
)
def test_sizes_are_those_of_a_node(directives, expected):
    assert size(read(script(directives))[0]) == expected


def test_each_directive_finds_its_place():
    spec, warnings = read(
        script(
            "-J 'my run' -t 1-2:30 --hold --no-requeue --signal=B:SIGUSR1@90 -N2 -n3 -c2"
            "| -p a,b -A lab -q high -C 'x&y' --exclusive --gres=gpu:a100:2,nvme:9 --mem=0"
            "| -D sub -o %x-%j.out -e %j.err --open-mode=append --export=HOME,SEED=1,T={index}"
            "| -a 1-9:4,2%2 -d afterok:12:13,afterok:prepare,afterany:other --mail-type END -vk"
            "| --container-image=nvcr.io\\#nvidia/pytorch:1 --nice"
        )
    )
    assert (spec.name, spec.framework, spec.timeout) == ("my run", "sbatch", 95400)
    assert (spec.suspend, spec.max_disruptions, spec.working_dir) == (True, 0, os.getcwd())
    assert (spec.warn_signal, spec.warn_before) == ("USR1", 90)
    assert (spec.after, spec.after_any) == (("prepare",), ("other",))
    assert spec.image == "nvcr.io/nvidia/pytorch:1"
    assert spec.sweep == {"grid": {"index_": [1, 2, 5, 9]}, "max_parallel": 2}
    array = {"ID": "{index_}", "COUNT": "4", "MIN": "1", "MAX": "9", "STEP": "4"}
    array = {f"SLURM_ARRAY_TASK_{key}": value for key, value in array.items()}
    assert spec.env == {"SEED": "1", "T": "{index}", **array}
    assert spec.options["slurm"] == {
        "partition": "a,b",
        "account": "lab",
        "qos": "high",
        "constraint": "x&y",
        "exclusive": True,
        "gpu_type": "a100",
        "sbatch": [
            *("--gres=gpu:a100:2,nvme:9", "--mem=0", "--dependency=afterok:12:13"),
            *("--mail-type=END", "--nice"),
        ],
    }
    assert spec.options["sbatch"] | {"script": ""} == {
        "asked": ["ntasks", "cpus-per-task", "gres"],
        "ntasks": 3,
        "written_size": {"replicas": 2, "processes": 2, "gpu": 2},
        "job_name": "my run",
        "signal_script": True,
        "chdir": "sub",
        "output": "%x-%j.out",
        "error": "%j.err",
        "export": ["HOME"],
        "arguments": [],
        "script": "",
    }
    assert [warning.split(": ")[1] for warning in warnings] == [
        "--export",
        "--verbose",
        "--no-kill",
    ]
    assert read(script("-a 1-100000"))[0].sweep == {"grid": {"index": "1..100000"}}
    assert read(script("-a 1-3 -d singleton"))[0].sweep["max_parallel"] == 1
    assert read(script("--export=NONE"))[0].options["sbatch"]["export"] == []
    assert read(script("--signal=15@300"))[0].grace_period == 300


def test_no_option_is_dropped_in_silence():
    """Each changes the job, is named in a warning, or is refused."""
    plain = read(script(""))[0].model_dump()
    del plain["options"]["sbatch"]["script"]
    refusals = {}
    for name, takes in _flags.ALL.items():
        try:
            spec, warnings = read(script(f"--{name}{'=2' * (takes == '=')}"))
        except InputError as error:
            refusals[name] = str(error)
            continue
        del spec.options["sbatch"]["script"]
        unchanged = spec.model_dump() == plain and not warnings
        assert unchanged == (name in ("requeue", "ignore-pbs")), name
    assert all(f"--{_flags.ALIASES.get(name, name)}" in said for name, said in refusals.items())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (script("-t5", "cd x\n#SBATCH -N2"), "line 4 ('#SBATCH -N2'): ignored"),
        (script("-t5", "  #SBATCH -N2"), "in the first column"),
        (script("-t5", "# SBATCH -N2"), "in the first column"),
        (script("-t5", "#SBACTH -N2"), "#SBACTH"),
        ("#!/bin/sh\n\t#SBATCH -N2\n", "in the first column"),
        (script("-t5", "#PBS -N name"), "'#PBS -N name': left out"),
        (script("-A <project>"), "fill in the template"),
        (script("-o $HOME/log"), "replaces no variables"),
        (script("-N 1-4"), "is a range"),
        (script("-N4 -n1"), "1 tasks cannot fill 4 nodes"),
        (script("--signal=INT@9"), "INT cannot warn"),
        (script("-t1 --signal=USR1@120"), "would come at the start"),
        (script("-o log --open-mode=append"), "replaces its output files"),
        (script("-d singleton"), "does not wait"),
    ],
    ids=lambda value: value[-24:],
)
def test_what_is_not_as_it_looks_gets_a_warning(text, said):
    spec, [warning] = read(text)
    assert said in warning
    assert spec.roles["worker"].replicas == 1


def test_comments_get_no_warning():
    notes = "##SBATCH -N2\n### SBATCH -N2\n# sbatch -N 2 job.sh\n#SBATCH --ignore-pbs\n#PBS -l x"
    assert read(script("-t5", notes))[1] == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (script("-t5 | --nodse=2"), "line 3: '--nodse' is not an option of sbatch; did you mean"),
        (script("--node=2"), "could be any of --nodefile, --nodelist, --nodes"),
        (script("--nodes=$N"), "line 2: --nodes: '$N' is not valid; sbatch replaces no variables"),
        (script("--gres=gpu:{{n}}"), "fill in the template"),
        (script("-t HH:MM:SS | -t 5"), "as in 1:30:00"),
        (script("--time = 5"), "space beside its ="),
        (script("\u2013-time=5"), "typographic"),
        (script("-J my run"), "quote a value with spaces"),
        (script("-J 'run"), "never closed"),
        (script("-J | --nodes=2"), "--job-name: needs a value"),
        (script("--mem=1.5G"), "as in 1500M"),
        (script("--mem=1G | --mem-per-cpu=1G"), "line 3: --mem-per-cpu: cannot be given with"),
        (script("-N1 -n4 --ntasks-per-node=2"), "4 tasks need 2 nodes"),
        (script("-N1 | hetjob | -N2"), "heterogeneous"),
        (script("-i data.txt"), "--input: cannot be given"),
        (script("-d afterok:$ID"), "pass --after"),
        (script("-N 3000"), "the limit is 2,048"),
        (script("-a " + "0-3999999," * 9000), "the limit is 100,000"),
        (script("-N " + "9" * 9000), "is not valid"),
        (script("-t5", "#" * 200_000), "128 KiB"),
        (script("-t5", "\0"), "line 3: has a NUL"),
        (script("-t5", "#PBS -l nodes=4"), "--ignore-pbs"),
        ("\n" + script("-t5"), "very first line"),
        ("#!/bin/sh\nsbatch <<END\n" + script("-t5") + "END\n", "-- bash job.sh"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_refusals_name_the_cause(text, said):
    with pytest.raises(InputError) as refusal:
        read(text)
    assert said in str(refusal.value)


def test_any_directives_give_a_job_or_a_refusal():
    rng, refusals = random.Random(18), {}
    often = [name for name in _flags.ALL if any(p in name for p in ("task", "gpu", "node", "mem"))]
    pieces = [*"0112248,:-%@[]?= '\\", "gpu", "G", "USR1", "afterok", "\u0663", "-x", "99999999999"]
    for _ in range(3000):
        names = [rng.choice(rng.choice([often, [*_flags.ALL]])) for _ in range(rng.randint(1, 3))]
        values = ("".join(rng.choices(pieces, k=rng.choice([1, 1, 1, 2, 4]))) for _ in names)
        text = script("|".join(f"--{n}={value}" for n, value in zip(names, values, strict=True)))
        try:
            read(text)
        except InputError as error:
            refusals[text] = error.field
    assert [text for text, where in refusals.items() if not where.startswith("line ")] == []
    assert 300 < len(refusals) < 2700


def test_a_script_is_read_whatever_it_is_called_and_however_it_was_saved(oarlock):
    text = script("-N2 -t5", "echo \xe9")
    files = {
        "job": text.encode(),
        "job.py": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "job.toml": text.encode("utf-16"),
        "job.yaml": text.encode(),
    }
    for name, data in files.items():
        (oarlock.folder / name).write_bytes(data)
        (oarlock.folder / name).chmod(0o755)
    for spec in oarlock.json("validate", *files):
        assert (spec["name"], spec["timeout"]) == ("job", "5m")
        assert spec["options"]["sbatch"]["script"] == text
    assert len(oarlock.json("submit", "--dry-run", *files)) == 2 * len(files)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (script("-N2", "touch ran # \xe9").encode("latin-1"), "not valid UTF-8"),
        (script("-N2", "touch ran\n" + "#" * 2**20).encode(), "1 MiB"),
        (b"#!/bin/sh\n#SBATCH--nodes=x\ntouch ran\n", "--nodes"),
    ],
    ids=["latin-1", "large", "no space"],
)
def test_a_script_that_cannot_be_read_is_not_run_as_a_command(oarlock, data, said):
    (oarlock.folder / "bin").mkdir()
    (path := oarlock.folder / "bin/go").write_bytes(data)
    path.chmod(0o755)
    assert said in oarlock("run", "bin/go", status=2).stderr
    on_path = {"PATH": f"{path.parent}:{os.environ['PATH']}"}
    assert said in oarlock("run", "go", status=2, env=on_path).stderr


def test_a_script_gets_its_arguments_and_starts_where_it_was_submitted(oarlock):
    (oarlock.folder / "jobs").mkdir()
    oarlock.write("jobs/go.sh", script("-N3", 'printf "<%s>" "$SLURM_NNODES" "$(ls -d j*)" "$@"'))
    oarlock.write("config.yaml", "lr: 1")
    done = oarlock("run", "jobs/go.sh", "-n", 1, "--name=x", "config.yaml", "-n", "a $b", "--")
    assert done.stdout.strip() == "<1><jobs><config.yaml><-n><a $b><-->"
    assert "-n, --name: taken as Oarlock's" in done.stderr
    done = oarlock("run", "-n", 1, "jobs/go.sh", "--", "--name", "y")
    assert (done.stdout.strip(), "warning" in done.stderr) == ("<1><jobs><--name><y>", False)
    again = oarlock("rerun", "go", "--", "z").stdout.strip()
    assert oarlock.client.wait(again, timeout=200).status == "succeeded"
    assert "<--name><y><z>" in oarlock("logs", again).stdout


def test_a_converted_script_means_the_same(oarlock):
    odd = "'{index}' '$(OARLOCK_JOB_ID)' '$$' '\"\"\"' \"'''\" '\\t'"
    body = f'jobs=1\nprintf "%s " "$SLURM_ARRAY_TASK_ID" {odd} "$1"'
    oarlock.write("go.sh", script("-a 3,7%1 -t 9 -p gpu", body))
    oarlock.write("go.toml", oarlock("convert", "go.sh").stdout)
    oarlock.write("go.json", json.dumps(oarlock.json("convert", "go.sh")))
    oarlock.write("converted", (oarlock.folder / "go.toml").read_text())
    first, *others = oarlock.json("validate", "go.sh", "go.toml", "go.json", "converted")
    assert others == [first] * 3
    oarlock("run", "go.toml", "--", "x")
    printed = "7 {index} $(OARLOCK_JOB_ID) $$ \"\"\" ''' \\t x"
    assert oarlock("logs", "go-1").stdout.strip() == printed


def test_other_runtimes_name_what_only_slurm_honours(oarlock):
    oarlock.configure(RUNTIMES)
    oarlock.write("go.sh", script("-p gpu --exclusive --begin=noon -d afterok:12"))
    named = "runtime: partition=gpu, exclusive, --begin=noon, --dependency=afterok:12"
    for runtime in ("local", "prod"):
        done = oarlock("run", "go.sh", "--dry-run", "--image=python", "--runtime", runtime)
        assert named in done.stderr
    done = oarlock("run", "go.sh", "--dry-run", "--runtime", "hpc")
    assert done.stderr == ""
    assert all(f"#SBATCH {flag}\n" in done.stdout for flag in ("--partition=gpu", "--begin=noon"))


@pytest.mark.parametrize(
    ("directives", "flags", "asked"),
    [
        ("-N2-4 -t0 --mem=0", "", "--mem=0 --nodes=2-4 --time=0"),
        ("-N2-4 -t0 --mem=0", "-n 1 --memory 1Gi --timeout 5m", "--mem=1024M --nodes=1 --time=5"),
        ("--gres=gpu:2,nvme:9", "--gpu 1", "--gpus-per-node=1 --gres=nvme:9 --nodes=1"),
        ("--gres=gpu:2,nvme:9", "--gpu 0", "--gres=nvme:9 --nodes=1"),
        ("-N4 --gpus=6", "-n 1 --gpu 1", "--gpus=1 --nodes=1"),
        ("-N2 -n5", "-n 1", "--nodes=1 --ntasks=3"),
        ("-n8", "-n 2 --processes 4", "--nodes=2 --ntasks=8"),
    ],
)
def test_flags_outrank_the_directives_that_only_slurm_follows(oarlock, directives, flags, asked):
    oarlock.configure(RUNTIMES)
    oarlock.write("go.sh", script(directives))
    printed = oarlock("run", "--dry-run", "--runtime", "hpc", *flags.split(), "go.sh").stdout
    sizes = re.findall(r"(?m)^#SBATCH (--(?:gpus|gres|mem|nodes|ntasks|time)\S*)", printed)
    assert sorted(sizes) == asked.split()


def test_a_stray_file_among_scripts_does_not_turn_the_rest_into_arguments(oarlock):
    for name, text in {"a.sh": script("-N1"), "b.sh": "true", "c.sh": script("-N1")}.items():
        oarlock.write(name, text)
    assert "b.sh is no job file" in oarlock("submit", "a.sh", "b.sh", "c.sh", status=2).stderr
    assert not oarlock.client.list()
