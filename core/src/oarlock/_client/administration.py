"""What a plugin needs in order to report on a whole home, or to copy it."""

import time
from collections.abc import Callable, Generator
from pathlib import Path

from oarlock._client.client import Client
from oarlock._client.remote import RemoteClient
from oarlock._controller import locks
from oarlock._files.walking import TreeEntry
from oarlock._host import accounting
from oarlock._host.accounting import UsageTotal
from oarlock._model.errors import InputError

_CATCH_UP_SECONDS = 20.0


class Administration:
    """The home of a local `client`, which stays its caller's to close. `home` is its folder.

    Raises:
        InputError: The client acts on a server.
    """

    def __init__(self, client: Client, *, warn: Callable[[str], None] | None = None) -> None:
        if isinstance(client, RemoteClient):
            raise InputError(
                "is set, and this works only on the server's own machine; run it there, "
                "as the server's account, with the variable unset",
                field="$OARLOCK_SERVER",
            )
        self._connection = client._connection
        self._warn = warn or self._connection.warn
        self.home = self._connection.home.root

    def usage(self, since: float, until: float | None = None) -> list[UsageTotal]:
        """What jobs held between two times, in seconds since the epoch; deleted jobs too.

        Each total has `user`, `queue`, `gpu_hours` and `cpu_hours`.
        """
        host = self._connection.host
        if not self._caught_up():
            self._warn("the controller is still catching up, so jobs that have ended may count")
        if unreached := [job for job in accounting.open_jobs(host.store) if job.problem]:
            job, more = unreached[0], len(unreached) - 1
            others = f" and {more:,} more" * bool(more)
            self._warn(f"counted as running, but in doubt: {job.id}{others}; see `oarlock list`")
        now = host.clock()
        return accounting.totals(host.store, since, now if until is None else until, now)

    def backup_entries(
        self, scratch: Path, *, outputs: bool = True
    ) -> Generator[TreeEntry, None, None]:
        """The files, folders and links of a consistent copy. Read each before taking the next.

        Each has its `name` in the home, and its `status`. Open its `path` relative to its `dir_fd`;
        one that has vanished by then is not needed. Running jobs are suspended in the copy.

        Args:
            scratch: An empty folder outside the home, with room for its databases.
            outputs: If false, only the outputs that unfinished jobs need are kept.
        """
        from oarlock._host.backup.entries import Backup

        if not self._connection.home.database.exists():
            raise InputError(f"{self.home} is not a home yet; set OARLOCK_HOME to the one to copy")
        yield from Backup(
            self._connection.host, scratch, outputs=outputs, warn=self._warn
        ).entries()

    def _caught_up(self) -> bool:
        """Jobs may have ended while no controller ran, which only a controller can find out."""
        connection, deadline = self._connection, time.monotonic() + _CATCH_UP_SECONDS
        store = connection.host.store
        # A simulation has a clock of its own, and no controller.
        while connection.clock is time.time and store.active_ids(queued=False):
            # A controller notes that it is behind before it listens.
            if locks.listening(connection.home) and not store.facts.catching_up.get():
                break
            if time.monotonic() > deadline:
                return False
            connection.pause(0.05)
        return True
