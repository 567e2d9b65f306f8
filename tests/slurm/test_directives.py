"""Oarlock reads directives as the real sbatch does. Jobs are held, so no script is ever run."""

import os
import random
import re
import subprocess

from oarlock import Client, InputError, JobSpec, Source
from oarlock_manifests import SbatchReader
from slurm_lab import run

SEED = int(os.environ.get("OARLOCK_TEST_SEED", "18"))
SHORT = {"nodes": "N", "ntasks": "n", "cpus-per-task": "c", "gpus": "G", "time": "t", "array": "a"}
# For each option, values that fit the cluster, and others that are odd or wrong.
COUNTS = (["1", "2", "3"], ["02", "+2", "0", "-1", "2.0", "two", "2x", "$N", "{{n}}", "1,"])
GPUS = (["1", "2", "4", "lab:2"], ["lab", "0", "lab:", "lab:x", "2:lab", "1.5", "01"])
SIZES = (["100", "1G", "3g", "1500M", "3GB", "1025k"], ["0", "1.5G", "1Gi", "G", "-1", "1 G", "1B"])
VALUES = {
    "nodes": (["1", "2", "3", "2-2"], ["1-3", "2-3", "3-2", "02", "+2", "x", "2.0", "1-", "<n>"]),
    "ntasks": (["1", "2", "3", "4", "6"], COUNTS[1]),
    "ntasks-per-node": (["1", "2", "4"], COUNTS[1]),
    "cpus-per-task": (["1", "2"], COUNTS[1]),
    "cpus-per-gpu": (["2", "4"], COUNTS[1]),
    "gpus": GPUS,
    "gpus-per-node": GPUS,
    "gpus-per-task": (["1", "2", "lab:1"], GPUS[1]),
    "gres": (
        ["gpu", "gpu:1", "gpu:2", "gpu:lab:4", "gpu:lab"],
        ["none", "gpu:0", "gpu:", "gpu::2", "gpu:lab:", "GPU:1", "gpu:1,", "gpu:1,gpu:2"],
    ),
    "mem": SIZES,
    "mem-per-cpu": SIZES,
    "mem-per-gpu": SIZES,
    "time": (
        ["5", "90", "1:30", "0:01", "1:00:00", "48:00:00", "1-0", "2-12", "1-2:30", "1-02:03:04"],
        [
            *("0", "00:00:00", "-1", "infinite", "UNLIMITED", "100:100", "0-0:0:61", "1-", "1h"),
            *("1:", ":30", "1:2:3:4", "1-2-3", "1:2-3", "1.5", "1-:30", "HH:MM:SS", "1 0"),
        ],
    ),
    "array": (
        ["3", "0-3", "1-7:2", "1,3,5", "0-9%2", "0-2,7-8", "1-9:4%1"],
        [
            *("[1-3]", "3,1,3", "01-03", "0-3%0", "1-3,", "1-3%", "0-4%2,8", "5-5", "3-1"),
            *("1-", "1-5:0", "1:2", "a", "1..3", "1-3;5", "1-$N", "-1"),
        ],
    ),
}
GROUPS = [
    ("nodes",),
    ("ntasks",),
    ("ntasks-per-node",),
    ("cpus-per-task", "cpus-per-task", "cpus-per-gpu"),
    ("gres", "gres", "gpus", "gpus-per-node", "gpus-per-task"),
    ("mem", "mem", "mem-per-cpu", "mem-per-gpu"),
    ("time",),
    ("array",),
]
ABBREVIATED = {
    "nodes": ["node"],  # or --nodelist
    "ntasks": ["ntask"],
    "ntasks-per-node": ["tasks-per-node", "ntasks-per-n", "tasks"],
    "cpus-per-task": ["cpus-per-t", "cpus"],
    "gpus-per-node": ["gpus-per-n"],
    "mem-per-cpu": ["mem-per-c", "mem-per"],
    "array": ["arr", "ar"],
    "time": ["tim"],
}
OTHER_LINES = [
    *("", "  ", "# a note", "  # another", "##SBATCH -N 3", "# SBATCH -N 3", " #SBATCH -N 3"),
    *("#sbatch -t 7", "#SBATCH", "#SBATCH # -t 7", "#SBATCH '' -t 7", "set -e", ": # a command"),
    *("#SBATCH -J 'two words'", "#SBATCH -J a\\#b", "#SBATCH -J a#b", '#SBATCH -J "it\'s"'),
    *("#SBATCH -J 'open", "#SBATCH stray", "#SBATCH --nodse=2", "#SBATCH -st 7", "#SLURM -t 7"),
    *("#SBATCH-t7", "#SBATCH --hold=yes", "#SBATCH --time = 7", "#SBATCH \u2013-time=7"),
]


