import pytest

from oarlock import JobView, NodeQuota, Resources, Session, TaskView
from oarlock.testing import PolicyConformance, Simulation
from oarlock_extender import GpuBinpack, GpuCap, ProtectGpuNodes
from volcano import Requests


class TestBinpack(PolicyConformance):
    plugin = GpuBinpack


class TestProtect(PolicyConformance):
    plugin = ProtectGpuNodes


class TestCap(PolicyConformance):
    plugin = GpuCap
    options = {"max": 8}  # noqa: RUF012


def task(request, **keys):
    return TaskView(name="t", job="j", request=Resources(request), **keys)


def node(name, total, idle=None):
    return NodeQuota(name=name, total=Resources(total), idle=Resources(idle or total))


def test_binpack_prefers_the_fullest_node_that_fits():
    nodes = [node(str(idle), {"gpu": 8}, {"gpu": idle}) for idle in (1, 2, 4, 8)]
    nodes.append(node("cpu", {"cpu": 1}))
    scores = GpuBinpack().prioritize(task({"gpu": 2}), nodes)
    assert scores == {"1": 0, "2": 1000, "4": 750, "8": 250, "cpu": 0}
    assert GpuBinpack().prioritize(task({"cpu": 1, "gpu": 0}), nodes) == {}


@pytest.mark.parametrize(
    ("asking", "total", "refused"),
    [
        (task({"cpu": 1}), {"gpu": 4}, True),
        (task({"gpu": 0}), {"amd.com/gpu": 4}, True),
        (task({"gpu": 1}), {"gpu": 4}, False),
        (task({"nvidia.com/mig-1g.5gb": 1}), {"gpu": 4, "nvidia.com/mig-1g.5gb": 7}, False),
        (task({"cpu": 1}), {"cpu": 4, "gpu": 0}, False),
        (task({}, role="master"), {"gpu": 4}, False),
        (task({}, namespace="ops"), {"gpu": 4}, False),
    ],
)
def test_gpu_nodes_are_protected_even_when_full(asking, total, refused):
    options = ProtectGpuNodes.options_model(exempt_roles=["master"], exempt_namespaces=["ops"])
    refusal = ProtectGpuNodes(options).predicate(asking, node("n", total, {"gpu": 0}))
    assert bool(refusal and refusal.final) == refused


def job(name, gpu, held=0, **keys):
    amounts = {"request": Resources(gpu=gpu), "allocated": Resources(gpu=held)}
    return JobView(id=name, name=name, queue="q", **amounts, **keys)


@pytest.mark.parametrize(
    ("per", "who", "reason"),
    [
        ("user", {"user": "ann"}, "user ann already has 2 of at most 2"),
        ("user", {"user": "bob", "namespace": "a"}, None),
        ("user", {"user": "intern"}, "user intern may have only 0"),
        ("user", {"namespace": "b"}, "namespace b already has 2 of at most 2"),
        ("user", {"namespace": "intern"}, None),
        ("namespace", {"user": "bob", "namespace": "a"}, "namespace a already has 2 of at most 2"),
        ("namespace", {"user": "ann", "namespace": "c"}, None),
    ],
)
def test_the_cap_is_by_owner(per, who, reason):
    cap = GpuCap(GpuCap.options_model(max=2, per=per, overrides={"intern": 0}))
    jobs = [job("1", 2, 2, user="ann", namespace="a"), job("2", 2, 2, namespace="b")]
    cap.on_session_open(Session(jobs=jobs))
    for ask in (cap.job_enqueueable, cap.job_ready):
        refusal = ask(job("new", 1, **who))
        assert (refusal and refusal.reason) == (reason and f"the job needs gpu 1, and {reason}")
        assert ask(job("no-gpu", 0, **who)) is None


@pytest.fixture
def sim(tmp_path):
    sim = Simulation(tmp_path, "capacity = { gpu = 8, cpu = 4 }\n[policies.gpu-cap]\nmax = 3")
    yield sim
    sim.close()


def submit(sim, gpu, cpu=0, **role):
    worker = {"command": "x", "resources": {"gpu": gpu, "cpu": cpu}, **role}
    return sim.client.submit({"roles": {"worker": worker}}).id


def statuses(sim, jobs):
    sim.advance(5)
    return [sim.client.status(job).status for job in jobs]


def test_admission_counts_each_job_before_the_next(sim):
    jobs = [submit(sim, gpu) for gpu in (2, 2, 1, 1, 0)]
    assert statuses(sim, jobs) == ["running", "queued", "running", "queued", "running"]
    assert "already has 3 of at most 3" in sim.client.status(jobs[1]).reason
    sim.client.stop(jobs[0])
    assert statuses(sim, jobs[1:4]) == ["running", "running", "queued"]


def test_a_job_that_waits_for_capacity_does_not_use_up_the_cap(sim):
    jobs = [submit(sim, 0, cpu=4), submit(sim, 3, cpu=1), submit(sim, 1)]
    assert statuses(sim, jobs) == ["running", "queued", "running"]


def test_an_elastic_job_cannot_grow_past_the_cap(sim):
    jobs = [submit(sim, 1, min_replicas=1, max_replicas=most) for most in (4, 3)]
    jobs.append(submit(sim, 1))
    assert statuses(sim, jobs) == ["queued", "running", "queued"]
    assert "may grow to gpu 4" in sim.client.status(jobs[0]).reason


def test_in_volcano_an_enqueued_group_counts_before_it_is_placed(serve):
    http, new = serve(GpuCap(GpuCap.options_model(max=3))), Requests()

    def cycle(verb, session, *jobs):
        http.post("/onSessionOpen", json=new.session(*session, *jobs))
        return [http.post(f"/{verb}", json={"job": job}).json()["status"] for job in jobs]

    a, b = new.job("a"), new.job("b")
    assert cycle("jobEnqueueable", [], a, a, b) == [0, 0, -1]
    assert cycle("jobEnqueueable", [new.job("a", phase="Inqueue")], b) == [-1]
    assert cycle("jobEnqueueable", [new.job("a", phase="Completed")], b) == [0]
    # Groups without minResources are let in unasked. They must not block one another.
    assert cycle("jobEnqueueable", [new.job("huge", gpu=4, phase="Inqueue")], b) == [0]
    a, b = (new.job(name, phase="Inqueue") for name in "ab")
    assert cycle("jobReady", [], a, a, b) == [True, True, False]
    assert cycle("jobReady", [], new.job("grown", gpu=1, held=4)) == [False]
