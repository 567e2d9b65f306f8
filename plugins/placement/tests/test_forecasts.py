"""`place` and `history`, against saved listings."""

import json
from collections import Counter

import pytest
import yaml

from fleets import node, pod, taint
from oarlock import InputError

ZONE, RACK = "topology.kubernetes.io/zone", "topology.kubernetes.io/rack"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def job(replicas=1, name="job", kubernetes=None, **resources):
    role = {"command": "x", "replicas": replicas, "resources": resources}
    return {"name": name, "roles": {"worker": role}, "options": {"kubernetes": kubernetes or {}}}


def patched(**spec):
    return {"pod_patch": {"spec": spec}}


@pytest.fixture
def where(oarlock):
    def forecast(listing, keys, **options):
        [result] = oarlock.client.forecast([keys], listing=listing, **options)
        assert result["fits"] == bool(result["placements"]) != bool(result["reasons"])
        return dict(Counter(p["node"] for p in result["placements"])) or result["reasons"]

    return forecast


def test_the_strategies(where):
    listing = [node("a", gpu=8), node("b", gpu=4), node("c", gpu=8), pod("c", gpu=5)]
    listing.append(pod("b", owner="DaemonSet", cpu=1))
    assert where(listing, job(3, gpu=1)) == {"c": 3}
    assert where(listing, job(10, gpu=1)) == {"a": 8, "c": 2}
    assert where(listing, job(4, gpu=1), strategy="spread") == {"a": 2, "b": 1, "c": 1}
    assert where(listing, job(1, gpu=1), strategy="exclusive") == {"b": 1}
    assert "c has capacity for 0 of worker: is not empty" in where(
        listing, job(3), strategy="exclusive"
    )
    own = job(3, gpu=1) | {"options": {"placement": {"strategy": "spread"}}}
    assert where(listing, own) == {"a": 1, "b": 1, "c": 1}


def test_one_zone_is_worth_more_nodes_and_one_rack_is_not(where):
    def at(name, gpu):
        return node(name, gpu=gpu, labels={ZONE: name[0], RACK: name[:2]})

    assert where([at("x1", 4), at("y1a", 3), at("y2", 2), at("y3", 1)], job(6, gpu=1)) == {
        "y1a": 3,
        "y2": 2,
        "y3": 1,
    }
    listing = [at("x1a", 4), at("x2a", 4), at("x2b", 4), *(at(f"x3{n}", 2) for n in range(8))]
    assert where(listing, job(8, gpu=1)) == {"x2a": 4, "x2b": 4}
    assert where(listing, job(12, gpu=1)) == {"x1a": 4, "x2a": 4, "x2b": 4}


def test_roles_share_one_scratch_copy(where):
    roles = {
        "ps": {"command": "x", "resources": {"cpu": 6}},
        "worker": {"command": "x", "replicas": 2, "resources": {"cpu": 3, "gpu": 1}},
    }
    gpu = node("gpu", cpu=8, gpu=2)
    assert "not all together" in where([gpu], {"roles": roles})[0]
    assert where([gpu, node("plain", cpu=6)], {"roles": roles}) == {"gpu": 2, "plain": 1}
    assert where([gpu, node("plain"), node("whole", gpu=2)], {"roles": roles}) == {"whole": 3}


def test_each_predicate_gives_its_reason(where):
    def pooled(name, **keys):
        return node(name, **{"labels": {"pool": "p"}, "gpu": 8, "example.com/nic": 1, **keys})

    listing = [
        pooled("cordoned", cordoned=True),
        pooled("down", ready=False),
        pooled("other", labels={}),
        pooled("tainted", taints=[taint("team", value="x")]),
        pooled("small", memory="1Gi"),
        pooled("nicless", **{"example.com/nic": 0}),
        *(pooled("crowded", pods=1), pod("crowded")),
        *(pooled("busy"), pod("busy", gpu=7), pod("busy", gpu=1, phase="Succeeded")),
        *(pooled("claimed"), pod("claimed", annotations={"placement.oarlock/exclusive": "true"})),
        *(pooled("port"), pod("port", ports=[{"hostPort": 80}])),
    ]
    main = {"name": "main", "ports": [{"containerPort": 1, "hostPort": 80}]}
    options = {"node_selector": {"pool": "p"}, **patched(containers=[main])}
    summary, *rest = where(
        listing, job(1, "j", options, gpu=2, memory="2Gi", **{"example.com/nic": 1})
    )
    assert summary.startswith(
        "worker: capacity for 0 of 1 x gpu 2, memory 2Gi, example.com/nic 1 ("
    )
    assert dict(line.split(" has capacity for 0 of worker: ") for line in rest) == {
        "cordoned": "cordoned",
        "down": "not ready",
        "other": "lacks the label pool=p",
        "tainted": "has the untolerated taint team=x:NoSchedule",
        "small": "memory: 1Gi free, 2Gi for each",
        "nicless": "example.com/nic: 0 free, 1 for each",
        "crowded": "pods: 0 free",
        "busy": "gpu: 1 free, 2 for each",
        "claimed": "is held exclusively",
        "port": "host port 80/TCP: 0 free",
    }