def spelt(rng, name):
    usual, odd = VALUES[name]
    value = rng.choice(odd if rng.random() < 0.1 else usual)
    quote = rng.choice(["", "", "", '"', "'"]) if " " not in value else '"'
    long = rng.choice(ABBREVIATED.get(name, [name])) if rng.random() < 0.1 else name
    starts = [f"--{long}=", f"--{long} ", f"--{long}\t"]
    starts += [f"-{SHORT[name]}", f"-{SHORT[name]} "] if name in SHORT else []
    return f"{rng.choice(starts)}{quote}{value}{quote}"


def random_script(rng):
    groups = rng.sample(GROUPS, rng.randint(1, 5))
    groups += rng.choices(groups, k=rng.random() < 0.3)
    options, lines = [spelt(rng, rng.choice(group)) for group in groups], []
    while options:
        some = [options.pop() for _ in range(min(len(options), rng.choice([1, 1, 2])))]
        lines.append(f"#SBATCH {' '.join(some)}{rng.choice(['', '', ' ', '  # -N 3', '#x'])}")
    if rng.random() < 0.3:
        lines.insert(rng.randint(0, len(lines)), rng.choice(OTHER_LINES))
    return lines


def scripts():
    rng = random.Random(SEED)
    bases = {"cpus-per-gpu": "-G1", "mem-per-gpu": "-G1", "gpus-per-task": "-n1"}
    each_value = [
        [f"#SBATCH {bases.get(name, '')} --{name}='{value}'"]
        for name, (usual, odd) in VALUES.items()
        for value in usual + odd
    ]
    each_line = [["#SBATCH -N 2", line, "#SBATCH -n 4"] for line in OTHER_LINES]
    for lines in [*each_value, *each_line, *(random_script(rng) for _ in range(400))]:
        yield "\n".join(["#!/bin/sh", *lines, "exit 1", ""])


def as_oarlock_reads(script):
    try:
        [job] = SbatchReader().read(Source("job", script), lambda _: None)
    except InputError:
        return None
    spec = JobSpec.model_validate(job)
    role, table, sweep = spec.roles["worker"], spec.options["sbatch"], spec.sweep or {}
    return {
        "name": spec.name,
        "nodes": role.replicas,
        "tasks": table.get("ntasks", role.replicas * role.processes),
        "cpu": role.resources.cpu or role.processes,
        "memory": role.resources.get("memory", 0) / 2**20,
        "gpu": role.resources.gpu,
        "seconds": spec.timeout,
        "indexes": sweep.get("grid", {}).get("index"),
        "at once": sweep.get("max_parallel"),
    }


