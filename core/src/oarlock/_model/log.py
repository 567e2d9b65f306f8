"""Pages of a replica's log."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class LogRequest:
    """Up to `lines` lines, and never more than `max_bytes`, of one replica's log.

    From `begin` the page starts at `cursor`; from `end` it ends there. Without a cursor it
    is the log's first or last page. A cursor counts bytes from the first ever written, so
    rotation does not move it.
    """

    replica: str
    position: Literal["begin", "end"] = "begin"
    cursor: int | None = None
    lines: int | None = None
    max_bytes: int = 1 << 20


@dataclass(frozen=True, kw_only=True)
class LogPage:
    """The bytes from `start`. The next page's cursor is `end` forwards and `start` backwards.

    `truncated` says that rotation has dropped what came just before this page.
    """

    data: bytes = b""
    start: int = 0
    has_next_page: bool = False
    truncated: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.data)


@dataclass(frozen=True, kw_only=True)
class LogChunk:
    """Output of one replica; it may end mid-line. `dropped` bytes before it were rotated away."""

    replica: str
    attempt: int
    data: bytes
    dropped: int = 0
