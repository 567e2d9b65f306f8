"""The baseline for many small jobs: the same no-op command under `xargs -P2`."""

import sys
from collections.abc import Callable

from harness import Scratch, Stopwatch

NOOP = [sys.executable, "-c", "pass"]


def baseline(scratch: Scratch, count: int) -> Callable[[], float]:
    (scratch.folder / "items").write_text("item\n" * count)

    def xargs() -> float:
        with Stopwatch() as watch:
            scratch.run("sh", "-c", 'exec xargs -P2 -n1 "$@" <items', "sh", *NOOP)
        return watch.seconds

    return xargs
