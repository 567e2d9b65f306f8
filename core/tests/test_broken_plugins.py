"""Each deliberately broken plugin fails its suite, with a message that says what to fix."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.slow

SOUND = """
import dataclasses, random, shutil, uuid
import pydantic, pytest
from oarlock import *
from oarlock.testing import *
from oarlock._builtin.local.runtime import LocalRuntime

KIND = FrameworkVersion("Thing")

class JobBase(ReplicatedJob):
    framework = "x"
    roles = {"worker": Role(ports=["p"])}
    def environment(self, replica, peers):
        return {"X_ADDRESS": peers["worker"][0].address("p")}

class GangBase(GangScheduler):
    name = "x"
    def create_gang(self, job, pods):
        self.runtime.create(KIND, {"metadata": {"name": job.id}})
        return Gang(name=job.id)
    def bind_pod_to_gang(self, job, pod, gang):
        return dataclasses.replace(pod, labels={**pod.labels, "gang": gang.name})
    def get_gang(self, job):
        return Gang(name=job.id) if self.runtime.get(KIND, job.id) else None
    def delete_gang(self, job):
        self.runtime.delete(KIND, job.id)

class QueueBase(QueueInterface):
    name, framework_version = "x", KIND
    def create(self, queue):
        self.runtime.create(KIND, {"metadata": {"name": queue.name}, "state": "open"})
    def update(self, queue):
        self.runtime.patch(KIND, queue.name, {"state": queue.state})
        self.runtime.notify("queue", queue.name)
    def delete(self, queue):
        self.runtime.delete(KIND, queue.name)
    def get_state(self, queue):
        return (self.runtime.get(KIND, queue.name) or {"state": "unavailable"})["state"]

class PolicyBase(Policy):
    name = "x"
    def predicate(self, task, node):
        return Refusal("no GPU") if task.request.gpu > node.total.gpu else None

