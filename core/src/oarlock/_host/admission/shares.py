"""What is left of each user's share of a queue during a pass.

A share is apart from the ledger's limits: a job that lacks only its share has no say over anyone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from oarlock._host.admission.claims import Amounts, Claim
from oarlock._model.queue import QueueInfo, share


class Shares:
    def __init__(self, queues: Iterable[QueueInfo]) -> None:
        self._limits = {queue.name: limits.milli for queue in queues if (limits := share(queue))}
        self._taken = defaultdict[tuple[str, str], Counter[str]](Counter)

    def allows(self, claim: Claim, amounts: Amounts) -> bool:
        """Whether the job's user may take that much more."""
        if not (limits := self._limits.get(claim.queue)):
            return True
        taken = self._taken[claim.queue, claim.user]
        asked = ((name, amounts.get(name, 0), most) for name, most in limits.items())
        return all(taken[name] + amount <= most for name, amount, most in asked if amount)

    def take(self, claim: Claim, amounts: Amounts) -> None:
        if claim.queue in self._limits:
            self._taken[claim.queue, claim.user].update(amounts)
