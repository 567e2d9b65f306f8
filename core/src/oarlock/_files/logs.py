"""A rotated log, read from either end by touching only the bytes of the page.

A log is a folder of files `log.N`, where N is the offset of the file's first byte.
"""

import os
from collections.abc import Callable
from pathlib import Path

from oarlock._model.log import LogPage, LogRequest

_BLOCK = 1 << 16
_SEGMENTS = 4


class LogFile:
    """A replica's log in `folder`. Any process may read it while one appends.

    A writer keeps about the newest `limit` bytes. A log that does not exist yet is empty.
    """

    def __init__(self, folder: Path, limit: int = 1 << 62) -> None:
        self._folder = folder
        self._segment_size = max(1, limit // _SEGMENTS)

    @property
    def size(self) -> int:
        """All that was ever written, dropped bytes included."""
        return self.read(LogRequest(replica="", position="end", lines=0)).end

    def last_written(self) -> float | None:
        """When the log last grew, in seconds since the epoch, or None if there is no log."""
        offsets = self._offsets()
        try:
            return (self._folder / f"log.{offsets[-1]}").stat().st_mtime if offsets else None
        except FileNotFoundError:
            return None

    def read(self, request: LogRequest) -> LogPage:
        """The page of the log that `request` asks for."""
        for _ in range(100):
            offsets = self._offsets()
            if not offsets:
                break
            try:
                return _page_of_segments(self._folder, offsets, request)
            except FileNotFoundError:
                continue  # rotated away between the listing and the read
        return LogPage(start=request.cursor or 0)

    def append(self, data: bytes) -> None:
        """Add output to the log. The oldest output is dropped once the log is too large."""
        offsets = self._offsets() or [0]
        while data:
            with (self._folder / f"log.{offsets[-1]}").open("ab") as segment:
                space = max(0, self._segment_size - segment.tell())
                segment.write(data[:space])
                if data := data[space:]:
                    offsets.append(offsets[-1] + segment.tell())
            if len(offsets) > _SEGMENTS:
                (self._folder / f"log.{offsets.pop(0)}").unlink()

    def _offsets(self) -> list[int]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        return sorted(int(name[4:]) for name in names if name.startswith("log."))


def page_of(data: bytes, request: LogRequest) -> LogPage:
    """One page of a log that is held in memory."""
    return _Log(0, len(data), lambda start, end: data[start:end]).page(request)


def _page_of_segments(folder: Path, offsets: list[int], request: LogRequest) -> LogPage:
    ends = [offset + (folder / f"log.{offset}").stat().st_size for offset in offsets]
    # What lies before a file that someone deleted counts as rotated away.
    gaps = [n for n in range(1, len(offsets)) if ends[n - 1] < offsets[n]]
    offsets, size = offsets[max(gaps, default=0) :], ends[-1]

    def read(start: int, end: int) -> bytes:
        parts = []
        for first, last in zip(offsets, [*offsets[1:], size], strict=True):
            low, high = max(start, first), min(end, last)
            if low < high:
                with (folder / f"log.{first}").open("rb", buffering=0) as segment:
                    parts.append(os.pread(segment.fileno(), high - low, low - first))
        return b"".join(parts)

    return _Log(offsets[0], size, read).page(request)


class _Log:
    def __init__(self, first: int, size: int, read: Callable[[int, int], bytes]) -> None:
        self._first = first
        self._size = size
        self._read = read

    def page(self, request: LogRequest) -> LogPage:
        forwards = request.position == "begin"
        wanted = request.cursor if request.cursor is not None else 0 if forwards else self._size
        cursor = max(self._first, min(wanted, self._size))
        if forwards:
            start, end = cursor, min(self._size, cursor + request.max_bytes)
            if request.lines is not None:
                end = self._after_lines(start, end, request.lines)
        else:
            start, end = max(self._first, cursor - request.max_bytes), cursor
            if request.lines is not None:
                start = self._before_lines(start, end, request.lines)
        return LogPage(
            data=self._read(start, end),
            start=start,
            has_next_page=end < self._size if forwards else start > self._first,
            truncated=wanted < start if forwards else start == self._first > 0,
        )

    def _after_lines(self, start: int, end: int, lines: int) -> int:
        while lines and start < end:
            block = self._read(start, min(end, start + _BLOCK))
            pieces = block.split(b"\n", lines)
            lines -= len(pieces) - 1
            if not lines:
                return start + len(block) - len(pieces[-1])
            start = min(end, start + _BLOCK)
        return start

    def _before_lines(self, start: int, end: int, lines: int) -> int:
        if not lines:
            return end
        end -= 1  # a final newline ends the last line; it does not begin another
        while end > start:
            low = max(start, end - _BLOCK)
            pieces = self._read(low, end).rsplit(b"\n", lines)
            lines -= len(pieces) - 1
            if not lines:
                return low + len(pieces[0]) + 1
            end = low
        return start