RuntimeBase = LocalRuntime
"""


def env(body):
    return f"def environment(self, replica, peers): return {body}"


# The suite, the part that replaces a sound plugin's, the test that finds it, and its advice.
BROKEN = [
    ("Job", env("{'A': 'localhost'}"), "addresses", "A=localhost has a hard-coded host"),
    ("Job", env("{'X_HOST': replica.job.id + '-0'}"), "addresses", "has a hard-coded host"),
    ("Job", env("{'X_PORT': '29500'}"), "addresses", "declare it in Role(ports=...)"),
    ("Job", env("{'A': replica.host + ':80'}"), "addresses", "has a hard-coded port"),
    ("Job", env("{'RUN': uuid.uuid4().hex}"), "submit_can", "differs between calls (RUN)"),
    ("Job", env("{'A': peers['worker'][1].host}"), "one_replica", "use len(peers[role])"),
    (
        "Job",
        "def stop(self, job, force=False): self.runtime.list_pods(job)[0]",
        "stop_before",
        "make that a no-op",
    ),
    (
        "Job",
        "def delete(self, job): del self.runtime._cluster._addresses[job.id, 1]",
        "stop_ends",
        "deleting what is gone",
    ),
    ("Job", "def add_event_listener(self, *_): pass", "listeners", "called with the job's id"),
    ("Job", "def succeeded(self, job, replicas): return True", "success", "check the success rule"),
    (
        "Job",
        "def configure(self, s): return s.model_copy(update={'name': s.name + 'x'})",
        "prepare",
        "only once",
    ),
    (
        "Job",
        "def get_status(self, job): return vars(self).setdefault('s', super().get_status(job))",
        "success",
        "events get lost",
    ),
    (
        "Job",
        "class job_options_model(pydantic.BaseModel): x: int = 1",
        "its_options",
        "ignore a misspelt key",
    ),
    (
        "Gang",
        "def create_gang(self, job, pods): return Gang(name=uuid.uuid4().hex)",
        "create_can",
        "name it after the job",
    ),
    (
        "Gang",
        "def delete_gang(self, job): self.runtime.patch(KIND, job.id, {})",
        "delete_before",
        "deleting none is no error",
    ),
    ("Gang", "def delete_gang(self, job): pass", "delete_removes", "hold its quota for ever"),
    (
        "Gang",
        "def bind_pod_to_gang(self, j, pod, g): pod.labels['g'] = g.name; return pod",
        "binding",
        "use dataclasses.replace",
    ),
    (
        "Gang",
        "def bind_pod_to_gang(self, j, pod, g): return dataclasses.replace(pod, labels={})",
        "binding",
        "do not replace them",
    ),
    ("Gang", "def scheduler_name(self): return 'mine'", "binding", "what scheduler_name() returns"),
    (
        "Queue",
        "def create(self, q): super().delete(q); super().create(q)",
        "create_can",
        "leave a queue that exists",
    ),
    (
        "Queue",
        "def delete(self, q): self.runtime.patch(KIND, q.name, {}); super().delete(q)",
        "deleting",
        "what is gone must be no error",
    ),
    (
        "Queue",
        "def update(self, q): self.runtime.patch(KIND, q.name, {'state': q.state})",
        "listeners",
        "self.runtime.notify",
    ),
    (
        "Queue",
        "def get_state(self, q): return vars(self).setdefault('s', super().get_state(q))",
        "a_change_is",
        "read it afresh",
    ),
    (
        "Policy",
        "def predicate(self, task, node): return True",
        "answers_have",
        "return None, or a Refusal",
    ),
    (
        "Policy",
        "def predicate(self, task, node): task.request['gpu']",
        "answers_have",
        "cope with absent resources",
    ),
    (
        "Policy",
        "def prioritize(self, t, nodes): return {n.name: random.random() for n in nodes}",
        "the_same",
        "use no chance",
    ),
    (
        "Policy",
        "def prioritize(self, t, nodes): return {'other': 1}",
        "answers_have",
        "the given nodes' names",
    ),
    (
        "Policy",
        "def preemptable(self, t, evictees): return [t]",
        "answers_have",
        "the given evictees",
    ),
    (
        "Policy",
        "def prioritize(self, t, nodes): nodes.reverse(); return {}",
        "answers_have",
        "changed its arguments",
    ),
    (
        "Policy",
        "def prioritise(self, t, nodes): return {}",
        "it_overrides",
        "did you mean prioritize?",
    ),
    (
        "Runtime",
        "def allot(self, job, p): return dict.fromkeys('ab', Address('h', {'a': 1, 'b': 2}))",
        "addresses",
        "hard-coded or shared",
    ),
    (
        "Runtime",
        "def allot(self, job, p): self.release(job); return super().allot(job, p)",
        "addresses",
        "allot differs between calls",
    ),
    (
        "Runtime",
        "def stop_pods(self, job, force=False): self.list_pods(job)[0]",
        "stop_before",
        "before it has started",
    ),
    (
        "Runtime",
        "def start_listener(self, *_): pass",
        "listeners",
        "must call notify('task', job.id)",
    ),
    (
        "Runtime",
        "def release(self, job): shutil.rmtree(job.folder)",
        "exits_are",
        "after release the log must",
    ),
    (
        "Runtime",
        "def create_pods(self, j, p): shutil.rmtree(j.folder); super().create_pods(j, p)",
        "no_replica",
        "started a replica again",
    ),
    (
        "Runtime",
        "def delete(self, kind, name): self.patch(kind, name, {}); super().delete(kind, name)",
        "objects",
        "what is gone must be no error",
    ),
]


def run_suites(folder, source, selection):
    """The failure message of each test that failed, by class."""
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--junitxml=out.xml", "-k", selection]
    subprocess.run([*command, "-p", "no:hypothesispytest"], cwd=folder, capture_output=True)
    results = {}
    for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
        messages = results.setdefault(case.get("classname").rpartition(".")[2], [])
        messages += [problem.get("message") for problem in case]
    return results


def suite(name, kind, part="pass"):
    # A wait that must time out is kept short; the sound plugins answer at once.
    patience = 5 if kind == "Runtime" else 0.1
    return (
        f"class {name}Plugin({kind}Base):\n    {part}\n"
        f"class Test{name}({kind}Conformance):\n"
        f"    plugin, installed, patience = {name}Plugin, False, {patience}\n"
    )


@pytest.mark.parametrize("kind", ["Job", "Gang", "Queue", "Policy", "Runtime"])
def test_each_fault_is_found_and_explained(tmp_path, kind):
    cases = {f"Case{n}x": case for n, case in enumerate(BROKEN) if case[0] == kind}
    source = SOUND + "".join(suite(name, kind, case[1]) for name, case in cases.items())
    selection = [f"(Test{name} and test_{case[2]})" for name, case in cases.items()]
    if kind != "Runtime":  # the sound one is the local runtime, which has its own run
        source += suite("Sound", kind)
        selection.append("TestSound")
    results = run_suites(tmp_path, source, " or ".join(selection))
    assert results.pop("TestSound", []) == []
    advice = {name: " ".join(results[f"Test{name}"]) for name in cases}
    assert {case[1]: advice[n] for n, case in cases.items() if case[3] not in advice[n]} == {}


def test_heavy_imports_and_a_missing_entry_point_are_found(tmp_path):
    (tmp_path / "torch.py").write_text("")
    source = f"import torch\n{SOUND}{suite('It', 'Job')}    installed = True\n"
    entry_point, imports = run_suites(tmp_path, source, "discovery or entry_point")["TestIt"]
    assert "[project.entry-points.oarlock]" in entry_point
    assert ("torch" in imports, "move those imports" in imports) == (True, True)
