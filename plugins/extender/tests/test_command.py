import socket

import httpx
import pytest
import yaml
from click.testing import CliRunner

from oarlock_extender import GpuBinpack, GpuCap, ProtectGpuNodes
from oarlock_extender._cli import extender
from oarlock_extender._volcano_config import VolcanoConfig
from volcano import Requests, start_extender


def test_it_serves_the_configured_policies_on_loopback(oarlock):
    oarlock.configure("[policies.gpu-binpack]\nweight = 8\n[policies.protect-gpu-nodes]")
    url, process = start_extender(oarlock)
    new = Requests()
    with httpx.Client(base_url=url, trust_env=False, timeout=30) as http:
        assert http.get("/healthz").status_code == 200
        scores = http.post("/prioritize", json=new.all()["prioritize"]).json()
        assert scores == {"nodeScore": {"a": 2, "b": 6}}
        refusal = http.post("/predicate", json={"task": new.task(gpu=0), "node": new.node()})
        assert refusal.json()["status"].startswith("policy protect-gpu-nodes")
        for size, status in ((64 << 20, 200), ((64 << 20) + 1, 413)):
            assert http.post("/onSessionOpen", content=b"{}".ljust(size)).status_code == status
    process.terminate()
    assert "Traceback" not in process.communicate(timeout=30)[1]


def test_a_port_that_is_taken_is_named(oarlock):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = oarlock("extender", "--port", port, status=1).stderr
    assert f"cannot listen on 127.0.0.1, port {port}" in said


@pytest.fixture
def invoke(oarlock):
    return lambda *words: CliRunner().invoke(extender, words, obj=oarlock.client)


@pytest.mark.parametrize(
    ("flag", "problem"),
    [("--timeout=x", "not a duration"), ("--timeout=0", "more than 0"), ("--max-body=1g", "1Gi")],
)
def test_bad_flags_are_refused(invoke, flag, problem):
    result = invoke(flag)
    assert (result.exit_code, problem in result.stderr) == (2, True)


def test_the_configuration_has_only_the_verbs_in_use(oarlock, invoke):
    oarlock.configure(
        "[policies.protect-gpu-nodes]\n"
        "[policies.extender]\nurlPrefix = 'http://localhost:9000'\njobReadyVerb = 'ready'"
    )

    def arguments(*words):
        plugin = yaml.safe_load(invoke(*words).stdout)["tiers"][-1]["plugins"][-1]
        return {key.removeprefix("extender."): v for key, v in plugin["arguments"].items()}

    assert arguments("config", "--url", "http://policies.example/", "--on-error", "permit") == {
        "urlPrefix": "http://policies.example",
        "httpTimeout": "7s",
        "predicateVerb": "predicate",
        "jobReadyVerb": "jobReady",
        "ignorable": True,
    }
    # A client of the server itself is left out.
    assert arguments("--port", "9000", "--timeout", "10s", "config", "--json") == {
        "urlPrefix": "http://127.0.0.1:9000",
        "httpTimeout": "13s",
        "predicateVerb": "predicate",
        "ignorable": False,
    }
    assert "--url: is not an HTTP address" in str(invoke("config", "--url", "x").exception)


def configured(*policies, permit=False):
    return VolcanoConfig(policies, "http://127.0.0.1", timeout=1, permit_on_error=permit)


def test_it_warns_of_what_an_outage_does():
    cap = GpuCap(GpuCap.options_model(max=1))
    assert configured(GpuBinpack()).cautions() == []
    assert "crashes" in configured(GpuBinpack(), ProtectGpuNodes()).cautions()[0]
    assert "skips every policy" in configured(cap).cautions()[0]
    assert "nothing is bound" in configured(cap, permit=True).cautions()[0]
    assert "No policy is on" in configured().cautions()[0]


def test_no_other_tier_overrules_a_policy_on_evictions(policy):
    first, second = configured(policy(preemptable=lambda *_: [])).settings()["tiers"]
    assert first["plugins"][-1]["name"] == "extender"
    assert not any(p["enablePreemptable"] or p["enableReclaimable"] for p in second["plugins"])


INSTALLED = """
actions: "enqueue, allocate, reclaim"
tiers:
- plugins: [{name: gang, enablePreemptable: false}]
- plugins:
  - {name: capacity}
  - name: extender
    arguments:
      extender.urlPrefix: http://old.example
      extender.jobReadyVerb: ready
      extender.managedResources: [nvidia.com/gpu]
- plugins: [{name: binpack, arguments: {binpack.weight: 9}}]
configurations: [{name: enqueue, arguments: {overcommit-factor: 1.5}}]
"""


@pytest.mark.parametrize("as_config_map", [False, True])
def test_installed_settings_are_amended(oarlock, invoke, as_config_map):
    oarlock.configure("[policies.protect-gpu-nodes]")
    config_map = {"kind": "ConfigMap", "data": {"volcano-scheduler.conf": INSTALLED}}
    path = oarlock.write("old", yaml.safe_dump(config_map) if as_config_map else INSTALLED)
    result = invoke("config", "--from", str(path))
    assert "replaces the one at http://old.example" in result.stderr
    amended, expected = yaml.safe_load(result.stdout), yaml.safe_load(INSTALLED)
    assert amended["tiers"][-1]["plugins"].pop()["arguments"] == {
        "extender.urlPrefix": "http://127.0.0.1:8713",
        "extender.managedResources": ["nvidia.com/gpu"],
        "extender.httpTimeout": "5s",
        "extender.predicateVerb": "predicate",
        "extender.ignorable": False,
    }
    expected["tiers"][1]["plugins"].pop()
    assert amended == expected
    again = invoke("config", "--from", str(oarlock.write("new", result.stdout)))
    assert (yaml.safe_load(again.stdout), again.stderr) == (yaml.safe_load(result.stdout), "")


def test_every_later_tier_of_installed_settings_loses_its_say_on_evictions(policy):
    volcano = VolcanoConfig(
        [policy(preemptable=lambda *_: [])],
        "http://old.example",
        timeout=1,
        permit_on_error=False,
        installed=yaml.safe_load(INSTALLED),
    )
    first, *later = [tier["plugins"] for tier in volcano.settings()["tiers"]]
    assert [plugin["name"] for plugin in first] == ["gang", "extender"]
    assert [plugin["enableReclaimable"] for [plugin] in later] == [False, False]
    assert volcano.cautions() == []


@pytest.mark.parametrize("text", ["", "[", "tiers: []", "tiers: [a]", "kind: ConfigMap", "\0"])
def test_other_files_are_not_taken_for_settings(oarlock, invoke, text):
    result = invoke("config", "--from", str(oarlock.write("old", text)))
    assert str(result.exception).startswith("--from: is not")
