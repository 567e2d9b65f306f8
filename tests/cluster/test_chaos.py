"""A quick chaos round with real pods; benchmarks/subjects/chaos.py has the long one."""

from chaos import Round


def test_the_guarantees_hold_while_commands_and_controllers_are_killed(oarlock, lab):
    chaos = Round(oarlock, seed=1, lab=lab)
    assert chaos.run(kills=12) == []
    assert chaos.kills.keys() == {"command", "controller"}
    assert {job.gang_scheduler for job in chaos.jobs} == {"placement"}
    assert chaos.audit.shortfalls
