"""A controller of the first release imports this late, so it must survive an upgrade in place."""

from typing import Any


class Shortfalls:
    def __init__(self, host: object) -> None:
        pass

    def explain(self, job: Any) -> str:
        return f"it was still waiting in queue {job.queue}"
