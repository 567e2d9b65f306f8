"""Imports a job's `preload` modules once, and forks its Pythons from there.

A rank's Python starts as usual, and `choice` says whether it is to be forked. If so, it becomes a
`stub` that stands in for the rank. The `parent` has done the `imports`. For each stub it forks a
`reaper`, which forks the `rank` and looks after its tree.

Those modules run where Oarlock is not installed. They are joined into texts, share the text's
namespace, import only the standard library, and must run on Python 3.6.
"""

import functools
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from oarlock import InputError, JobSpec, RoleSpec

_PYTHON = re.compile(r"(.*/)?(python[\d.]*t?|torchrun|accelerate|deepspeed|fabric|[^/]+\.py)")
_PYTHON_VARIABLE = re.compile(r"\$\{?\w*PY(THON\w*)?\}?", re.IGNORECASE)
_SKIPS_STARTUP = re.compile(r"-[a-zA-Z]*[EIS][a-zA-Z]*")
_NOT_NEEDED = re.compile(
    r"^from (oarlock_inspect|typing)\S* import (\([^)]*\)|.*)\n", flags=re.MULTILINE
)
_MAX_BACKOFF = 300.0
_IDLE_MARGIN = 30.0

# A file in the working directory must not stand in for a standard module.
_OWN_PATH = "import sys; sys.path[:] = filter(None, sys.path)\n"
_START = """
if _sys.platform == "linux" and _sys.version_info >= (3, 6) and "_oarlock_forked" not in globals():
    _oarlock_preload = {{"SETTINGS": {settings!a}, "STARTUP_FILE": __file__}}
    exec(compile({choice!a}, "<oarlock>", "exec"), _oarlock_preload)
    if _oarlock_preload["chosen"]:
        _oarlock_preload["PARENT_SOURCE"] = {parent!a}
        exec(compile({stub!a}, "<oarlock>", "exec"), _oarlock_preload)
    del _oarlock_preload
"""


def check(spec: JobSpec) -> Sequence[str]:
    if sys.platform != "linux" and spec.runtime == "local":
        raise InputError("works only on Linux, where forking is safe", field="preload")
    problems = {name: _problem(role) for name, role in spec.roles.items()}
    found = [f"the command of {name} {problem}" for name, problem in problems.items() if problem]
    if len(found) == len(problems):
        fix = "write it as `python train.py` or `python -m module`, or leave out preload"
        raise InputError(f"{found[0]}; {fix}", field="preload")
    return [f"preload: {problem}, so it is not preloaded" for problem in found]


def source(spec: JobSpec) -> str:
    restarts = min(20, max(spec.max_restarts, spec.max_disruptions))
    pause = min(spec.restart_backoff * 2**restarts, max(spec.restart_backoff, _MAX_BACKOFF))
    settings = {
        "modules": [*spec.preload],
        "programs": sorted({name for role in spec.roles.values() for name in _programs(role)}),
        "idle_seconds": pause + spec.grace_period + _IDLE_MARGIN,
    }
    parent = _OWN_PATH + _bundle("messages", "ending", "imports", "rank", "reaper", "parent")
    stub = _bundle("messages", "stub") + "\nstand_in(chosen)\n"
    choice = _bundle("choice") + "\nchosen = choose()\n"
    return _START.format(settings=settings, choice=choice, stub=stub, parent=parent + "\nmain()\n")


def _words(role: RoleSpec) -> list[str]:
    """Of shell code too, roughly."""
    text = role.command if isinstance(role.command, str) else " ".join(role.command or ())
    return re.findall(r"""[^\s;&|()'"`=]+""", text)


def _problem(role: RoleSpec) -> str:
    words = _words(role)
    found = [n for n, w in enumerate(words) if _PYTHON.fullmatch(w) or _PYTHON_VARIABLE.match(w)]
    if not found:
        return "is not Python"
    flags = [_SKIPS_STARTUP.fullmatch("".join(words[n + 1 : n + 2])) for n in found]
    first = flags[0] if "python" in words[found[0]] else None
    if first and sum("python" in word for word in words) == 1:
        return f"has {first[0]}, with which Python skips Oarlock's start-up code"
    return ""


def _programs(role: RoleSpec) -> list[str]:
    """The scripts and modules that it names, and -c if it gives Python code."""
    words = _words(role)
    scripts = [word.rpartition("/")[2] for word in words if word.endswith(".py")]
    modules = [word for flag, word in itertools.pairwise(words) if flag == "-m"]
    code = re.search(r"python\S* (-\w+ )*-\w*c ", " ".join(words))
    return [*scripts, *modules, *(["-c"] if code else [])]


@functools.cache
def _bundle(*modules: str) -> str:
    texts = (Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in modules)
    return _NOT_NEEDED.sub("", "\n".join(["Any = NoReturn = object", *texts]))
