import json

import pytest

from oarlock import InputError

CLEAN = {
    "toml": """name = "caf\u00e9"
env = { SEED = 1, FAST = true, LR = 1e-4, VERSION = 3.10, ZIP = "007", WHERE = "no" }
[roles.worker]
replicas = 2
command = ["python", "train.py", 5]
resources = { cpu = 0.5, memory = "2Gi" }
""",
    "yaml": """name: caf\u00e9
x-shared: &shared {command: [python, train.py, 5], replicas: 9}
env: {SEED: 1, FAST: true, LR: 1e-4, VERSION: 3.10, ZIP: 007, WHERE: no}
roles:
  worker:
    <<: *shared
    replicas: 2
    resources: {cpu: 500m, memory: 2048Mi}
""",
    "json": """{"name": "caf\u00e9",
"env": {"SEED": 1, "FAST": true, "LR": 1e-4, "VERSION": 3.10, "ZIP": "007", "WHERE": "no"},
"roles": {"worker": {"replicas": "2", "command": ["python", "train.py", 5],
"resources": {"cpu": "500m", "memory": 2147483648}}}}
""",
}
ROLE = '\n[roles.worker]\ncommand = "true"\n'


@pytest.mark.parametrize("form", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_saved_form_gives_the_same_job(sim, tmp_path, form, encoding, newline):
    path = tmp_path / "mes donn\u00e9es" / f"a job.{form}"
    path.parent.mkdir()
    path.write_bytes(CLEAN[form].replace("\n", newline).encode(encoding))
    [job] = sim.client.validate(path)
    assert (job.name, job.working_dir) == ("caf\u00e9", str(path.parent))
    assert job.env == {
        "SEED": "1",
        "FAST": "true",
        "LR": "1e-4",
        "VERSION": "3.10",
        "ZIP": "007",
        "WHERE": "no",
    }
    worker = job.roles["worker"]
    assert (worker.replicas, worker.command) == (2, ("python", "train.py", "5"))
    assert worker.resources.quantities() == {"cpu": "500m", "memory": "2Gi"}


@pytest.mark.parametrize("form", CLEAN)
def test_standard_input_is_recognised(oarlock, form):
    assert oarlock.json("validate", "-", input=CLEAN[form])["env"]["LR"] == "1e-4"


def test_validate_prints_defaults_that_read_back(oarlock):
    printed = oarlock.json("validate", oarlock.write("mnist.toml", 'timeout = "90m"' + ROLE))
    expected = {"name": "mnist", "framework": "command", "max_restarts": 0, "timeout": "1h30m"}
    assert expected.items() <= printed.items()
    assert oarlock.json("validate", oarlock.write("again.json", json.dumps(printed))) == printed


BOMB = "x-a0: &a0 [lol]\n" + "".join(
    f"x-a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
WRONG = [
    ("j.toml", "max_restart = 1" + ROLE, "max_restart: unknown key; did you mean 'max_restarts'"),
    ("j.toml", ROLE + "replica = 2", "roles.worker.replica: unknown key; did you mean 'replicas'"),
    ("j.toml", ROLE + "resources = { gpus = 1 }", "resources.gpus: unknown resource; did you mean"),
    ("j.toml", ROLE + 'resources = { memory = "2g" }', "resources.memory: '2g' is not a quant"),
    ("j.toml", ROLE + "resources = { gpu = 0.5 }", "resources.gpu: 0.5 is a fraction"),
    ("j.toml", ROLE + "resources = { cpu = -1 }", "resources.cpu: -1 is negative"),
    ("j.toml", ROLE + "replicas = 0", "roles.worker.replicas: should be greater than or equal"),
    ("j.toml", ROLE + "replicas = true", "roles.worker.replicas: expected a whole number"),
    ("j.toml", ROLE + "replicas = 1000000000", "less than or equal to 2048"),
    ("j.toml", ROLE + "replicas = 2\nmin_replicas = 3", "min_replicas: 3 is above replicas"),
    ("j.toml", ROLE + "processes = 2", "processes: command runs one process per replica"),
    ("j.toml", ROLE + "service = true", "roles: every role is a service"),
    ("j.toml", ROLE + 'start_after = ["ps"]', "start_after: no role is named ps"),
    ("j.toml", ROLE + 'ports = ["a"]\nstart_after = ["worker"]', "wait for each other"),
    ("j.toml", ROLE + 'command = "again"', "a repeated key"),
    ("j.toml", 'priority = "hgh"' + ROLE, "did you mean 'high'"),
    ("j.toml", 'timeout = "soon"' + ROLE, "timeout: 'soon' is not a duration"),
    ("j.toml", 'framework = "nosuch"' + ROLE, "no framework named 'nosuch' is installed"),
    ("j.toml", 'queue = "defualt"' + ROLE, "queue: no queue is named 'defualt'; did you mean"),
    ("j.toml", 'runtime = "prod"' + ROLE, "runtime: no runtime is named 'prod'"),
    ("j.toml", 'env = { "A=B" = 1 }' + ROLE, "env.A=B: 'A=B' is not a valid name"),
    ("j.toml", 'env = { A = "\\u0000" }' + ROLE, "env.A: holds a NUL"),
    ("j.toml", "env = { OARLOCK_INDEX = 1 }" + ROLE, "env.OARLOCK_INDEX: is set for each replica"),
    ("j.toml", "options.nosuch.x = 1" + ROLE, "options.nosuch: no plugin named"),
    ("j.toml", "options.command.x = 1" + ROLE, "options.command.x: unknown key"),
    ("j.toml", '[roles."a b"]\ncommand = "x"', "'a b' is not a valid name"),
    ("j.toml", "[roles.worker]\ncommand = []", "roles.worker.command: expected a string or list"),
    ("j.toml", 'name = "x"', "roles: is required"),
    ("j.toml", "", "is empty"),
    ("j.toml", "name = ", "is not valid TOML"),
    ("j.toml", "a." * 200_000 + "a = 1", "nested deeper than the limit of 32"),
    ("j.toml", "a = " + "[" * 100_000, "nested deeper than the limit of 32"),
    ("j.toml", "#" * (1 << 20) + ROLE, "larger than the limit of 1 MiB"),
    ("j.toml", 'name = "caf\udce9"' + ROLE, "line 1 is not valid UTF-8"),
    ("j.yaml", "roles: {w: {command: a, command: b}}", "roles.w.command: is a repeated key"),
    ("j.yaml", "roles: {w: {command: a}}\nenv: {A: }", "env.A: expected text, found nothing"),
    ("j.yaml", "roles:\n\tw: 1", "is not valid YAML"),
    ("j.yaml", "name:\xa0x\nroles: {}", "line 1 has a no-break space"),
    ("j.yaml", "<<: {a: 1}\n<<: {b: 2}", "<<: is a repeated key"),
    ("j.yaml", "roles: {a-b: {command: x}, a_b: {command: x}}", "would also stand for"),
    ("j.yaml", "- 1", "expected a table"),
    ("j.yaml", "roles: !!python/object:os.system {}", "is not read"),
    ("j.yaml", "a: &a [*a]", "no complete anchor"),
    ("j.yaml", BOMB, "aliases expand past the limit"),
    ("j.yaml", "a: " + "[" * 100_000, "nested deeper than the limit of 32"),
    ("j.json", '{"roles": {"w": {"command": "a", "command": "b"}}}', "w.command: is a repeated"),
    ("j.json", '{"roles": {},}', "is not valid JSON"),
    ("j.json", '{"roles": {}}', "roles: is empty"),
    ("j.json", "[" * 500_000, "nested deeper than the limit of 32"),
    ("j.json", '{"roles": {"w": {"command": "\\ud800"}}}', "is not valid UTF-8"),
]


@pytest.mark.parametrize(("name", "text", "message"), WRONG, ids=[case[2] for case in WRONG])
def test_bad_files_are_refused_by_name_and_store_nothing(sim, tmp_path, name, text, message):
    path = tmp_path / name
    path.write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(InputError) as refusal:
        sim.client.submit(path)
    assert str(refusal.value).startswith(f"{path}: ")
    assert message in str(refusal.value)
    assert sim.client.list() == []


def test_one_bad_file_submits_none(oarlock):
    good, bad = oarlock.write("good.toml", ROLE), oarlock.write("bad.toml", ROLE + "x = 1")
    result = oarlock("submit", good, bad, status=2)
    assert (result.stdout, "bad.toml: roles.worker.x" in result.stderr) == ("", True)
    assert oarlock.json("list") == []
    assert not (oarlock.home / "jobs").exists()


def test_flags_override_the_file_and_errors_name_the_flag(oarlock):
    path = oarlock.write("j.toml", "env = { A = 1, B = 2 }" + ROLE + "env = { A = 3 }")
    replicas = oarlock.json("run", path, "-n", 2, "-e", "A=x=y", "--dry-run")
    assert [(r["env"]["A"], r["env"]["B"]) for r in replicas] == [("x=y", "2")] * 2
    assert "--memory: '2g'" in oarlock("run", path, "--memory", "2g", status=2).stderr


def test_the_runtime_flag_replaces_a_queue_of_another_runtime(simulate):
    sim = simulate('[runtimes.prod]\ntype = "memory"\n[queues.research]\nruntime = "local"')
    job = {"queue": "research", "roles": {"worker": {"command": "x"}}}
    info = sim.client.submit(job, runtime="prod")
    assert (info.runtime, info.queue) == ("prod", "default")
    assert "using the default queue of prod" in sim.warnings[0]
    with pytest.raises(InputError, match="research is a queue of runtime local"):
        sim.client.submit(job, runtime="prod", queue="research")


def test_a_configuration_is_not_taken_for_a_job(oarlock):
    config = oarlock.write("host.toml", "[queues.research]")
    said = oarlock("validate", config, status=2).stderr
    assert (
        "is a configuration, not a job; check it with `oarlock validate JOB --config FILE`" in said
    )
    job = oarlock.write("job.toml", 'queue = "research"\nroles.worker.command = "true"')
    assert oarlock("validate", job, "--config", config).stderr == ""
