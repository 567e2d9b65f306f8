"""Volcano's default scheduler configuration, with the extender in it."""

import math
from collections.abc import Sequence

from oarlock import Manifest, Policy
from oarlock_extender._client import verbs_of
from oarlock_extender._verbs import METHODS

_EVICTIONS = {"preemptable", "reclaimable"}
_ADVISORY = {"onSessionOpen", "onSessionClose", "prioritize"}
_SPARE_SECONDS = 3


class VolcanoConfig:
    def __init__(
        self, policies: Sequence[Policy], url: str, *, timeout: float, permit_on_error: bool
    ) -> None:
        self._verbs = {verb for policy in policies for verb in verbs_of(policy)}
        # An outage need stop nothing where no policy can refuse.
        self._ignorable = permit_on_error or self._verbs <= _ADVISORY
        self._arguments = {
            "urlPrefix": url,
            # The server must give up on its policies before Volcano gives up on the server.
            "httpTimeout": f"{math.ceil(timeout * len(policies)) + _SPARE_SECONDS}s",
            **{f"{verb}Verb": verb for verb in METHODS if verb in self._verbs},
            "ignorable": self._ignorable,
        }

    def settings(self) -> Manifest:
        first, second = (
            {name: {"name": name} for name in names.split()}
            for names in (
                "priority gang conformance",
                "overcommit drf predicates proportion nodeorder",
            )
        )
        tiers: list[list[Manifest]] = [[*first.values()], [*second.values()]]
        arguments = {f"extender.{key}": value for key, value in self._arguments.items()}
        extender = {"name": "extender", "arguments": arguments}
        if self._verbs.isdisjoint(_EVICTIONS):
            tiers[1].append(extender)
        else:
            # The first tier with victims wins, and a later one may overrule "none".
            tiers[0].append(extender)
            for plugin in tiers[1]:
                plugin |= {"enablePreemptable": False, "enableReclaimable": False}
        return {"actions": "enqueue, allocate, backfill", "tiers": [{"plugins": t} for t in tiers]}

    def cautions(self) -> list[str]:
        verbs, ignorable, down = self._verbs, self._ignorable, "While the server is down,"
        evicts = not verbs.isdisjoint(_EVICTIONS)
        cases = {
            "No policy is on, so Volcano has nothing to ask.": not verbs,
            "Volcano evicts only if you add preempt or reclaim to its actions.": evicts,
            f"{down} Volcano skips every policy, because onSessionOpen fails.": (
                not ignorable and "onSessionOpen" in verbs
            ),
            f"{down} nothing is bound, because jobReady fails.": ignorable and "jobReady" in verbs,
            f"{down} jobs are admitted without the second tier's quota checks.": (
                ignorable and evicts and "jobEnqueueable" in verbs
            ),
            "Volcano before v1.12 crashes if a prioritize call fails.": (
                not ignorable and "prioritize" in verbs
            ),
        }
        return [caution for caution, applies in cases.items() if applies]