@pytest.mark.parametrize(
    ("operator", "values", "nodes"),
    [
        ("In", ["1", "9"], "a"),
        ("NotIn", ["1"], "bc"),
        ("Exists", [], "ab"),
        ("DoesNotExist", [], "c"),
        ("Gt", ["2"], "b"),
        ("Lt", ["2"], "a"),
    ],
)
def test_required_node_affinity(where, operator, values, nodes):
    listing = [node("a", labels={"k": "1"}), node("b", labels={"k": "10"}), node("c")]
    terms = [{}, {"matchExpressions": [{"key": "k", "operator": operator, "values": values}]}]
    options = patched(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})
    assert "".join(sorted(where(listing, job(6, "j", options), strategy="spread"))) == nodes


@pytest.mark.parametrize(
    ("toleration", "fits"),
    [
        ({"key": "k", "value": "v"}, True),
        ({"key": "k"}, True),
        ({}, True),
        ({"key": "k", "value": "w"}, False),
        ({"key": "k", "effect": "NoSchedule"}, False),
    ],
)
def test_tolerations(where, toleration, fits):
    listing = [node("a", taints=[taint("k", "NoExecute", "v")])]
    assert (where(listing, job(1, "j", {"tolerations": [toleration]})) == {"a": 1}) == fits


def test_priorities_and_their_weights(where, oarlock):
    request = {
        "weight": 1,
        "preference": {"matchExpressions": [{"key": "k", "operator": "Exists"}]},
    }
    requesting = job(1, "j", patched(affinity={"nodeAffinity": {PREFERRED: [request]}}), cpu=1)
    listing = [node("a", taints=[taint("t", "PreferNoSchedule")]), node("b", gpu=1), node("c")]
    listing.append(node("d", labels={"k": ""}))
    assert (where(listing, job(cpu=1)), where(listing, requesting)) == ({"c": 1}, {"d": 1})
    oarlock.configure("[options.placement.weights]\ntaints = 0")
    assert where(listing, job(cpu=1)) == {"a": 1}


def test_sidecars_count_and_huge_amounts_do_not_overflow(where):
    sidecar = {"name": "side", "resources": {"requests": {"cpu": "3"}}}
    assert (
        "needs cpu 4, and 2 is free"
        in where([node("a", cpu=2)], job(1, "j", patched(containers=[sidecar]), cpu=1))[0]
    )
    assert where([node("a", memory="7Ei")], job(2, memory="1Ti")) == {"a": 2}
    assert "capacity for 0" in where([node("a")], job(2, memory="7Ei"))[0]


def test_never_is_told_from_not_now(where):
    listing = [node("a", gpu=4), node("b", gpu=4), pod("a", gpu=3)]
    assert "needs gpu 6, and 5 is free" in (now := "\n".join(where(listing, job(6, gpu=1))))
    assert "gang_scheduler" not in now
    never = "\n".join(where(listing, job(1, gpu=5)))
    assert "at most 4 on one node" in never
    assert 'gang_scheduler = "none"' in never


POLICY = """
    import oarlock

    class Picky(oarlock.Policy):
        name = "picky"
        def predicate(self, task, node):
            if task.labels.get("boom"):
                raise KeyError("boom")
            return oarlock.Refusal(f"not for {task.role}") if node.name == "a" else None
        def prioritize(self, task, nodes):
            return {"c": 0.001}

    oarlock_policies = oarlock.hookimpl(lambda: [Picky])
"""


def test_place_obeys_policies_and_counts_earlier_jobs(oarlock):
    env = oarlock.install("picky", POLICY)
    oarlock.configure("[policies.picky]")
    listing = {"kind": "List", "items": [node(name, gpu=4) for name in "abc"]}
    (oarlock.folder / "nodes.json").write_text(json.dumps(listing), encoding="utf-16")
    jobs = [job(3, name, gpu=1) for name in "xyz"] + [job() | {"labels": {"boom": "1"}}]
    files = [oarlock.write(f"{n}.json", json.dumps(keys)) for n, keys in enumerate(jobs)]
    x, y, z, boom = oarlock.json("place", *files, "--nodes", "nodes.json", env=env)
    assert x["placements"] == [{"role": "worker", "index": n, "node": "c"} for n in range(3)]
    assert {placed["node"] for placed in y["placements"]} == {"b"}
    assert (z["name"], z["fits"], z["placements"], z["roles"][0]["room"]) == ("z", False, [], 2)
    assert "a has capacity for 0 of worker: policy picky: not for worker" in z["reasons"]
    assert boom["reasons"] == ["policy picky failed in predicate: KeyError: 'boom'"]

    text = oarlock("place", *files[:3], "--nodes", "-", input=json.dumps(listing), env=env).stdout
    assert "x: fits (pack)" in text
    assert "z: does not fit" in text
    assert oarlock.json("history") == []
    assert "POLICY PICKY" in oarlock("history", z["id"]).stdout
    assert oarlock("history", "--all", "--limit", 2).stdout.count("(forecast)") == 2


