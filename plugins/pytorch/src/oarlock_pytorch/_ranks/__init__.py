"""The rank launcher, which starts a replica's processes in torchrun's place.

It runs in the replica, as one text. See `_bundle` for the rules that its modules follow.
"""

from oarlock_pytorch._bundle import bundle


def source() -> str:
    return f"{bundle('_ranks', 'protocol', 'output', 'tree', 'launcher')}\nmain()\n"
