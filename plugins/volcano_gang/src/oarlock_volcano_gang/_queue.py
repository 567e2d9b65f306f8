"""Mirrors Oarlock's queues as Volcano Queues. One that another owner made is only read."""

from oarlock import Manifest, QueueInfo, QueueInterface, QueueState
from oarlock_volcano_gang._objects import COMMAND, QUEUE, cluster, given, label, reference, set_spec

# Volcano makes these itself, if need be after we have looked.
_VOLCANOS_OWN = ("default", "root")
_STATES: dict[str | None, QueueState] = {
    None: "open",  # its controller has yet to see it
    "Open": "open",
    "Closing": "closing",
    "Closed": "closed",
}
_ASKED = "oarlock/asked"


class VolcanoQueue(QueueInterface):
    name = "volcano"
    runtime_type = "kubernetes"
    framework_version = QUEUE

    def create(self, queue: QueueInfo) -> None:
        name = label(queue.name)
        if name not in _VOLCANOS_OWN and self.runtime.get(QUEUE, name) is None:
            metadata = {"name": name, "labels": cluster(self.runtime).labels()}
            self.runtime.create(QUEUE, {"metadata": metadata, "spec": given(self._spec(queue))})

    def update(self, queue: QueueInfo) -> None:
        found = self._own(queue)
        if found is None:
            return
        set_spec(self.runtime, QUEUE, found, self._spec(queue))
        # A closing queue still has jobs to start, and Volcano would refuse their groups.
        action = "CloseQueue" if queue.state == "closed" else "OpenQueue"
        asked = found["metadata"].get("annotations", {}).get(_ASKED, "OpenQueue")
        if asked == action:  # if an administrator has changed it since, that stands
            return
        # A command that is still waiting must not undo this one.
        self.runtime.delete(COMMAND, _command_name(found, asked))
        metadata = {
            "name": _command_name(found, action),
            "labels": cluster(self.runtime).labels(),
            "ownerReferences": [reference(found)],
        }
        self.runtime.create(
            COMMAND, {"metadata": metadata, "action": action, "target": reference(found)}
        )
        marked = {"metadata": {"annotations": {_ASKED: action}}}
        self.runtime.patch(QUEUE, found["metadata"]["name"], marked)

    def delete(self, queue: QueueInfo) -> None:
        if found := self._own(queue):
            for action in ("OpenQueue", "CloseQueue"):
                self.runtime.delete(COMMAND, _command_name(found, action))
            self.runtime.delete(QUEUE, found["metadata"]["name"])

    def get_state(self, queue: QueueInfo) -> QueueState:
        name = label(queue.name)
        found = cluster(self.runtime).watched("queue", QUEUE, name)
        if found is None:
            return "open" if name == "default" else "unavailable"
        return _STATES.get(found.get("status", {}).get("state") or None, "unavailable")

    def _own(self, queue: QueueInfo) -> Manifest | None:
        found = self.runtime.get(QUEUE, label(queue.name))
        labels = found["metadata"].get("labels", {}) if found else {}
        return found if cluster(self.runtime).labels().items() <= labels.items() else None

    def _spec(self, queue: QueueInfo) -> Manifest:
        runtime = cluster(self.runtime)
        ceiling, least = runtime.quantities(queue.max), runtime.quantities(queue.min)
        # Volcano's webhook reads a resource that a capability leaves out as 0.
        deserved = {name: n for name, n in least.items() if name in ceiling or not ceiling}
        return {
            "weight": queue.weight,
            "capability": ceiling or None,
            # `guarantee` would keep it idle; a min is lent out, as `deserved` is.
            "deserved": deserved or None,
        }


def _command_name(queue: Manifest, action: str) -> str:
    return f"{queue['metadata']['name']}-{action.lower()}"