def test_the_local_machine_is_a_node_too(oarlock):
    oarlock.configure("[runtimes.local]\ncapacity = { cpu = 4, gpu = 2 }")
    first, second = oarlock.client.forecast([job(2, gpu=1)] * 2)
    assert (first["fits"], second["fits"]) == (True, False)
    [machine] = oarlock.json("nodes")
    assert "gpu 2" in oarlock("nodes", machine["name"]).stdout
    assert "no node is named 'x'" in oarlock("nodes", "x", status=2).stderr


def test_a_machine_takes_any_number_of_replicas_that_need_nothing_of_it(oarlock):
    roles = {"w": {"replicas": 2, "resources": {"example.com/nic": 1}}}
    options = {"local": {"optional_resources": ["example.com/nic"]}}
    path = oarlock.write("job.json", json.dumps({"roles": roles, "options": options}))
    for found in oarlock.json("place", path, path):
        [role] = found["roles"]
        assert (found["fits"], role["room"], role["nodes"][0]["reasons"]) == (True, None, [])
    assert "2 wanted, capacity for any number" in oarlock("place", path).stdout


UNWEIGHTED = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": ["near"]}}


@pytest.mark.parametrize(
    ("listing", "keys", "words"),
    [
        ([], {}, "has no nodes"),
        ([node("a", cpu="lots")], {}, "items.0: cpu"),
        ([node("a"), {"kind": "Pod", "metadata": {}}], {}, "items.1: lacks 'spec'"),
        ([node("a"), pod("a") | {"kind": ""}], {}, "items.1: has the kind ''"),
        ([{"kind": "Service"}, node("a") | {"kind": "NODE"}], {}, "items.1: has the kind 'NODE'"),
        ([node("a"), node("a", cpu=1)], {}, "listed twice"),
        ([node("a")], {"options": {"placement": {"strategy": "x"}}}, "placement.strategy"),
        ([node("a")], {"options": {"kubernetes": {"node_selecter": {}}}}, "'node_selector'"),
        ([node("a")], {"options": {"kubernetes": patched(affinity="near")}}, "h.spec.affinity: "),
        ([node("a")], {"options": {"kubernetes": patched(affinity=UNWEIGHTED)}}, "roles.worker"),
    ],
)
def test_bad_input_names_its_place(where, listing, keys, words):
    with pytest.raises(InputError, match=words):
        where(listing, job() | keys)


def test_a_listing_may_be_yaml(oarlock):
    listing = {"apiVersion": "v1", "kind": "List", "items": [node("a", gpu=2), pod("a", gpu=1)]}
    files = [oarlock.write("job.json", json.dumps(job(gpu=1)))] * 2
    found = oarlock.json("place", *files, "--nodes", "-", input=yaml.safe_dump(listing))
    assert [result["fits"] for result in found] == [True, False]
    both = oarlock("place", "-", "--nodes", "-", input=yaml.safe_dump(listing), status=2)
    assert "cannot both be standard input" in both.stderr


def test_every_missing_label_is_named_in_order(where):
    reasons = where([node("a")], job(1, "j", {"node_selector": {"z": "1", "b": "2"}}))
    assert "a has capacity for 0 of worker: lacks the label b=2 and z=1" in reasons


def test_a_sidecar_takes_its_host_port(where):
    side = {"name": "side", "restartPolicy": "Always", "ports": [{"hostPort": 80}]}
    keys = job(2, "j", patched(initContainers=[side]))
    assert where([node("a"), node("b")], keys) == {"a": 1, "b": 1}


BAD_LISTINGS = ["NAME STATUS", "[1]", "{}", "[" * 100_000, "apiVersion: [", "apiVersion: *a\n"]


@pytest.mark.parametrize("text", BAD_LISTINGS, ids=len)
def test_a_bad_listing_names_its_file(oarlock, text):
    files = oarlock.write("job.json", json.dumps(job())), oarlock.write("saved.json", text)
    said = oarlock("place", files[0], "--nodes", files[1], status=2).stderr
    assert "saved.json: " in said
    assert "kubectl get nodes,pods" in said
