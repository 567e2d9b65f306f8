"""How many jobs the site lets this user have in Slurm, as far as accounting shows that."""

import os
import pwd
import re

from . import slurm


def submit_limit(account: "str | None", qos: "str | None", partition: "str | None") -> "int | None":
    """The lowest of the association's, its QOS's and the partition's."""
    user = pwd.getpwuid(os.getuid()).pw_name
    if not account:
        account = "".join(row["DefaultAccount"] for row in _show("user", user, "DefaultAccount"))
    partitions = _partitions(partition)
    keys = "Account,Partition,MaxSubmitJobs,GrpSubmitJobs,DefaultQOS,QOS"
    own = [
        row
        for row in _show("assoc", f"user={user}", keys)
        if row["Account"] == account.lower() and row["Partition"] in ("", *partitions)
    ]
    names = set(partitions.values())
    for row in own:
        names.add(qos or row["DefaultQOS"] or ("normal" if "," in row["QOS"] else row["QOS"]))
    keys = "Name,MaxSubmitJobsPerUser,MaxSubmitJobsPerAccount,GrpSubmitJobs"
    rows = own + [row for row in _show("qos", "", keys) if row["Name"] in names]
    limits = (text for row in rows for key, text in row.items() if "Submit" in key)
    return min((int(text) for text in limits if text.isdigit()), default=None)


def _show(what: str, which: str, keys: str) -> "list[dict[str, str]]":
    words = filter(None, ("-nP", "show", what, which, f"format={keys}"))
    return slurm.parse_rows(slurm.run("sacctmgr", *words), *keys.split(","))


def _partitions(names: "str | None") -> "dict[str, str]":
    """The QOS of each of these, or of the default one."""
    lines = slurm.run("scontrol", "--oneliner", "show", "partition").splitlines()
    tables = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    named = [one for one in tables if one.get("PartitionName") in (names or "").split(",")]
    chosen = named or [one for one in tables if one.get("Default") == "YES"]
    return {one["PartitionName"]: one.get("QoS", "") for one in chosen}
