"""A command that runs inside a replica, as `RuntimeClient.exec_in_pod` returns it."""

from abc import ABC, abstractmethod


class PodProcess(ABC):
    """One thread may `read` while another calls the rest."""

    exit_code: int | None = None
    """Set once `read` has returned None. After a signal, it is 128 plus its number."""

    @abstractmethod
    def read(self) -> tuple[int, bytes] | None:
        """Wait for output: 1 or 2 for its stream, and the bytes. None once the command has ended.

        Raises:
            OarlockError: It could not be started, or the connection was lost before its end.
        """

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Send it input. This may block while it does not read. After its end, nothing is done."""

    @abstractmethod
    def close_input(self) -> None:
        """Let it see the end of its input."""

    @abstractmethod
    def resize(self, rows: int, columns: int) -> None:
        """Change the size of its terminal, if it has one."""

    @abstractmethod
    def close(self) -> None:
        """Hang up, and wake a `read` that waits. The replica keeps running."""
