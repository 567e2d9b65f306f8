"""Turns a batch script into a job."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from oarlock import InputError, Source
from oarlock_manifests._sbatch import _values
from oarlock_manifests._sbatch._directives import Directive, Directives, hint_for, shown
from oarlock_manifests._sbatch._size import Size

MAX_SCRIPT_BYTES = 128 << 10
_MAX_MINUTES = 3650 * 24 * 60
_MAX_LISTED_INDEXES = 256
_WARN_SIGNALS = ("USR1", "USR2", "URG", "XCPU", "ALRM")
_SLURM_KEYS = ("partition", "account", "qos", "constraint")
_REFUSED = {
    **dict.fromkeys(("help", "usage", "version", "test-only"), "sbatch would run nothing"),
    **dict.fromkeys(("wrap", "external"), "the script itself would not be run"),
    **dict.fromkeys(("uid", "gid"), "a job runs as whoever submits it"),
    "export-file": "write --export, or set the variables in the script",
    "input": "redirect the input in the script, as with `exec < FILE`",
}
_LEFT_OUT = {
    **dict.fromkeys(("parsable", "quiet", "verbose"), "`oarlock submit` prints only the job's id"),
    "wait": "`oarlock run` waits for a job, and `submit` does not",
    "clusters": "choose the cluster with --runtime",
    "no-kill": "a job that loses a node starts again",
}
# Other schedulers' directives, which sbatch reads too, and those of them that it must not lose.
_FOREIGN = re.compile(r"(?m)^#(?:PBS|BSUB)[ \t]+-.*")
_FOREIGN_REQUESTS = re.compile(r"#PBS.*\s-[ltJvW]|#BSUB.*\s-[nWM]")


def job_of(source: Source, warn: Callable[[str], None]) -> dict[str, Any]:
    _check_script(source)
    warnings: list[str] = []
    directives = Directives(source.text, warnings.append)
    _check_foreign(source.text, directives, warnings.append)
    job = _Job(source, directives).finish()
    for warning in warnings:
        warn(warning)
    return job


def _check_script(source: Source) -> None:
    text = source.text
    if len(text.encode()) > MAX_SCRIPT_BYTES:
        raise InputError("is over the 128 KiB of a batch script; move a part into another file")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError("has a NUL character, which sbatch refuses", field=f"line {line}")
    python = source.name.endswith(".py")
    plainly = shlex.join(["python" if python else "bash", source.name])
    otherwise = f"to run it and ignore its #SBATCH lines, write: -- {plainly}"
    first = re.search(r"(?m)^#(SBATCH|SLURM)", text)
    before = re.sub(r"(?m)^[ \t]*+#.*", "", text[: first.start()]) if first else ""
    if "<<" in before or (python and len(re.findall("'''|\"\"\"", before)) % 2):
        raise InputError(f"is no batch script itself, but seems to write one; {otherwise}")
    if not re.match(r"#![ \t]*\S", text):
        example = "#!/usr/bin/env python3" if python else "#!/bin/bash"
        message = f"is a Slurm script, so its very first line must be one like {example}"
        raise InputError(f"{message}; {otherwise}")


def _check_foreign(text: str, directives: Directives, warn: Callable[[str], None]) -> None:
    if directives.take("ignore-pbs") or not (lines := _FOREIGN.findall(text)):
        return
    for line in filter(_FOREIGN_REQUESTS.match, lines):
        raise InputError(
            f"sbatch would let {shown(line)} override the #SBATCH lines; write it as one of "
            "those, or add #SBATCH --ignore-pbs"
        )
    warn(f"{', '.join(map(shown, lines[:5]))}: left out, as only #SBATCH lines are read")


class _Job:
    def __init__(self, source: Source, directives: Directives) -> None:
        self._source, self._directives = source, directives
        self._keys: dict[str, Any] = {}
        self._env: dict[str, str] = {}
        self._batch: dict[str, Any] = {}
        self._slurm: dict[str, Any] = {}
        self._for_slurm: list[Directive] = []

    def finish(self) -> dict[str, Any]:
        size = Size(self._directives)
        self._read_name()
        self._read_signal(self._read_time())
        self._read_queueing()
        self._read_files()
        self._read_export()
        self._read_array()
        self._read_dependencies()
        self._read_placement()
        self._read_rest()
        further = sorted({*size.for_slurm, *self._for_slurm}, key=lambda d: (d.line, d.name))
        slurm = self._slurm | {"gpu_type": size.gpu_type, "sbatch": [d.argument for d in further]}
        sized = _given(size.options)
        # So that the framework can tell when flags have made these out of date.
        if size.for_slurm or sized.keys() & {"ntasks", "spread"} or "--time=0" in slurm["sbatch"]:
            sized["written_size"] = size.written
        script = {"arguments": [], "script": self._source.text}
        options = {
            "slurm": _given(slurm),
            "sbatch": sized | self._batch | script,
        }
        more = {"env": self._env, "options": _given(options), "roles": {"worker": size.role}}
        return self._keys | _given(more)

    def _text(self, name: str) -> str:
        """Of an option that takes any text."""
        if directive := self._directives.take(name):
            self._check_literal(directive)
        return directive.text if directive else ""

    def _check_literal(self, directive: Directive) -> None:
        if re.search(r"[\x00-\x1f\x7f]", directive.text) and directive.name != "export":
            raise directive.error("has a control character; remove it")
        if hint := hint_for(directive.text):
            self._directives.warn(directive, f"{shown(directive.text)} is taken as it is; {hint}")

    def _read_name(self) -> None:
        path, given = self._source.path, self._text("job-name")
        name = given.strip()[:240] or (path.stem if path else "sbatch")
        self._keys |= {"name": name, "framework": "sbatch"}
        in_slurm = given or (path.name if path else name)
        if in_slurm != name or "array" in self._directives:
            self._batch["job_name"] = in_slurm

    def _read_time(self) -> int:
        """In seconds; 0 is no limit."""
        directive = self._directives.peek("time")
        if minutes := self._directives.value("time", _values.minutes):
            self._keys["timeout"] = _duration(min(minutes, _MAX_MINUTES) * 60)
        elif directive:  # or Slurm would apply the partition's default
            self._for_slurm.append(Directive("time", "0", directive.line))
        return (minutes or 0) * 60

    def _read_signal(self, limit: int) -> None:
        directive = self._directives.peek("signal")
        if not (directive and (signal := self._directives.value("signal", _values.signal))):
            return
        lead = _duration(max(1, signal.seconds))
        if signal.name in _WARN_SIGNALS:
            self._keys |= {"warn_signal": signal.name, "warn_before": lead}
            if 0 < limit <= signal.seconds:
                del self._keys["warn_before"]
                message = "would come at the start, so it comes at most a minute before the limit"
                self._directives.warn(directive, message)
            self._batch |= _given({"signal_script": signal.shell_only})
        elif signal.name == "TERM":
            self._keys["grace_period"] = lead
            self._directives.warn(directive, f"TERM comes at the time limit, and KILL {lead} later")
        else:
            message = f"is left out, as {signal.name} cannot warn a job; use USR1, USR2 or TERM"
            self._directives.warn(directive, message)

    def _read_queueing(self) -> None:
        on, off = self._directives.take("requeue"), self._directives.take("no-requeue")
        if off and not (on and on.line > off.line):
            self._keys["max_disruptions"] = 0
        if self._directives.take("hold"):
            self._keys["suspend"] = True

    def _read_files(self) -> None:
        self._batch |= _given({name: self._text(name) for name in ("chdir", "output", "error")})
        if (stdin := self._directives.peek("input")) and stdin.text.lower() in (
            "/dev/null",
            "none",
        ):
            self._directives.take("input")
        if not (mode := self._directives.take("open-mode")):
            return
        if (letter := mode.text[:1].lower()) not in ("a", "t"):
            raise mode.error(f"{shown(mode.text)} is not valid; write append or truncate")
        files = [self._batch[name] for name in ("output", "error") if name in self._batch]
        if files and (letter == "t" or not all(re.search(r"%\d*[jJA]", file) for file in files)):
            message = "is left out: a new job replaces its output files, and a restart adds to them"
            self._directives.warn(mode, message)

    def _read_export(self) -> None:
        if not (directive := self._directives.take("export")) or not directive.text:
            return
        self._check_literal(directive)
        names = []
        # Commas inside quotes do not separate.
        for item in re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", directive.text):
            name, equals, value = item.partition("=")
            if not re.fullmatch(r"[^\s\x00-\x1f]+", name):
                raise directive.error(f"{shown(item)} is not NAME or NAME=VALUE")
            if equals:
                self._env[name] = value
            else:
                names.append(name)
        if "ALL" not in map(str.upper, names):
            self._batch["export"] = [name for name in names if name.upper() not in ("NONE", "NIL")]

    def _read_array(self) -> None:
        if not ((directive := self._directives.take("array")) and directive.text):
            return
        indexes, step, limit = directive.parse(_values.array)
        name = "index"
        while any(f"{{{name}}}" in value for value in self._env.values()):
            name += "_"
        values: list[int] | str = indexes
        if _MAX_LISTED_INDEXES < len(indexes) == indexes[-1] - indexes[0] + 1:
            values = f"{indexes[0]}..{indexes[-1]}"
        self._keys["sweep"] = _given({"grid": {name: values}, "max_parallel": limit})
        numbers = {"COUNT": len(indexes), "MIN": indexes[0], "MAX": indexes[-1], "STEP": step}
        for key, value in {"ID": f"{{{name}}}", **numbers}.items():
            self._env[f"SLURM_ARRAY_TASK_{key}"] = str(value)

    def _read_dependencies(self) -> None:
        """Numbers are Slurm's jobs, and other words are Oarlock's."""
        if not (directive := self._directives.take("dependency")):
            return
        slurms, either = [], "?" in directive.text
        for item in filter(None, re.split("[,?]", directive.text)):
            kind, *jobs = item.split(":")
            kind = kind.lower()
            if kind == "singleton":
                if "sweep" in self._keys:
                    self._keys["sweep"]["max_parallel"] = 1
                message = "singleton does not wait for earlier jobs of this name; pass --after-any"
                self._directives.warn(directive, message)
            elif re.fullmatch(r"(?i)(after\w*:)?[0-9][0-9_+*:]*", item):
                slurms.append(item)
            elif kind in ("afterok", "afterany") and jobs and all(jobs) and not either:
                if hint := hint_for(item):
                    raise directive.error(f"{shown(item)} names no job; {hint}, or pass --after")
                key = "after" if kind == "afterok" else "after_any"
                self._keys[key] = [*self._keys.get(key, ()), *jobs]
            else:
                advice = hint_for(item) or "write one like afterok:1234 or afterany:NAME"
                raise directive.error(f"{shown(item)} is not valid; {advice}")
        if slurms:
            text = ("?" if either else ",").join(slurms)
            self._for_slurm.append(Directive("dependency", text, directive.line))

    def _read_placement(self) -> None:
        for name in _SLURM_KEYS:
            if (directive := self._directives.peek(name)) and directive.text.strip()[:1] == "-":
                raise directive.error("needs a value")
            self._slurm[name] = self._text(name).strip()
        if exclusive := self._directives.peek("exclusive"):
            if "oversubscribe" in self._directives:
                raise exclusive.error("cannot be given with --oversubscribe; keep one")
            if exclusive.value is None:
                self._slurm["exclusive"] = bool(self._directives.take("exclusive"))
        if image := self._text("container-image"):
            # Pyxis writes REGISTRY#IMAGE, and perhaps a scheme.
            self._keys["image"] = re.sub("^docker://", "", image).replace("#", "/", 1)

    def _read_rest(self) -> None:
        for directive in self._directives.rest():
            if directive.name in _REFUSED:
                raise directive.error(f"cannot be given; {_REFUSED[directive.name]}")
            if directive.name in _LEFT_OUT:
                self._directives.warn(directive, f"is left out; {_LEFT_OUT[directive.name]}")
            elif directive.value == "":
                self._directives.warn(directive, "is left out, as it has no value")
            else:
                self._check_literal(directive)
                self._for_slurm.append(directive)


def _given(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value}


def _duration(seconds: int) -> str:
    size, unit = next(u for u in ((3600, "h"), (60, "m"), (1, "s")) if seconds % u[0] == 0)
    return f"{seconds // size}{unit}"