def as_slurm_holds(fields):
    """The same, from scontrol's fields. Where Slurm is to choose the nodes, it is the fewest."""

    def last_number(key):
        text = fields.get(key, "0").strip(",")
        return int(end) if (end := text.rpartition(":")[2]).isdigit() else int("gpu" in text)

    def mebibytes(text):
        return float(text.rstrip("MG")) * (1024 if text.endswith("G") else 1)

    tasks, at_most = int(fields["NumTasks"]), int(fields["NtasksPerN:B:S:C"].split(":")[0])
    fewest, _, most = fields["NumNodes"].partition("-")
    needed = -(-tasks // at_most) if at_most else 1
    nodes = max(needed, int(fewest) if most else 1)
    each = -(-tasks // nodes)
    gpu = max(
        last_number("TresPerNode"),
        last_number("TresPerTask") * each,
        -(-last_number("TresPerJob") // nodes),
    )
    cpu = max(last_number("CpusPerTres") * gpu, int(fields["CPUs/Task"]) * each)
    per_cpu = fields.get("MinMemoryCPU", "0").replace("2G", "0")  # the site's default
    memory = last_number("MemPerTres") * gpu or mebibytes(fields.get("MinMemoryNode", "0"))
    memory = memory or mebibytes(per_cpu) * cpu
    limit = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):00", fields["TimeLimit"])
    ranges, _, at_once = fields.get("ArrayTaskId", "").partition("%")
    indexes = [
        index
        for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", ranges)
        for index in range(int(first), int(last or first) + 1, int(step or 1))
    ]
    return {
        "name": fields["JobName"],
        "nodes": nodes,
        "tasks": tasks,
        "cpu": cpu,
        "memory": memory,
        "gpu": gpu,
        "seconds": limit and ((int(limit[1] or 0) * 24 + int(limit[2])) * 60 + int(limit[3])) * 60,
        "indexes": indexes or None,
        "at once": int(at_once or 0) or None,
    }


def sbatch(script, *flags):
    env = {name: value for name, value in os.environ.items() if not name.startswith("SBATCH_")}
    command = ["sbatch", "--partition=spot", "--output=/dev/null", *flags]
    done = subprocess.run(command, input=script, capture_output=True, text=True, env=env)
    return None if done.returncode else done.stdout.strip()


def held_by_slurm(scripts):
    """For each script, what Slurm made of it; None if it was refused."""
    ids = {}
    try:
        for script in dict.fromkeys(scripts):
            ids[script] = sbatch(script, "--hold", "--parsable")
        lines = run("scontrol", "show", "job", "-o").splitlines()
    finally:
        run("scancel", *filter(None, ids.values()))
    jobs = [dict(re.findall(r"(\S+?)=(.*?)(?= \S+=|\s*$)", line)) for line in lines]
    held = {fields["JobId"]: fields for fields in jobs}
    return {script: job and as_slurm_holds(held[job]) for script, job in ids.items()}


def test_a_converted_job_asks_slurm_for_what_its_script_did(lab):
    rng, rendered = random.Random(SEED), {}
    with Client(lab.oarlock.home, warn=lambda _: None) as client:
        while len(rendered) < 100:
            script = "\n".join(["#!/bin/sh", *random_script(rng), "exit 1", ""])
            if (ours := as_oarlock_reads(script)) and not ours["indexes"]:
                [request] = client.dry_run(lab.oarlock.write("job.sh", script))
                lines = re.findall("(?m)^#SBATCH .*", request["script"])
                rendered[script] = "\n".join(["#!/bin/sh", *lines, "exit 1", ""])
    held = held_by_slurm([*rendered, *rendered.values()])
    for script, ours in rendered.items():
        assert held[ours], f"{script}\n{ours}"
        assert held[ours] | {"name": ""} == held[script] | {"name": ""}, f"{script}\n{ours}"


def test_directives_mean_what_they_mean_to_sbatch(lab):
    held = held_by_slurm(scripts())
    differences, accepted = [], 0
    for script, answer in held.items():
        ours, slurms = as_oarlock_reads(script), answer
        if ours and slurms:
            accepted += 1
        elif slurms and sbatch(script, "--test-only") is None:
            slurms = None  # Slurm checks only at its release whether a job could ever run
        if ours != slurms:
            differences.append(f"{script}Oarlock: {ours}\nSlurm: {slurms}")
    assert not differences, "\n\n".join(differences)
    assert 300 < accepted < len(held) - 150
