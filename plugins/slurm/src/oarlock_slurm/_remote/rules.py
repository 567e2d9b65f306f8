"""Judges an attempt as the host will, from the framework's rules as the plan gives them."""

from typing import Any

_MAX_BACKOFF = 300.0


class Rules:
    def __init__(self, plan: "dict[str, Any]") -> None:
        self._plan = plan
        self._roles = {name: replica["role"] for name, replica in plan["replicas"].items()}
        self.retries: dict[str, int] = dict(plan["retries"])

    def verdict(self, replicas: "dict[str, Any]") -> "str | None":
        """ "succeeded", "failed", or None while the attempt goes on."""
        succeeded = {name for name in replicas if replicas[name]["status"] == "succeeded"}
        going = [n for n in replicas if replicas[n]["status"] in ("pending", "running")]
        workers = {name for name in replicas if not self._plan["replicas"][name]["service"]}
        failures = set(self._failures(replicas))
        if any(succeeded.issuperset(names) for names in self._plan["decisive"]):
            return "succeeded"
        if workers.isdisjoint([*going, *failures]) and workers & succeeded:
            return "succeeded"
        waiting = (self._plan["replicas"][n] for n in going if replicas[n]["status"] == "pending")
        awaited = {peer for replica in waiting for peer, _, _ in replica["wait_for"]}
        return "failed" if failures or awaited & succeeded or not going else None

    def _failures(self, replicas: "dict[str, Any]") -> "list[str]":
        """Those that the gang cannot do without, with the likely cause first."""
        failed = {name for name in replicas if replicas[name]["status"] == "failed"}
        spared = {self._roles[name] for name in replicas if name not in failed}
        spared &= set(self._plan["tolerated"])
        fatal = self._plan["fatal_exit_codes"]
        found = [n for n in failed if self._roles[n] not in spared or replicas[n]["code"] in fatal]
        return sorted(found, key=lambda n: (not replicas[n]["disrupted"], replicas[n]["finished"]))

    def restart(self, replicas: "dict[str, Any]") -> "float | None":
        """Count a restart, and return the pause before it. None if there may be none."""
        if not self._plan["budgets"]:
            return None
        first = next(iter(self._failures(replicas)), None)
        name, limit = "max_restarts", self._plan["max_restarts"]
        if first and replicas[first]["disrupted"]:
            name, limit = "max_disruptions", self._plan["max_disruptions"]
        elif first and replicas[first]["code"] in self._plan["fatal_exit_codes"]:
            return None
        elif first:
            name, limit = self._plan["budgets"][self._roles[first]]
        used, pause = self.retries.get(name, 0), self._plan["restart_backoff"]
        if used >= limit:
            return None
        self.retries[name] = used + 1
        return float(min(pause * 2 ** min(used, 20), max(pause, _MAX_BACKOFF)))

    def certain(self, cause: "str | None", replicas: "dict[str, Any]", restarted: bool) -> str:
        """The job's status after this last attempt; or empty, if the host may judge otherwise."""
        plan = self._plan
        failed = [name for name in replicas if replicas[name]["status"] == "failed"]
        if cause == "succeeded":
            # An earlier attempt may have had a fatal exit code that only its log shows.
            if restarted and plan["fatal_exit_codes"]:
                return ""
            done = {name for name in replicas if replicas[name]["status"] == "succeeded"}
            decided = any(map(done.issuperset, plan["decisive"])) and not self._failures(replicas)
            workers = (name for name in replicas if not plan["replicas"][name]["service"])
            return "succeeded" if decided or done.issuperset(workers) else ""
        if cause == "failed" and plan["budgets"] and self._failures(replicas):
            # Whichever of them the host blames.
            return "failed" if all(self._is_last(name, replicas[name]) for name in failed) else ""
        return "failed" if cause == "timeout" else ""

    def _is_last(self, name: str, replica: "dict[str, Any]") -> bool:
        budget, limit = self._plan["budgets"][self._roles[name]]
        fatal = replica["code"] in self._plan["fatal_exit_codes"]
        return not replica["disrupted"] and (fatal or self.retries.get(budget, 0) >= limit)
