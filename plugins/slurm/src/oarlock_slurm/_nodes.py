"""sinfo's rows, as nodes with their resources."""

import re
from collections.abc import Mapping, Sequence

from oarlock import NodeQuota, QuotaSummary, Resources

_USABLE = re.compile(r"(idle|mixed|allocated|completing|planned)[~#+-]?")


def summary(rows: Sequence[Mapping[str, str]], partition: str | None) -> QuotaSummary:
    """Of the partitions that are named, or of all."""
    by_name: dict[str, list[Mapping[str, str]]] = {}
    for row in rows:
        if not partition or row["Partition"].rstrip("*") in partition.split(","):
            by_name.setdefault(row["NodeList"], []).append(row)
    nodes = [_node(same) for same in by_name.values()]
    return QuotaSummary(
        tuple(node for node in nodes if not node.problem),
        tuple(node for node in nodes if node.problem),
    )


def _node(rows: Sequence[Mapping[str, str]]) -> NodeQuota:
    row = rows[0]
    _, idle_cpus, _, cpus = map(int, row["CPUsState"].split("/"))
    memory, used = (int(row[key]) << 20 for key in ("Memory", "AllocMem"))
    gpus = _gpus(row["Gres"])
    free_gpus = sum(gpus.values()) - sum(_gpus(row["GresUsed"]).values())
    labels = {
        "partition": ",".join(one["Partition"].rstrip("*") for one in rows),
        "gpu_type": ",".join(filter(None, gpus)),
        "constraint": row["Features"].replace("(null)", ""),
    }
    why = "" if row["Reason"] == "none" else f": {row['Reason']}"
    return NodeQuota(
        name=row["NodeList"],
        total=Resources(cpu=cpus, memory=memory, gpu=sum(gpus.values())),
        idle=Resources(cpu=idle_cpus, memory=max(0, memory - used), gpu=max(0, free_gpus)),
        labels={key: value for key, value in labels.items() if value},
        problem="" if _USABLE.fullmatch(row["StateLong"]) else row["StateLong"].rstrip("*") + why,
    )


def _gpus(gres: str) -> dict[str, int]:
    """By type, from text like `gpu:a100:4(S:0-1),gpu:2,mps:100`."""
    items = re.sub(r"\([^)]*\)", "", gres).split(",")
    found = (re.fullmatch(r"(?:gres[:/])?gpu:(?:(.*):)?(\d+)", item) for item in items)
    return {match[1] or "": int(match[2]) for match in found if match}
