"""What is shipped to each replica."""

import json

from oarlock import Replica
from oarlock_mpi import rsh
from oarlock_mpi._bundle import RSH, bundle, python_script
from oarlock_mpi._options import options
from oarlock_mpi._roles import launcher_is_worker
from oarlock_mpi.rsh._wire import SECRET_FILE, SERVERS_FILE

START = "mpi-start"
_PROGRAM = "oarlock_mpi.py"
_MODULES = (
    *("job", "processes", "hosts", "calls", "mpirun", "variables", "hydra", "agent", "rank"),
    *("output", "ranks", "node", "launch", "leader", "main"),
)


def files(replica: Replica) -> dict[str, str]:
    shipped = rsh.files(replica, [*replica.peers["launcher"], *replica.peers["worker"]])
    programs = ("start", "ssh", "rank", "hydra")
    return {
        **{name: shipped[name] for name in (SECRET_FILE, SERVERS_FILE)},
        **{f"mpi-{name}": python_script(_PROGRAM, name, '"$0"') for name in programs},
        _PROGRAM: program(),
        "mpi.json": json.dumps(_settings(replica)),
    }


def program() -> str:
    return bundle(*RSH, *(f"_replica/{name}" for name in _MODULES)) + "\nmain()\n"


def python_startup() -> str:
    return bundle("_startup") + "\n_watch_mpi4py()\n"


def _settings(replica: Replica) -> dict[str, object]:
    spec = replica.job.spec
    chosen, slots = options(spec), {name: role.processes for name, role in spec.roles.items()}
    launcher, worker = spec.roles.get("launcher"), spec.roles.get("worker")
    if not launcher_is_worker(spec):
        slots["launcher"] = 0
    passed_on = []
    if launcher and worker and chosen.implementation == "mpich":
        own = launcher.env.keys() - worker.env.keys()
        passed_on = sorted(name for name in own if not name.endswith("_VISIBLE_DEVICES"))
    return {
        **chosen.model_dump(),
        "run": "once" if launcher and chosen.run == "auto" else chosen.run,
        "slots": slots,
        "passed_on": passed_on,
        "grace_period": spec.grace_period,
        "warn_signal": spec.warn_signal,
    }
