"""Whatever people feed the parsers, the answer is a result or an `InputError`.

OARLOCK_TEST_EXAMPLES makes a longer run.
"""

import contextlib
import copy
import json
import os
import resource
import subprocess
import tomllib

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fleets import node, pod, taint
from oarlock import Client, InputError, Resources
from oarlock._model.duration import parse_duration
from scratch import BIN, ROOT

pytestmark = pytest.mark.slow

bounded = settings(
    max_examples=int(os.environ.get("OARLOCK_TEST_EXAMPLES", 300)),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
numberish = st.text("0123456789.+-eEinfaKkMGimsdh _\u0660\n", max_size=24) | st.text(max_size=8)
scalars = st.one_of(
    st.sampled_from([None, True, 0, -1, 2, 10**30, 0.5, 1e308, float("nan"), float("inf")]),
    st.sampled_from(["", "$N", "$(", "{{ x }}", "a b", "\0", "\ud800", "worker", "1e999", "~x/"]),
    numberish,
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "value", "spec", "cpu", ""]), inner, max_size=2)
    ),
    max_leaves=4,
)
JOB = {
    **tomllib.loads((ROOT / "examples/pytorch/elastic.toml").read_text()),
    "priority": "high",
    "timeout": "1h",
    "env": {"A": "1"},
    "labels": {"a": "b"},
    "working_dir": ".",
    "fatal_exit_codes": [2],
    "queue": "default",
    "image": "i",
    "options": {
        "placement": {"strategy": "pack"},
        "kubernetes": {
            "volumes": [{"path": "/d", "claim": "c"}],
            "tolerations": [{"key": "k", "value": "v"}],
            "limits": {"cpu": 64},
            "pod_patch": {
                "metadata": {"labels": {"a": "b"}},
                "spec": {
                    "containers": [
                        {"name": "main", "volumeMounts": [{"name": "v", "mountPath": "/v"}]},
                        {"name": "side", "resources": {"requests": {"cpu": 1}}},
                    ],
                    "volumes": [{"name": "v", "emptyDir": {}}],
                },
            },
        },
    },
}
SAMPLES = sorted(p for p in (ROOT / "examples").rglob("*") if p.suffix in (".toml", ".yaml"))
SAMPLES = [path for path in SAMPLES if "plugins" not in path.relative_to(ROOT).parts]


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


@st.composite
def damaged(draw, document):
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        every = [*places(document)] or [([0], 0)]
        holder, key = every[draw(st.integers(0, len(every) - 1))]
        if draw(st.integers(0, 5)):
            holder[key] = draw(values)
        else:
            del holder[key]
    return document


@pytest.fixture
def client(oarlock):
    def warn(message):
        assert "reader failed" not in message

    oarlock.configure('[runtimes.prod]\ntype = "kubernetes"\nkubeconfig = "/nonexistent"')
    with Client(oarlock.home, warn=warn) as client:
        yield client


@bounded
@given(scalars)
def test_quantities_and_durations(value):
    with contextlib.suppress(InputError):
        assert Resources(memory=value).milli["memory"] >= 0
    with contextlib.suppress(InputError):
        assert 0 <= parse_duration(value) < float("inf")


@bounded
@given(damaged(JOB), st.sampled_from(["local", "prod"]))
def test_job_files_with_wrong_values(client, tmp_path, keys, runtime):
    (path := tmp_path / "job.json").write_text(json.dumps(keys))
    with contextlib.suppress(InputError):
        assert client.dry_run(path, runtime=runtime)
    with contextlib.suppress(InputError):
        assert client.forecast([path], listing=[node("a")])


@bounded
@given(st.sampled_from(SAMPLES), st.data())
def test_files_with_wrong_bytes(client, tmp_path, sample, data):
    text = sample.read_bytes()
    start = data.draw(st.integers(0, len(text)))
    marks = st.sampled_from([*(bytes([c]) for c in b"[]{}\"':=-&*!|>%#\n\t\0\xff"), b"---\n"])
    noise = b"".join(data.draw(st.lists(marks, max_size=3)))
    path = tmp_path / sample.name
    path.write_bytes(text[:start] + noise + text[start + data.draw(st.integers(0, 9)) :])
    with contextlib.suppress(InputError):
        assert client.validate(path)


MANIFESTS = [d for p in SAMPLES if p.suffix == ".yaml" for d in yaml.safe_load_all(p.read_text())]


@bounded
@given(st.sampled_from(MANIFESTS).flatmap(damaged), st.sampled_from(["local", "prod"]))
def test_manifests_with_wrong_values(client, tmp_path, manifest, runtime):
    (path := tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with contextlib.suppress(InputError):
        assert client.dry_run(path, runtime=runtime)


@bounded
@given(damaged([node("a", labels={"k": "v"}, taints=[taint("t")]), pod("a", cpu=1, owner="Job")]))
def test_listings_with_wrong_values(client, listing):
    with contextlib.suppress(InputError):
        assert client.forecast([{"roles": {"w": {"resources": {"cpu": 1}}}}], listing=listing)


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
PAST_A_LIMIT = {
    "endless.toml": None,
    "aliases.yaml": BOMB,
    "manifest.yaml": f"apiVersion: kubeflow.org/v1\nkind: PyTorchJob\n{BOMB}",
    "deep.json": "[" * 500_000,
    "dotted.toml": "a." * 400_000 + "a = 1",
    "replicas.toml": '[roles.w]\ncommand = "x"\nreplicas = 1_000_000_000',
    "exponent.toml": '[roles.w]\ncommand = "x"\nresources.cpu = "1e999999999"',
    "digits.toml": f'timeout = "{"9" * 900_000}s"\n[roles.w]\ncommand = "x"',
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_within_a_memory_and_cpu_cap(oarlock, name):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    if PAST_A_LIMIT[name]:
        oarlock.write(name, PAST_A_LIMIT[name])
    else:
        (oarlock.folder / name).symlink_to("/dev/zero")
    command = [BIN / "oarlock", "validate", name]
    result = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert result.returncode == 2, result.stderr[-2000:]
    assert result.stderr.startswith(f"oarlock: error: {name}: ")
    assert len(result.stderr) < 1000
