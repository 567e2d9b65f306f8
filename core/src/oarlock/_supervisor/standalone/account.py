"""Gives up root's rights for those of a job's Unix account."""

import os
import stat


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
