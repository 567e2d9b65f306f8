"""The writing end of a replica's log."""

import os

_SEGMENTS = 4
_BLOCK = 1 << 20


class Log:
    """Keeps the newest `limit` bytes, in a few files."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._segment_size = max(1, limit // _SEGMENTS)
        self._starts: list[int] = []
        self._size = 0
        self._fd = -1

    def write(self, data: bytes) -> None:
        try:
            self._restore()
            while data:
                if not self._starts or self._size - self._starts[-1] >= self._segment_size:
                    self._rotate()
                space = self._starts[-1] + self._segment_size - self._size
                written = os.write(self._fd, data[:space])
                self._size += written
                data = data[written:]
        except OSError:
            pass  # a full disk loses output; it must not block or end the training

    def _restore(self) -> None:
        """If someone has deleted the newest file, write it again from the open descriptor."""
        if not self._starts or os.fstat(self._fd).st_nlink:
            return
        path = f"{self._folder}/log.{self._starts[-1]}"
        fd, done = self._create(f"{self._folder}/restored"), 0
        try:
            while done < os.fstat(self._fd).st_size:
                done += os.write(fd, os.pread(self._fd, _BLOCK, done))
            os.rename(f"{self._folder}/restored", path)
            self._fd, fd = fd, self._fd
        finally:
            os.close(fd)

    def _rotate(self) -> None:
        fd = self._create(f"{self._folder}/log.{self._size}")
        if self._starts:
            os.close(self._fd)
        self._fd = fd
        self._starts.append(self._size)
        if len(self._starts) > _SEGMENTS:
            try:
                os.unlink(f"{self._folder}/log.{self._starts.pop(0)}")
            except FileNotFoundError:
                pass

    def _create(self, path: str) -> int:
        os.makedirs(self._folder, exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
