"""Files that `--output` and `--error` name."""

import contextlib
import os
import re
import signal

_VARIABLES = {
    "A": ("SLURM_ARRAY_JOB_ID", "SLURM_JOB_ID"),
    "a": ("SLURM_ARRAY_TASK_ID",),
    "j": ("SLURM_JOB_ID",),
    "N": ("SLURMD_NODENAME",),
    "n": ("SLURM_NODEID",),
    "s": ("SLURM_STEP_ID",),
    "t": ("SLURM_PROCID",),
    "u": ("SLURM_JOB_USER",),
    "x": ("SLURM_JOB_NAME",),
}


def file_name(pattern: str, env: "dict[str, str]") -> str:
    known = {"%": "%", "a": "4294967294", "s": "batch"}
    for letter, names in _VARIABLES.items():
        for name in reversed([name for name in names if name in env]):
            known[letter] = env[name]
    known["J"] = known["j"] + ("" if known["s"] == "batch" else f".{known['s']}")

    def value(match: "re.Match[str]") -> str:
        text = known.get(match.group(2), match.group())
        return text.zfill(min(int(match.group(1) or 0), 10)) if text.isdigit() else text

    return pattern.replace("\\", "") if "\\" in pattern else re.sub(r"%(\d*)(.)", value, pattern)


def open_file(path: str, *, append: bool) -> int:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (not append) * os.O_TRUNC, 0o666)


def copy_to_files(output: "str | None", error: "str | None") -> None:
    """From now on these get a copy of our streams. The log alone does if one cannot be written."""
    from .job import warn

    env = dict(os.environ)
    paths = [pattern and file_name(pattern, env) for pattern in (output, error or output)]
    for path in {path for path in paths if path and not path.startswith("/dev/")}:
        try:
            file = open_file(path, append="SLURM_RESTART_COUNT" in env)
        except OSError as problem:
            warn(f"the output is only in the log, as {path} cannot be written: {problem.strerror}")
            continue
        streams = [fd for fd, name in enumerate(paths, 1) if name == path]
        source, sink = os.pipe()
        if detach():
            os.close(sink)
            _copy(source, os.dup(streams[0]), file)
        for fd in streams:
            os.dup2(sink, fd)
        for fd in (source, sink, file):
            os.close(fd)


def detach() -> bool:
    """Fork. True in the new process, which is no child, as a script's `wait` might wait for one."""
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return False
    if os.fork():
        os._exit(0)
    os.setsid()
    return True


def _copy(source: int, *targets: int) -> None:
    """Until the last writer has gone, so that last words are kept."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.closerange(0, 3)
    for data in iter(lambda: os.read(source, 1 << 16), b""):
        for target in targets:
            with contextlib.suppress(OSError):  # a full disk must not end the training
                left = data
                while left:
                    left = left[os.write(target, left) :]
    os._exit(0)
