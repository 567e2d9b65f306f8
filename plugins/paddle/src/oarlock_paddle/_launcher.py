"""Paddle's own launcher, which by default can run only as a job's single replica.

From the trainers' variables, several launchers on one host each train alone, and ones that are
given DNS names never meet. The option `launcher` adds variables that outrank those.
"""

import re
from collections.abc import Sequence

from oarlock import JobSpec, Replica, RoleSpec
from oarlock_paddle._options import PaddleOptions

REFUSAL = (
    "the Paddle launcher works only in a job of one replica; "
    'run the script itself, as in "python train.py", with a replica per process'
)
# For a launcher inside a script, where validation cannot see it. Nothing else in Paddle reads
# this variable, and the launcher takes it for a number, so it fails at once with these words.
TRIPWIRE = {"PADDLE_ELASTIC_LEVEL": REFUSAL}

_LAUNCHER = re.compile(
    r"""
    -m\s*["']?paddle\.distributed\.(fleet\.)?launch\b
    | (^|[\s/;&|("'])fleetrun["']?(\s|$)
    """,
    re.VERBOSE,
)
_SERVERS = re.compile(r"\s--(servers|server_num|run_mode[=\s]+ps)\b")


def allows_launcher(spec: JobSpec) -> bool:
    alone = sum(role.bounds[1] for role in spec.roles.values()) == 1
    return alone or bool(PaddleOptions.of(spec).launcher)


def meeting(replica: Replica, trainers: Sequence[Replica]) -> dict[str, str]:
    """What brings several launchers together. A script that runs without one ignores these."""
    first = trainers[0]
    # A launcher serves the others only if the address is its own IP or 127.0.0.1.
    master = first.address() if replica.index else f"127.0.0.1:{first.ports['main']}"
    return {
        "PADDLE_JOB_ID": replica.job.id,
        "PADDLE_NNODES": str(len(trainers)),
        # It takes its master from the first of these, and only counts the distinct hosts.
        "DISTRIBUTED_TRAINER_ENDPOINTS": ",".join([master, *(peer.name for peer in trainers[1:])]),
    }


def runs_launcher(role: RoleSpec) -> bool:
    return bool(_LAUNCHER.search(command_text(role)))


def launches_pservers(role: RoleSpec) -> bool:
    return runs_launcher(role) and bool(_SERVERS.search(command_text(role)))


def command_text(role: RoleSpec) -> str:
    return role.command if isinstance(role.command, str) else " ".join(role.command or ())
