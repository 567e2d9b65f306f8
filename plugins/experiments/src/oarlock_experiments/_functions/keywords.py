"""`Executor`'s keywords, and the job that they stand for."""

import difflib
import os
from collections.abc import Mapping
from typing import Any

from oarlock import InputError

_RESOURCES = ("cpu", "memory", "gpu")
_JOB_KEYS = (
    *("framework", "name", "queue", "priority", "runtime", "image", "expand", "env", "labels"),
    *("max_restarts", "timeout", "stall_timeout", "pending_timeout", "grace_period"),
    *("after", "after_any", "outputs", "warn_signal", "warn_before", "preload"),
    # These have no flag.
    *("annotations", "options", "working_dir", "max_disruptions", "restart_backoff"),
    "fatal_exit_codes",
)
KEYWORDS = (
    *(*_JOB_KEYS, *_RESOURCES, "replicas", "nnodes", "processes"),
    *("max_parallel", "snapshot", "python"),
)
_SYNONYMS = {"max_workers": "max_parallel", "nproc_per_node": "processes"}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """By their main names, without those that are None."""
    for name in given.keys() - {*KEYWORDS, *_SYNONYMS}:
        close = difflib.get_close_matches(name, KEYWORDS, n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        known = ", ".join(sorted(KEYWORDS))
        raise TypeError(f"Executor has no keyword {name!r}; {hint}(keywords: {known})")
    keywords = {name: value for name, value in given.items() if value is not None}
    for one, other in {**_SYNONYMS, "nnodes": "replicas"}.items():
        if one in keywords and other in keywords:
            raise TypeError(f"{one} and {other} mean the same; keep one")
    keywords = {
        _SYNONYMS.get(name, name): os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
    }
    limit, python = keywords.get("max_parallel", 1), keywords.get("python", "python")
    if type(limit) is not int or limit < 1:
        raise InputError(f"expected a whole number above 0, found {limit!r}", field="max_parallel")
    if not isinstance(keywords.get("snapshot", False), bool):
        raise InputError("expected True or False", field="snapshot")
    if not (python and isinstance(python, str | list | tuple)):
        raise InputError("expected a program, or a command as a list of words", field="python")
    return keywords


def job_keys(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: keywords[name] for name in _JOB_KEYS if name in keywords}


def role_overrides(keywords: Mapping[str, Any]) -> dict[str, Any]:
    overrides = {name: keywords[name] for name in ("replicas", "processes") if name in keywords}
    if resources := {name: keywords[name] for name in _RESOURCES if name in keywords}:
        overrides["resources"] = resources
    fewest, colon, most = str(keywords.get("nnodes", 1)).partition(":")
    if "nnodes" in keywords:
        overrides["replicas"] = most if colon else fewest
        overrides |= {"min_replicas": fewest, "max_replicas": most} if colon else {}
    # As on the command line, torchrun's words mean its framework.
    if {most or fewest, str(keywords.get("processes", 1))} != {"1"}:
        overrides["default_framework"] = "pytorch"
    return overrides
