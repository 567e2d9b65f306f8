"""What the framework says of the job, and the programs' reports back to it."""

import contextlib
import json
import os
import zlib
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
STATE = "OARLOCK_SBATCH_STATE"
# A pod keeps only the last 2 KB of its report.
_MOST_OF_A_KIND, _LONGEST = 4, 170


class RefusedError(Exception):
    """A command cannot do what it is asked."""


def load() -> Any:
    with open(f"{FOLDER}/job.json", encoding="utf-8") as file:
        return json.load(file, object_hook=lambda table: {k: _local(v) for k, v in table.items()})


def _local(value: Any) -> Any:
    """Without a locale, Python 3.6 takes paths and variables to be ASCII."""
    return os.fsdecode(value.encode()) if isinstance(value, str) else value


def state_file(name: str) -> str:
    os.makedirs(os.environ[STATE], 0o700, exist_ok=True)
    return f"{os.environ[STATE]}/{name}"


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"{text}\n"))


def report(kind: str, text: str = "") -> None:
    """For `attempt_warnings`. Each text is reported once, and only the first few of a kind."""
    line = os.fsencode(" ".join(text.split())[:_LONGEST])
    with contextlib.suppress(OSError, KeyError):
        marker = state_file(f"{kind}-{zlib.crc32(line)}")
        if sum(n.startswith(kind) for n in os.listdir(os.environ[STATE])) < _MOST_OF_A_KIND:
            open(marker, "x").close()
            with open(os.environ["OARLOCK_REPORT_FILE"], "ab", 0) as file:
                file.write(
                    f"sbatch {os.environ['OARLOCK_ATTEMPT']} {kind} ".encode() + line + b"\n"
                )


def warn(text: str) -> None:
    say(f"oarlock: {text}")
    report("warning", text)
