"""Copies pods' logs into the job's folder as they are written, so that they outlast the pods.

Beside each log are `started` and `complete` markers, a lock that admits one writer, and a
`position` from which a copy resumes without repeating or losing a byte.
"""

import contextlib
import fcntl
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from oarlock import LogFile, UnavailableError
from oarlock_kubernetes._api import Api, ApiError, Line
from oarlock_kubernetes._names import MAIN, POD
from oarlock_kubernetes._relay import FALSE_END

# A quiet log and a dead connection look alike, so a follower reconnects after this long.
_SILENCE_SECONDS = 300.0


class KubeletError(UnavailableError):
    """The kubelet's complaint, in place of a log."""


class LogCopy:
    """One pod's."""

    def __init__(self, folder: Path, pod: str, limit: int) -> None:
        self.folder = folder
        self._pod = pod
        self._limit = limit

    @property
    def complete(self) -> bool:
        return (self.folder / "complete").exists()

    def mark(self, marker: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / marker).touch()

    @contextlib.contextmanager
    def writing(self, patience: float = 0.0) -> Iterator[bool]:
        """Yields whether this is now the only writer."""
        deadline = time.monotonic() + patience
        with (self.folder / "lock").open("w") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if time.monotonic() < deadline:
                        time.sleep(0.02)
                        continue
                    yield False
                else:
                    yield True
                return

    def copy(self, api: Api, *, follow: Line | None) -> None:
        """Append what is new, and with `follow` go on doing so. A pod that is gone has no more."""
        log = LogFile(self.folder, self._limit)
        # The API resumes only at a whole second, and the two streams' lines can be slightly out
        # of order. So it starts a second early, and `repeated` bytes come again.
        second, repeated, size = self._position()
        if (written := log.size) < size:  # someone has deleted the copy
            second, repeated, size = 0, 0, 0
        query = {"container": MAIN, "timestamps": "true", "follow": str(bool(follow)).lower()}
        if second:
            query["sinceTime"] = datetime.fromtimestamp(second - 1, UTC).strftime(
                "%Y-%m-%dT%H:%M:%SZ"
            )
        try:
            chunks = api.stream(
                f"{api.path(POD, self._pod)}/log", query, _SILENCE_SECONDS if follow else 30, follow
            )
        except ApiError as error:
            if error.status in (400, 404):
                return
            raise
        unrecorded, resumed_at, counts = max(0, written - size), second, Counter[int]()
        for pieces in _timestamped(chunks):
            data = bytearray()
            for when, text in pieces:
                counts[when] += len(text)
                # Past that second nothing is a repeat, even if the kubelet rotated some away.
                repeated = repeated if when <= resumed_at else 0
                data += text[repeated:]
                second, repeated = max(second, when), max(0, repeated - len(text))
            if log.size < written:
                raise UnavailableError("its copy was deleted, and will be made again")
            log.append(bytes(data[unrecorded:]))
            written += len(data[unrecorded:])
            unrecorded = max(0, unrecorded - len(data))
            if not repeated:
                counts = Counter({when: n for when, n in counts.items() if when >= second - 1})
                self._save_position(second, counts.total(), written - unrecorded)

    def append(self, data: bytes) -> None:
        """What has just come another way. A later copy starts from this second."""
        log = LogFile(self.folder, self._limit)
        log.append(data)
        self._save_position(int(time.time()) + 1, 0, log.size)

    def is_removed(self, api: Api) -> bool:
        """Whether a log that cannot be read is gone for good.

        The kubelet removes the containers of a deleted or evicted pod while the pod still shows.
        """
        pod = api.request("GET", api.path(POD, self._pod), missing_ok=True)
        if pod is None or "deletionTimestamp" in pod["metadata"]:
            return True
        return bool(pod.get("status", {}).get("reason") == "Evicted")

    def _save_position(self, second: int, repeated: int, size: int) -> None:
        partial = self.folder / "position.partial"
        partial.write_text(f"{second} {repeated} {size}")
        partial.rename(self.folder / "position")

    def _position(self) -> list[int]:
        try:
            return [int(word) for word in (self.folder / "position").read_text().split()] or [0] * 3
        except (FileNotFoundError, ValueError):  # the latter after a power cut
            return [0] * 3


def _timestamped(chunks: Iterable[bytes]) -> Iterator[list[tuple[int, bytes]]]:
    """For each chunk, its pieces of lines, each with the second in which its line began."""
    held, second, mid_line = b"", 0, False
    for chunk in chunks:
        pieces = []
        *lines, last = (held + chunk).split(b"\n")
        held = b""
        for text in [*(line + b"\n" for line in lines), *([last] if last else [])]:
            if not mid_line:
                stamp, _, rest = text.partition(b" ")
                when = _second(stamp[:19] + stamp[19:].lstrip(b".0123456789"))
                if not (when and rest):
                    # Half a timestamp waits for the rest; a whole line is the kubelet's complaint.
                    held = b"" if text.endswith(b"\n") else text
                    continue
                second, text = when, rest
            mid_line = not text.endswith(b"\n")
            start = text.rfind(FALSE_END[:1], -len(FALSE_END))
            if start >= 0 and FALSE_END.startswith(text[start:]):
                text, held = text[:start], text[start:] if mid_line else b""
            pieces.append((second, text))
        yield pieces
    if held and mid_line:
        yield [(second, held)]
    elif held and not held[:1].isdigit():
        raise KubeletError(held[:200].decode(errors="replace"))


@lru_cache(maxsize=1024)
def _second(stamp: bytes) -> int | None:
    try:
        return int(datetime.fromisoformat(stamp.decode()).timestamp())
    except ValueError:
        return None
