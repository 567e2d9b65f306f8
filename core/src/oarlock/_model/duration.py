"""Durations such as `90s`, `1h30m`, `2 hours` and Slurm's `1:30:00`."""

import datetime
import re

from oarlock._model.errors import InputError, quote

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_SPELLINGS = {
    name: seconds
    for seconds, names in {
        7 * 86400.0: "w wk week weeks",
        86400.0: "d day days",
        3600.0: "h hr hrs hour hours",
        60.0: "m min mins minute minutes",
        1.0: "s sec secs second seconds",
        0.001: "ms msec millisecond milliseconds",
    }.items()
    for name in names.split()
}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*(?:,\s+|and\s+)?")
# With three fields, or with days, a clock has one reading. `1:30` has two.
_CLOCK = re.compile(
    r"([0-9]+)-([0-9]{1,2})(?::([0-5][0-9])(?::([0-5][0-9]))?)?|()([0-9]+):([0-5][0-9]):([0-5][0-9])"
)
_MAX_SECONDS = 3650 * 86400


def parse_duration(value: object) -> float:
    """Seconds, to the millisecond. A bare number is seconds."""
    text = str(value).strip() if isinstance(value, str | int | float | datetime.time) else ""
    if text[-1:] == "s" and len(text) < 9 and text.isascii() and text[:-1].isdigit():
        return float(text[:-1])  # as most stored ones are
    seconds = _seconds(text) if 0 < len(text) <= 64 else None
    if seconds is None:
        raise InputError(f"{quote(value)} is not a duration; write one like 90s, 15m, 1h30m or 7d")
    if seconds > _MAX_SECONDS:
        raise InputError(f"{quote(value)} is too long; the limit is 3650d")
    return round(seconds, 3)


def _seconds(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    # `1-2` is more likely a range than a day and two hours.
    if (clock := _CLOCK.fullmatch(text)) and (":" in text or len(clock[2]) == 2):
        fields = clock.groups()[:4] if clock[1] else clock.groups()[4:]
        return sum(int(n or 0) * unit for n, unit in zip(fields, _UNITS.values(), strict=False))
    if re.fullmatch(rf"({_NUMBER})\s*M", text):
        return None  # minutes to some programs, and months to others
    text = text.lower().removeprefix("pt")  # ISO 8601's PT1H30M
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _SPELLINGS for _, unit in parts):
        return None
    return sum(float(number) * _SPELLINGS[unit] for number, unit in parts)


def format_duration(seconds: float) -> str:
    """The form that `parse_duration` reads back to the same value."""
    rest, text = round(seconds * 1000), ""
    for name, unit in _UNITS.items():
        count, rest = divmod(rest, round(unit * 1000))
        if count:
            text += f"{count}{name}"
    return text or "0s"
