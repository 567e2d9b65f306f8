"""Works on a job's files with only the rights of the Unix account that the job runs as.

A job can put a link anywhere in its folders, at any moment. So a privileged host never opens
anything there itself: the function runs in a process that can reach no more than the job can.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar

_T = TypeVar("_T")


class HostFile:
    """As an argument: a file of the home, which is opened before the rights are given up."""

    def __init__(self, path: Path, opened: IO[bytes] | None = None) -> None:
        self._path, self._opened = path, opened

    def open(self, mode: str = "rb") -> IO[bytes]:
        return self._opened or self._path.open(mode)

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self._path,)


def _opened(path: Path) -> HostFile:
    return HostFile(path, path.open("rb"))


def run_as(account: str, function: Callable[..., _T], *arguments: object) -> _T:
    """Its result or its error. With no `account`, it is simply called."""
    if not account:
        return function(*arguments)
    from oarlock._files.account_process import replies

    result: _T
    (result,) = replies(account, function, arguments, streams=False)
    return result


def stream_as(
    account: str, function: Callable[..., Iterator[bytes]], *arguments: object
) -> Iterator[bytes]:
    """As `run_as`, for a function that yields."""
    if not account:
        return function(*arguments)
    from oarlock._files.account_process import replies

    return replies(account, function, arguments, streams=True)
