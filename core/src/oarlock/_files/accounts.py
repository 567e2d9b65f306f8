"""Unix accounts that a privileged host runs jobs as, and the folder that each one gets."""

import contextlib
import os
import pwd
import stat
from pathlib import Path

from oarlock._model.errors import InputError, quote


def find(name: str) -> pwd.struct_passwd:
    """Raises `InputError` unless this process can act as that account."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        message = f"this machine has no Unix account named {quote(name)}"
        raise InputError(message, field="account") from None
    if entry.pw_uid == 0:
        message = f"{name} can read everything; to trust a user that far, give the grant local"
        raise InputError(message, field="account")
    if os.geteuid():
        raise InputError(
            f"only root can run jobs as {name}; run the server as root", field="account"
        )
    return entry


def exists(name: str) -> bool:
    with contextlib.suppress(KeyError):
        return bool(pwd.getpwnam(name))
    return False


def credentials(name: str) -> list[int]:
    """Its user id, its group id, and then all of its groups."""
    entry = find(name)
    return [entry.pw_uid, entry.pw_gid, *os.getgrouplist(name, entry.pw_gid)]


def login_variables(name: str) -> dict[str, str]:
    entry = find(name)
    return {
        "HOME": entry.pw_dir,
        "USER": name,
        "LOGNAME": name,
        "SHELL": entry.pw_shell or "/bin/sh",
    }


def make_folder(name: str, folder: Path) -> None:
    """Make the account's own `folder`, where nobody but root can put another in its place."""
    entry = find(name)
    for parent in reversed(folder.parents):
        with contextlib.suppress(FileExistsError):
            parent.mkdir(0o755)
            parent.chmod(0o755)  # whatever the umask is
        status = parent.lstat()
        shared = status.st_mode & 0o022
        # In a sticky folder such as /tmp, others cannot replace what root has made.
        sticky = status.st_mode & stat.S_ISVTX and parent != folder.parent
        if status.st_uid or not stat.S_ISDIR(status.st_mode) or (shared and not sticky):
            raise _unfit(f"{parent} must be a folder that only root can change")
        if not status.st_mode & 0o001:
            raise _unfit(f"{parent} is closed to other accounts")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid not in (0, entry.pw_uid):
        raise _unfit(f"{folder} is not {name}'s own folder")
    if not status.st_uid:
        if any(folder.iterdir()):
            raise _unfit(f"{folder} holds root's files")
        os.chown(folder, entry.pw_uid, entry.pw_gid)


def _unfit(why: str) -> InputError:
    return InputError(f"{why}; change that, or choose another", field="accounts_folder")
