"""A path for a replica's temporary files, which is removed however the replica ends."""

import os

from .account import with_rights_of

VARIABLE = "OARLOCK_TEMP_DIR"
_PREFIX = "/tmp/oarlock-"  # not $TMPDIR, which may be too long for a socket's path


def new_path() -> str:
    """Most replicas need no such folder, so it is left to them to make it."""
    return _PREFIX + os.urandom(6).hex()


def remove(path: str, account: "list[int]") -> None:
    """With only the `account`'s rights, as a job can move others' files there."""
    if os.path.lexists(path):
        import shutil

        try:
            with_rights_of(account, lambda: shutil.rmtree(path, ignore_errors=True))
        except RecursionError:
            pass  # a job's folders, however deep, must not keep it from ending


def recorded(folder: str) -> "list[str]":
    """That of a replica whose supervisor was killed, and so has left its environment behind."""
    try:
        with open(f"{folder}/environ", "rb") as file:
            variables = os.fsdecode(file.read()).split("\0")
    except OSError:
        return []
    start = f"{VARIABLE}={_PREFIX}"
    own = (one for one in variables if one.startswith(start) and one[len(start) :].isalnum())
    return [variable.partition("=")[2] for variable in own]
