"""Admission outlives a policy's odd answers."""

from types import SimpleNamespace

import pytest

from oarlock import Policy, Refusal, hookimpl
from oarlock.testing import Simulation


def unprintable(*_):
    raise ValueError("no \udc80")


@pytest.mark.parametrize(
    ("verb", "answer", "reason"),
    [
        ("job_enqueueable", lambda *_: Refusal("no \udc80"), "policy odd: no \\udc80"),
        ("job_ready", unprintable, "ValueError: no \\udc80"),
        ("job_ready", lambda *_: Refusal("x" * 100_000), "policy odd: xxx"),
    ],
)
def test_a_reason_is_short_and_printable(tmp_path, verb, answer, reason):
    odd = type("Odd", (Policy,), {"name": "odd", verb: answer})
    plugin = SimpleNamespace(oarlock_policies=hookimpl(lambda: [odd]))
    sim = Simulation(tmp_path, "[policies.odd]", [plugin])
    try:
        job = sim.client.submit({"roles": {"worker": {"command": "x"}}}).id
        sim.settle()
        said = sim.client.status(job).reason
    finally:
        sim.close()
    assert reason in said
    assert len(said) < 2000
