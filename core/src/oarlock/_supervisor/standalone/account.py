"""Gives up root's rights for those of a job's Unix account."""

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def become(account: "list[int]") -> None:
    """For good. `account` is a user id, a group id and all groups; or empty, to stay as it is."""
    if not account:
        return
    user, group, *groups = account
    for fd in (0, 1, 2):  # or the command could not open /dev/stderr
        if stat.S_ISFIFO(os.fstat(fd).st_mode) or os.isatty(fd):
            os.fchown(fd, user, -1)
    os.setgroups(groups)
    os.setgid(group)
    os.setuid(user)


def with_rights_of(account: "list[int]", action: "Callable[[], object]") -> None:
    """For a while, in a process of one thread. The account cannot signal it meanwhile."""
    if not account:
        action()
        return
    group, groups = os.getegid(), os.getgroups()
    os.setgroups(account[2:])
    os.setegid(account[1])
    os.seteuid(account[0])
    try:
        action()
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)
