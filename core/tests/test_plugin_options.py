"""A plugin's own options: validated by its models, and shown in the schemas."""

import json
import tomllib

import jsonschema
import pytest

from scratch import ROOT

PLUGIN = """
import oarlock

class Site(oarlock.Options):
    prefix: str = ""

class PerJob(oarlock.Options):
    depth: oarlock.Integer = 1
    patience: oarlock.Duration = 0

class Toy(oarlock.ReplicatedJob):
    framework = "toy"
    options_model, job_options_model, role_options_model = Site, PerJob, PerJob

    def environment(self, replica, peers):
        own = PerJob.model_validate(replica.job.spec.options.get("toy", {}))
        return {"TOY": f"{self.options.prefix}{own.depth}"}

class Cap(oarlock.Policy):
    name = "cap"
    class options_model(oarlock.Options):
        most: int

oarlock_jobs = oarlock.hookimpl(lambda: [Toy])
oarlock_policies = oarlock.hookimpl(lambda: [Cap])
"""
JOB = 'framework = "toy"\nroles.w.command = "printenv TOY"\n'


def test_options_reach_the_plugin_and_bad_ones_are_refused(oarlock):
    env = oarlock.install("toy", PLUGIN)
    oarlock.configure('[options.toy]\nprefix = "site-"')
    job = oarlock.write("job.toml", JOB + "options.toy.depth = 3")
    assert oarlock("run", job, env=env).stdout == "site-3\n"
    bad = oarlock.write("bad.toml", JOB + 'roles.w.options.toy.depth = "deep"')
    assert "bad.toml: roles.w.options.toy.depth: " in oarlock("run", bad, env=env, status=2).stderr
    oarlock.configure("[options.toy]\nprefx = 1")
    refusal = oarlock("run", job, env=env, status=2).stderr
    assert "config.toml: options.toy.prefx: unknown key; did you mean 'prefix'" in refusal


CASES = {
    "job": (
        [
            JOB + 'options.toy = { depth = 2, patience = "1m" }\nx-anchor = 1\npriority = "high"',
            JOB + 'roles.w.resources = { cpu = 0.5, "a.io/b" = 1 }\nenv = { A = true }',
            *(path.read_text() for path in ROOT.glob("examples/*/*.toml")),
        ],
        [
            JOB + "options.toy.dept = 2",
            JOB + "options.nosuch = {}",
            JOB + "roles.w.replicas = 0",
            JOB + "roles.w.options.toy.depth = []",
            JOB + "roles.w.resources.gpus = 1",
            JOB + "max_restart = 1",
            JOB.replace("toy", "nosuch"),
        ],
    ),
    "config": (
        [
            'policies.cap.most = 1\noptions.toy.prefix = "x"\nqueues.q.max.gpu = 1',
            "runtimes.local.capacity.gpu = 1",
            'runtimes.b = { type = "local", gang_scheduler = "none" }',
        ],
        [
            "policies.cap = {}",
            "policies.nosuch = {}",
            "options.toy.prefx = 1",
            'runtimes.b = { type = "local", namespace = "x" }',
            "runtimes.b.capacity.gpu = 1",
            'runtimes.local.gang_scheduler = "nosuch"',
        ],
    ),
}


@pytest.mark.parametrize("of", CASES)
def test_the_schemas_judge_as_oarlock_does(oarlock, of):
    schema = json.loads(oarlock("schema", of, env=oarlock.install("toy", PLUGIN)).stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator, (good, bad) = jsonschema.Draft202012Validator(schema), CASES[of]
    for text in good:
        validator.validate(tomllib.loads(text))
    assert [text for text in bad if validator.is_valid(tomllib.loads(text))] == []
