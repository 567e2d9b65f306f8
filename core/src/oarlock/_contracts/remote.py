"""The contract for serving a home to other machines."""

from abc import ABC, abstractmethod

from oarlock._contracts.plugin import Plugin


class Remote(Plugin, ABC):
    """A protocol with two ends: a `RemoteClient`, and a command that runs a `Hosting`.

    Its `[options.NAME]` in the configuration are the server's; see `Hosting.options`.
    """

    @classmethod
    @abstractmethod
    def client_class(cls) -> type:
        """The `RemoteClient` subclass that `Client()` becomes when `$OARLOCK_SERVER` is set.

        Called only then, so import it here. The subclass needs only `open_backend`.
        """
