"""A path for a replica's temporary files, which is removed however the replica ends."""

import os

VARIABLE = "OARLOCK_TEMP_DIR"
_PREFIX = "/tmp/oarlock-"  # not $TMPDIR, which may be too long for a socket's path


def new_path() -> str:
    """Most replicas need no such folder, so it is left to them to make it."""
    return _PREFIX + os.urandom(6).hex()


def remove(path: str) -> None:
    if os.path.lexists(path):
        import shutil

        try:
            shutil.rmtree(path, ignore_errors=True)
        except RecursionError:
            pass  # a job's folders, however deep, must not keep it from ending


def remove_recorded(folder: str) -> None:
    """For a replica whose supervisor was killed, and so has left its environment behind."""
    try:
        with open(f"{folder}/environ", "rb") as file:
            variables = os.fsdecode(file.read()).split("\0")
    except OSError:
        return
    start = f"{VARIABLE}={_PREFIX}"
    for variable in variables:
        if variable.startswith(start) and variable[len(start) :].isalnum():
            remove(variable.partition("=")[2])
