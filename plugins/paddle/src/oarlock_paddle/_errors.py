"""Reads the end of a Paddle log, where Python's errors are mixed with those of its C++ core."""

import re
from collections.abc import Callable, Sequence

from oarlock_paddle._launcher import REFUSAL

_CHATTER = re.compile(r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d+ +\d+ \S+:\d+\] |LAUNCH [A-Z]+ ")
_SIGNAL_REPORT = re.compile(
    r"-{10,}$|C\+\+ Traceback|No stack trace|\d+ {2,}\S|Error Message Summary|FatalError: `"
    r"| +\[(Time|Signal)Info: "
)
_SIGNAL = re.compile(r"FatalError: `.+` is detected by the operating system")
# These two signals follow an error, which says more than they do.
_AFTERMATH = re.compile(r"Termination signal|Process abort signal")
_UNCAUGHT = re.compile(r"(?<=what\(\):  ).+")
_NO_PSERVER = re.compile(r"Not connected to \S+ yet")
_LOST_PEER = re.compile(
    # Paddle's gloo calls a closed connection a timeout.
    r"gloo/transport/.*(TIMEOUT|Timed out)|TCP (send|receive) error"
    rf"|(push|pull) (dense|sparse)[\w ]* failed|{_NO_PSERVER.pattern}"
)
_NO_PS_CORE = re.compile(r"libpaddle' has no attribute '(DistFleetWrapper|CommContext)'")
_PS_ADVICE = "parameter servers need paddlepaddle 3.0.0, with protobuf 4.25 and numpy 1.26"
_RECENT_LINES = 60
_MAX_CHARACTERS = 600


def find_error(
    lines: Sequence[str], find_exception: Callable[[Sequence[str]], str | None]
) -> str | None:
    """The line that best says why the program ended."""
    signal = _last(_SIGNAL, lines)
    if signal and not _AFTERMATH.search(signal):
        return signal
    python = [line for line in lines if not (_CHATTER.match(line) or _SIGNAL_REPORT.match(line))]
    if exception := find_exception(python):
        if REFUSAL in exception:
            return REFUSAL
        return f"{exception} ({_PS_ADVICE})" if _NO_PS_CORE.search(exception) else exception
    return _last(_NO_PSERVER, lines) or _last(_UNCAUGHT, lines) or signal


def lost_a_peer(error: str) -> bool:
    return bool(_LOST_PEER.search(error))


def _last(pattern: re.Pattern[str], lines: Sequence[str]) -> str | None:
    matches = (pattern.search(line) for line in reversed(lines[-_RECENT_LINES:]))
    return next((match[0][:_MAX_CHARACTERS] for match in matches if match), None)
