"""What must survive a killed controller. It holds no address, only a digest of each."""

from pathlib import Path

from oarlock import PluginStore, Table

_KEEP_SECONDS = 90 * 86400.0
_TABLES = {
    # A row for each message and address, until it is delivered or given up.
    "outbox": Table(
        dict.fromkeys(("id", "address", "time", "kind", "title", "body", "log")),
        indexes=[["address"]],
        numbered=True,
    ),
    # The keys of the messages that have entered the outbox, so that none enters twice.
    "posted": Table(dict.fromkeys(("key", "time")), indexes=[["time"]]),
    # When each live job started, for the duration of one that is deleted as it ends.
    "starts": Table(dict.fromkeys(("job", "time")), indexes=[["time"]]),
    "sweeps": Table(
        dict.fromkeys(("id", "name", "kinds", "began", "time", "event", "due"))
        | {"reported_size": 0, "growths": 0},
        indexes=[["due"], ["time"]],
    ),
    # The points that have ended. The home forgets those that expire or are deleted.
    "points": Table(
        dict.fromkeys(("key", "sweep", "time", "name", "job", "status", "reason", "parameters")),
        indexes=[["sweep"], ["time"]],
    ),
}


def open_store(folder: Path) -> PluginStore:
    return PluginStore(
        folder / "notify.db", _TABLES, if_damaged="delete it; only unsent messages are lost"
    )


def forget_old(store: PluginStore, now: float) -> None:
    old = {"time <": now - _KEEP_SECONDS}
    for table in ("posted", "starts", "points"):
        store.delete(table, old)
    store.delete("sweeps", {**old, "began": None})  # one that has begun still owes its summary
