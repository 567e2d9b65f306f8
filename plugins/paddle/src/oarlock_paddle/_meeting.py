"""Notices collective trainers that end without ever having met."""

import re
from collections.abc import Mapping, Sequence
from posixpath import basename

from oarlock import Job, ReplicaState, RoleSpec
from oarlock_paddle._launcher import command_text
from oarlock_paddle._roles import PSERVER

# Runs in each Python of a trainer. It travels as text, as Oarlock need not be installed there.
_STARTUP = """\
import os, sys
noted, importing = set(), []

def note(fact):
    if fact not in noted:
        noted.add(fact)
        line = "%d %s" % (ATTEMPT, fact)
        try:
            with open(os.environ["OARLOCK_REPORT_FILE"]) as file:
                if line in file.read().splitlines():
                    return
        except Exception:
            pass
        report(line)

def watch(owner, name, fact):
    original = getattr(owner, name, None)
    if original is not None:
        def watched(*args, **kwargs):
            if not importing:
                note(fact)
            return original(*args, **kwargs)
        # As functools.wraps, whose import would cost every Python more than all of this code.
        for key in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
            if hasattr(original, key):
                setattr(watched, key, getattr(original, key))
        vars(watched).update(getattr(original, "__dict__", {}), __wrapped__=original)
        if owner is os:
            watched.__module__ = "os"  # where pickle will find it
            if original in os.supports_fd:
                os.supports_fd.add(watched)
        setattr(owner, name, watched)

def watch_paddle(paddle):
    watch(paddle.base.core, "create_or_get_global_tcp_store", "met")
    watch(paddle.base.core.TCPStore, "__init__", "met")
    watch(paddle.base.core.GlooParallelContext, "__init__", "met")
    watch(paddle.distributed.parallel_helper, "_set_parallel_ctx", "met")
    watch(type(paddle.distributed.fleet.fleet), "distributed_optimizer", "met")
    watch(paddle.optimizer.Optimizer, "__init__", "trained")
    watch(paddle.optimizer.AdamW, "__init__", "trained")  # it skips its base's

WATCHERS = {
    "paddle": watch_paddle,
    "socket": lambda module: (
        watch(module.socket, "connect", "reached out"), watch(module.socket, "accept", "met")
    ),
    "subprocess": lambda module: watch(module.Popen, "__init__", "reached out"),
}
for name in ("jax", "mpi4py", "torch", "zmq"):
    WATCHERS[name] = lambda module: note("reached out")

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in WATCHERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1:]
        later = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in later)), None)
        if spec and type(spec.loader).__name__ == "SourceFileLoader":
            def exec_module(module):
                del spec.loader.exec_module
                importing.append(name)
                try:
                    spec.loader.exec_module(module)
                finally:
                    importing.pop()
                attach(name, module)
            spec.loader.exec_module = exec_module
        elif spec:
            note("unobserved")
        return spec

def attach(name, module):
    try:
        WATCHERS.pop(name, id)(module)
    except Exception:
        note("unobserved")

sys.meta_path.insert(0, Finder())
for name in WATCHERS.keys() & sys.modules.keys():
    attach(name, sys.modules[name])
for name in ("system", "execv", "execve"):
    watch(os, name, "reached out")
note("started")
"""
_SKIPS_STARTUP = re.compile(
    r"PYTHONPATH(?!=\S*\$\{?PYTHONPATH)=|env -i|python\S* (-\w+ )*-\w?[IES]"
)


def startup(job: Job) -> str:
    several = PSERVER not in job.sizes and sum(job.sizes.values()) > 1
    return f"ATTEMPT = {job.attempt}\n{_STARTUP}" if several else ""


def warnings(
    job: Job, replicas: Sequence[ReplicaState], reports: Mapping[str, Sequence[str]]
) -> list[str]:
    """Only for a success: a trainer that waits for the others says so itself when it fails."""
    ever = {line.partition(" ")[2] for lines in reports.values() for line in lines}
    if ever & {"met", "unobserved"} or not all(
        replica.status == "succeeded" and _stayed_alone(job, replica, reports[replica.name])
        for replica in replicas
    ):
        return []
    return [
        (
            "the ranks never formed one process group: the script called neither "
            "paddle.distributed.init_parallel_env nor fleet.init, so each rank ran alone"
        )
    ]


def runs_only_python(role: RoleSpec) -> bool:
    """Whether the command is one Python, with no other program before or after it."""
    text = re.sub(r"^(cd \S+ && |exec |\w+=\S* )+", "", command_text(role))
    several = isinstance(role.command, str) and re.search(r"[;&|\n]", text.strip())
    return not several and bool(re.fullmatch(r"python[0-9.]*|.*\.py", basename(text.split(" ")[0])))


def _stayed_alone(job: Job, replica: ReplicaState, lines: Sequence[str]) -> bool:
    """A Python that did not train may only have prepared for a program that reports nothing."""
    role = job.spec.roles[replica.role]
    started, trained, reached_out = (
        f"{job.attempt} {fact}" in lines for fact in ("started", "trained", "reached out")
    )
    if _SKIPS_STARTUP.search(command_text(role)):
        return False
    return trained or (started and not reached_out and runs_only_python(role))
