"""Applies flags, or a client's keywords, to a job."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oarlock._contracts.commands import inline_code_at, is_shell, words_of
from oarlock._host.host import Host
from oarlock._host.submission.scripts import give_arguments
from oarlock._model.errors import InputError
from oarlock._model.options import parse_options
from oarlock._model.queue import DEFAULT_QUEUE
from oarlock._model.resources import Resources
from oarlock._model.spec import JobSpec

_MAIN_ROLE_KEYS = ("replicas", "min_replicas", "max_replicas", "processes")
ROLE_KEYS = (*_MAIN_ROLE_KEYS, "resources")
_MERGED = ("env", "labels", "annotations", "after", "after_any", "outputs")
ALL_GPUS = "all"
ONE_PER_GPU = ("gpu", "auto")
# Steps around the program that a job is about, which its arguments cannot be meant for.
_CHORES = re.compile(
    r"(\w+=\S*\s*)*((\.|cd|conda|cp|date|echo|export|ls|mkdir|module|mv|pip|rm|set|sleep|source"
    r"|touch|true|ulimit|unset)(\s.*)?)?"
)


def override(
    host: Host | None,
    spec: JobSpec,
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
    count_gpus: Callable[[JobSpec], int] | None = None,
) -> JobSpec:
    """Besides keys: `arguments` for its command, and a `default_framework` if it names none.

    `count_gpus` says how many a machine of the job's runtime has.
    """
    if not overrides:
        return spec
    keys = spec.model_dump()
    for key, value in overrides.items():
        if key in ("env", "labels", "annotations"):
            keys[key] = {**keys[key], **value}
        elif key in ("after", "after_any", "outputs"):
            keys[key] = [
                *dict.fromkeys([*keys[key], *([value] if isinstance(value, str) else value)])
            ]
        elif key == "sweep" and keys[key] and isinstance(value, Mapping):
            keys[key] = _merged_sweep(keys[key], value)
        elif key == "default_framework":
            keys |= {} if "framework" in spec.model_fields_set else {"framework": value}
        elif key not in (*ROLE_KEYS, "arguments"):
            keys[key] = value
    _settle_queue(host, spec, keys, overrides, warn)
    resources, main = dict(overrides.get("resources") or {}), _main_role(spec, overrides)
    per_gpu = overrides.get("processes") in ONE_PER_GPU
    if per_gpu and not keys["roles"][main]["resources"].get("gpu"):
        resources.setdefault("gpu", ALL_GPUS)
    if count_gpus and str(resources.get("gpu")).lower() == ALL_GPUS:
        resources["gpu"] = count_gpus(parse_options(JobSpec, keys))
        if not resources["gpu"]:
            field = "processes" if per_gpu else "resources.gpu"
            raise InputError("stands for all GPUs, and there are none to be had", field=field)
    for name, role in keys["roles"].items():
        role["resources"] |= Resources(resources).quantities()
        role["env"] = {k: v for k, v in role["env"].items() if k not in overrides.get("env", ())}
        if "image" in overrides:
            role["image"] = None
        if name == main:
            role |= {key: overrides[key] for key in _MAIN_ROLE_KEYS if key in overrides}
            role |= {"processes": role["resources"]["gpu"]} if per_gpu else {}
    if (arguments := overrides.get("arguments")) and not give_arguments(keys, arguments):
        _append(keys["roles"], arguments, warn)
    return parse_options(JobSpec, keys)


def check_overrides(overrides: Mapping[str, Any]) -> JobSpec:
    """Refuse what is wrong whatever the job. Returns a job that has only these keys."""
    role = {key: value for key, value in overrides.items() if key in ROLE_KEYS}
    keys = {key: value for key, value in overrides.items() if key not in ROLE_KEYS}
    if role.get("processes") in ONE_PER_GPU:
        del role["processes"]
    resources = role.get("resources")
    if isinstance(resources, Mapping) and str(resources.get("gpu")).lower() == ALL_GPUS:
        role["resources"] = {**resources, "gpu": 1}
    if arguments := keys.pop("arguments", None):
        role["command"] = ["program", *arguments] if isinstance(arguments, list | tuple) else 0
    keys.setdefault("framework", keys.pop("default_framework", "command"))
    for key in [key for key in _MERGED if keys.get(key, ()) is None] + [*keys.keys() & {"roles"}]:
        raise InputError("cannot be replaced; leave it out", field=key)
    return parse_options(JobSpec, {**keys, "roles": {"worker": role}})


def _merged_sweep(table: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter that is given again gets new values, and the others stay."""
    merged = {**table, **changes}
    for key, new in changes.items():
        if isinstance(new, Mapping) and isinstance(table.get(key), Mapping):
            merged[key] = {**table[key], **new}
    return merged


