"""Where a `Client`'s verbs are carried out."""

from abc import ABC, abstractmethod
from typing import Any


class Backend(ABC):
    """The local home, or a server. `Client` has each verb's signature and meaning."""

    @abstractmethod
    def call(self, verb: str, /, **arguments: Any) -> Any:
        """Carry out a verb. Any thread may call it.

        Args:
            verb: The name of a `Client` method, such as `stop` or `queues.create`, or of a `Verb`.
            arguments: That method's, all by keyword. `submit` stands for `submit_all` too: it gets
                `jobs`, and `only_one` if a file with several must be refused; if that is
                "or related", a sweep or a file with dependencies will do. Job-file overrides come
                as one mapping, `overrides`.

        Returns:
            What that method returns. For a `Verb`, its result in JSON's types.
        """

    def user(self) -> str | None:
        """Whose jobs `--all` selects. None is everyone's."""
        return None

    def close(self) -> None:
        """Let go of files and connections. A later call opens them again."""
