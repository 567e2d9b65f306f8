"""Runs one script in many replicas, each through a command of its own."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from oarlock._contracts.pod_process import PodProcess
from oarlock._model.errors import OarlockError, UnavailableError

_THREADS = 64
_MAX_BYTES = 16 << 20


def run_by_exec(
    start: Callable[[str, Sequence[str]], PodProcess],
    replicas: Sequence[str],
    script: str,
    timeout: float,
) -> dict[str, str | OarlockError]:
    def run(replica: str) -> str | OarlockError:
        try:
            return _output(start(replica, ["/bin/sh", "-c", script]), timeout)
        except OarlockError as error:
            return error

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(replicas, pool.map(run, replicas), strict=True))


def _output(process: PodProcess, timeout: float) -> str:
    printed, deadline = bytearray(), time.monotonic() + timeout
    watchdog = threading.Timer(timeout, process.close)
    watchdog.start()
    try:
        while (found := process.read()) and len(printed) < _MAX_BYTES:
            printed += found[1] if found[0] == 1 else b""
    except OarlockError:
        if time.monotonic() < deadline:
            raise
    finally:
        watchdog.cancel()
        process.close()
    if time.monotonic() >= deadline:
        raise UnavailableError(f"no answer came within {timeout:g} seconds")
    return printed.decode(errors="replace")
