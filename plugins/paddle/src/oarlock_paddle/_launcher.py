"""Paddle's own launcher, which can run only as a job's single replica.

Several launchers on one host each train alone, and ones that are given DNS names never meet.
"""

import re

from oarlock import JobSpec, RoleSpec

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
    return sum(role.bounds[1] for role in spec.roles.values()) == 1


def runs_launcher(role: RoleSpec) -> bool:
    return bool(_LAUNCHER.search(_text(role)))


def launches_pservers(role: RoleSpec) -> bool:
    return runs_launcher(role) and bool(_SERVERS.search(_text(role)))


def _text(role: RoleSpec) -> str:
    return role.command if isinstance(role.command, str) else " ".join(role.command or ())