def _settle_queue(
    host: Host | None,
    spec: JobSpec,
    keys: dict[str, Any],
    overrides: Mapping[str, Any],
    warn: Callable[[str], None],
) -> None:
    if "queue" in overrides and "runtime" not in overrides and keys["queue"] != DEFAULT_QUEUE:
        keys["runtime"] = None
    elif host and "runtime" in overrides and "queue" not in overrides:
        runtimes = {queue.runtime for queue in host.queues.settings() if queue.name == spec.queue}
        if runtimes and keys["runtime"] not in runtimes and keys["runtime"] in host.config.runtimes:
            warn(
                f"queue {spec.queue} belongs to runtime {min(runtimes)}; "
                f"using the default queue of {keys['runtime']} instead"
            )
            keys["queue"] = None


def _main_role(spec: JobSpec, overrides: Mapping[str, Any]) -> str | None:
    """The role that an override of `replicas` or `processes` means."""
    if len(spec.roles) == 1:
        return next(iter(spec.roles))
    if "worker" not in spec.roles and overrides.keys() & _MAIN_ROLE_KEYS:
        raise InputError("has several roles and no worker; set their sizes there", field="roles")
    return "worker"


def _append(
    roles: dict[str, dict[str, Any]], arguments: Sequence[str], warn: Callable[[str], None]
) -> None:
    if len(roles) > 1:
        message = "has several, so the arguments after -- could be for any; put them in the file"
        raise InputError(message, field="roles")
    [(name, role)] = roles.items()
    command, where = role["command"], f"roles.{name}.command"
    if command is None:
        raise InputError("is left to the image, so nothing can be added to it", field=where)
    if isinstance(command, str):
        role["command"] = _extended(command, arguments, where, warn)
    elif not _loses_arguments(command):
        role["command"] = (*command, *arguments)
    elif inline_code_at(command) == len(command) - 1:
        role["command"] = (*command[:-1], _extended(command[-1], arguments, where, warn))
    else:
        raise _unclear(where)


def _loses_arguments(words: Sequence[str]) -> bool:
    """What follows a shell's script only becomes $0, $1 and so on."""
    at = inline_code_at(words)
    if at is None or not any(map(is_shell, words[:at])):
        return False
    return not (re.search(r"\$\{?[@*]", words[at]) and at < len(words) - 1)


def _extended(
    script: str, arguments: Sequence[str], where: str, warn: Callable[[str], None]
) -> str:
    script = script.rstrip()
    # With quoted text blanked out, so that only the shell's own operators remain.
    quoted = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^()]*\)"""
    blanked = re.sub(quoted, lambda match: "x" * len(match[0]), script, flags=re.DOTALL)
    *earlier, last = re.split(r"&&|[;\n]", blanked)
    last, written = last.strip(), script[len(script) - len(last) :].strip()
    others = [step for step in earlier if not _CHORES.fullmatch(re.sub("#.*", "", step).strip())]
    if (
        re.search(r"\||(^|\s)#|[&)}]$|^$|^(done|fi|esac|wait|exit)\b", last)
        or "<<" in blanked
        or _loses_arguments(words_of(written))
        or (others and _CHORES.fullmatch(last))
    ):
        raise _unclear(where)
    if others:
        warn(f"{where}: has several steps, and the arguments go to the last: {written}")
    return f"{script} {shlex.join(arguments)}"


def _unclear(where: str) -> InputError:
    message = "does not end in the program that the arguments after -- are for"
    return InputError(f"{message}; put them in the file", field=where)
