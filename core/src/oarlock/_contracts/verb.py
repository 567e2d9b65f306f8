"""The contract for an operation that runs where the jobs are stored: here, or on a server."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel

from oarlock._contracts.gang import GangScheduler
from oarlock._contracts.plugin import Plugin
from oarlock._contracts.runtime import RuntimeClient
from oarlock._model.attempt import Job
from oarlock._model.options import Options

if TYPE_CHECKING:
    from oarlock._client.client import Client


@dataclass(frozen=True, kw_only=True)
class VerbContext:
    """What Oarlock gives a `Verb` to work with.

    `client` acts on the home, and its events name `user`. On a server it shows no more of a private
    queue's jobs than the caller may see. No other permission binds it, so never have it submit a
    job, or read a path, that came from the caller. `folder` is shared by all plugins, and each
    keeps to names that begin with its own. It may not exist yet.
    """

    client: "Client"
    user: str
    folder: Path
    _host: Any = field(default=None, repr=False)

    def attempt(self, job: str) -> tuple[RuntimeClient, Job]:
        """A job's runtime, and its latest attempt."""
        record = self._host.store.find(job)
        self.client.events(record.id, limit=0)  # refused if the job is private
        runtime = self._host.plugins.bound_runtime(record.runtime, record.binding)
        return runtime, self._host.attempt(record)

    def gang_schedulers(self, name: str) -> list[GangScheduler]:
        """One for each runtime whose `gang_scheduler` is `name`, in the configuration's order."""
        plugins, runtimes = self._host.plugins, self._host.config.runtimes
        chosen = [key for key, entry in runtimes.items() if entry.gang_scheduler == name]
        return [plugins.gang(plugins.runtime(key), name) for key in chosen]

    def record_event(self, job: str, kind: str, message: str) -> None:
        """Add an event of that type to a job's history, in the name of `user`."""
        store = self._host.store
        with store.transaction():
            store.events.add_for(store.find(job), self._host.clock(), kind, message, self.user)


class Verb(Plugin, ABC):
    """Runs for `Client.call(name, **arguments)`. `[options.NAME]` configures it.

    With `$OARLOCK_SERVER` set it runs on the server, which must have the plugin too.
    """

    arguments_model: ClassVar[type[BaseModel]] = Options
    access: ClassVar[Literal["read", "user", "owner", "admin"]] = "admin"
    """Who may call it on a server, beside administrators.

    `read`: every token. `user`: all but viewers. `owner`: the owner of the job that its argument
    `job` names. `admin`: nobody else.

    Name jobs and sweeps in an argument `job`, `jobs` or `sweep`. The server refuses the call if
    one of them is in a private queue that the caller may not read.
    """
    grant: ClassVar[str] = ""
    """If set, callers also need this grant, as in `token create --grant NAME`."""

    @abstractmethod
    def run(self, context: VerbContext, arguments: Any) -> object:
        """Do the work. A client that lost the reply calls again, so make it safe to repeat.

        Args:
            arguments: An instance of `arguments_model`.

        Returns:
            JSON's types, dataclasses or models. The caller gets them in JSON's types.

        Raises:
            InputError: For bad arguments. It reaches the caller as it is, as do `NotFoundError`,
                `UnavailableError` and `OarlockError`.
        """
